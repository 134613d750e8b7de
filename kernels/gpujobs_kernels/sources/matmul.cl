// Compute a batch of matrix products. This serves the devices and dtypes that have no BLAS.
//
// A group of SIDE x SIDE threads computes one TILE x TILE block of the result, DEPTH terms at a time. A thread keeps
// SPAN x SPAN sums in registers, in quads that lie SIDE quads apart so that neighbours read neighbouring memory.
// While one slab of each operand is multiplied from local memory, the next is on its way from global memory.

#define THREADS (SIDE * SIDE)
#define TILE (SIDE * SPAN)
#define SHARE (TILE * DEPTH / THREADS)

typedef struct ALIGNED(16) { sum_t at[4]; } quad;
typedef struct { quad at[DEPTH][TILE / 4 + 1]; } slab;  // The padding spreads a column over the banks.

// These macros locate a thread's i-th element of a slab. Neighbouring threads fetch along the contiguous axis.
#define DEPTH_OF(by_depth, i) ((by_depth) ? thread % DEPTH : thread / TILE + (i) * (THREADS / TILE))
#define EDGE_OF(by_depth, i) ((by_depth) ? thread / DEPTH + (i) * (THREADS / DEPTH) : thread % TILE)

INLINE void fetch(sum_t* share, __global const stored_t* restrict corner, long edge_step, long depth_step,
                  int edge_left, int depth_left, const bool by_depth, int thread) {
    corner += EDGE_OF(by_depth, 0) * edge_step + DEPTH_OF(by_depth, 0) * depth_step;
    const long step = by_depth ? THREADS / DEPTH * edge_step : THREADS / TILE * depth_step;
    if (edge_left == TILE && depth_left == DEPTH) EACH(i, SHARE) share[i] = DECODE(corner[i * step]);
    else EACH(i, SHARE) {
        const bool inside = EDGE_OF(by_depth, i) < edge_left && DEPTH_OF(by_depth, i) < depth_left;
        share[i] = inside ? (sum_t)DECODE(corner[i * step]) : (sum_t)0;
    }
}

INLINE void deposit(__local slab* to, const sum_t* share, const bool by_depth, int thread) {
    EACH(i, SHARE) to->at[DEPTH_OF(by_depth, i)][EDGE_OF(by_depth, i) / 4].at[EDGE_OF(by_depth, i) % 4] = share[i];
}

INLINE int at_most(long count, int most) { return count < most ? count : most; }

KERNEL(THREADS) run(__global stored_t* restrict c, __global const stored_t* restrict a, __global const stored_t* restrict b,
                    long a_offset, long a_batch_step, long a_row_step, long a_depth_step,
                    long b_offset, long b_batch_step, long b_depth_step, long b_column_step,
                    long rows, long columns, long depth) {
    SHARED slab a_slabs[2], b_slabs[2];

    // Threads are laid out in squares of four. Each then shares its quads with a neighbour, which halves a read's cost.
    const int thread = get_local_id(0), x = thread / 2 % SIDE, y = thread / (2 * SIDE) * 2 + thread % 2;
    const uint across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE, tile = get_group_id(0);
    const long batch = tile / across / down;
    const long top = (long)(tile / across % down) * TILE, left = (long)(tile % across) * TILE;
    const int height = at_most(rows - top, TILE), width = at_most(columns - left, TILE);
    a += a_offset + batch * a_batch_step + top * a_row_step;
    b += b_offset + batch * b_batch_step + left * b_column_step;

    sum_t sums[SPAN][SPAN], a_share[SHARE], b_share[SHARE];
    EACH(i, SPAN) EACH(j, SPAN) sums[i][j] = 0;
    fetch(a_share, a, a_row_step, a_depth_step, height, at_most(depth, DEPTH), A_BY_DEPTH, thread);
    fetch(b_share, b, b_column_step, b_depth_step, width, at_most(depth, DEPTH), B_BY_DEPTH, thread);

    int turn = 0;
    for (long remaining = depth; remaining > 0; remaining -= DEPTH, turn ^= 1) {
        deposit(a_slabs + turn, a_share, A_BY_DEPTH, thread);
        deposit(b_slabs + turn, b_share, B_BY_DEPTH, thread);
        barrier(CLK_LOCAL_MEM_FENCE);

        a += DEPTH * a_depth_step;
        b += DEPTH * b_depth_step;
        const int next = at_most(remaining - DEPTH, DEPTH);
        fetch(a_share, a, a_row_step, a_depth_step, height, next, A_BY_DEPTH, thread);
        fetch(b_share, b, b_column_step, b_depth_step, width, next, B_BY_DEPTH, thread);

        EACH(k, DEPTH) {
            quad as[SPAN / 4], bs[SPAN / 4];
            EACH(q, SPAN / 4) {
                as[q] = a_slabs[turn].at[k][q * SIDE + y];
                bs[q] = b_slabs[turn].at[k][q * SIDE + x];
            }
            EACH(i, SPAN) EACH(j, SPAN) sums[i][j] = MULTIPLY_ADD(as[i / 4].at[i % 4], bs[j / 4].at[j % 4], sums[i][j]);
        }
    }

    c += (batch * rows + top) * columns + left;
    EACH(i, SPAN) EACH(j, SPAN) {
        const int row = (i / 4 * SIDE + y) * 4 + i % 4, column = (j / 4 * SIDE + x) * 4 + j % 4;
        if (row < height && column < width) c[row * columns + column] = ENCODE(sums[i][j]);
    }
}
