// Write out an expression whose operands run along another axis than the result does.
//
// It is evaluated as (outer, between, rows, columns) and stored as (outer, columns, between, rows). A group turns one
// tile in local memory, so that both its reads and its writes are of whole packs that lie side by side.

#define PACKS (TALL * WIDE / WIDTH)
#define EACH_PACK EACH(turn, (PACKS + THREADS - 1) / THREADS)
#define LOCATE(length) \
    const int pack = turn * THREADS + get_local_id(0), y = pack / (length / WIDTH), x = pack % (length / WIDTH) * WIDTH;

KERNEL(THREADS) run(__global stored_t* restrict out, PARAMETERS, long between, long rows, long columns, long aligned) {
    SHARED value_t tile[TALL][WIDE + 1];  // The padding spreads a column over the banks.

    const uint across = (columns + WIDE - 1) / WIDE, down = (rows + TALL - 1) / TALL, group = get_group_id(0);
    const ulong plane = group / across / down;
    // Groups go down before they go across, so that those that run together write side by side.
    const long top = (long)(group % down) * TALL, left = (long)(group / down % across) * WIDE;
    const bool is_whole = aligned && top + TALL <= rows && left + WIDE <= columns;
    value_t values[WIDTH];

    // Without a branch between them, a thread's reads are all in flight at once.
    if (is_whole && PACKS % THREADS == 0) EACH_PACK {
        LOCATE(WIDE)
        evaluate(ARGUMENTS, plane * rows + top + y, left + x, WIDTH, true, values);
        EACH_LANE tile[y][x + lane] = values[lane];
    }
    else EACH_PACK {
        LOCATE(WIDE)
        if (y < TALL && top + y < rows && left + x < columns) {
            evaluate(ARGUMENTS, plane * rows + top + y, left + x, lanes_within(left + x, columns), false, values);
            EACH_LANE tile[y][x + lane] = values[lane];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    out += ((plane / between * columns + left) * between + plane % between) * rows + top;
    EACH_PACK {
        LOCATE(TALL)
        if (y < WIDE && left + y < columns && top + x < rows) {
            EACH_LANE values[lane] = tile[x + lane][y];
            STORE_RESULT(out + y * between * rows + x, values, lanes_within(top + x, rows), is_whole)
        }
    }
}
