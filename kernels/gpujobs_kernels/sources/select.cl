// Keep the best `run` of every `span` candidates in a row, and sort them. Both numbers are powers of two.
//
// This is a bitonic sort that stops growing its runs at `run`: from there on, each merge drops the worse half.
// The expression gives the ranks. If they are an earlier round's, `earlier` has their indices.

INLINE void order(__local candidate* pool, int low, int high) {
    const candidate a = pool[low], b = pool[high];
    if (precedes(b, a)) {
        pool[low] = b;
        pool[high] = a;
    }
}

KERNEL(THREADS) run(__global candidate* restrict out, __global const candidate* restrict earlier, PARAMETERS,
                    long rows, long columns, long wide_span, long wide_run, long has_earlier) {
    SHARED candidate pool[POOL];

    const int thread = get_local_id(0), span = wide_span, run = wide_run;
    const ulong spans_in_row = (columns + span - 1) / span, first_span = (ulong)get_group_id(0) * (POOL / span);

    for (int seat = thread; seat < POOL; seat += THREADS) {
        const ulong own_span = first_span + seat / span, row = own_span / spans_in_row;
        const long column = (own_span - row * spans_in_row) * span + (seat & (span - 1));
        candidate entrant = nobody();
        if (row < rows && column < columns) {
            evaluate(ARGUMENTS, row, column, 1, false, &entrant.rank);
            entrant.index = has_earlier ? earlier[row * columns + column].index : column;
        }
        pool[seat] = entrant;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int gap = 1; gap < span; gap *= 2) {
        const int merges = POOL / (2 * gap), length = gap < run ? gap : run, pairs_kept = gap < run ? gap : run / 2;
        for (int pair = thread; pair < merges * length; pair += THREADS) {
            const int i = pair & (length - 1), base = pair / length * 2 * gap;
            order(pool, base + i, base + gap + length - 1 - i);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int stride = length / 2; stride > 0; stride /= 2) {
            for (int pair = thread; pair < merges * pairs_kept; pair += THREADS) {
                const int i = pair & (pairs_kept - 1), low = pair / pairs_kept * 2 * gap + 2 * i - (i & (stride - 1));
                order(pool, low, low + stride);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
    }

    for (int place = thread; place < POOL / span * run; place += THREADS)
        if (first_span + place / run < rows * spans_in_row)
            out[first_span * run + place] = pool[place / run * span + (place & (run - 1))];
}
