// Write out an expression in C order, from `start` on, leaving a `gap` after every `block` rows.

KERNEL(THREADS) run(__global stored_t* restrict out, PARAMETERS,
                    long rows, long columns, long start, long block, long gap, long aligned) {
    const ulong packs_in_row = (columns + WIDTH - 1) / WIDTH, packs = rows * packs_in_row;
    const ulong all_threads = (ulong)get_num_groups(0) * THREADS;

    for (ulong pack = (ulong)get_group_id(0) * THREADS + get_local_id(0); pack < packs; pack += all_threads) {
        const ulong row = RANK == 1 ? 0 : pack / packs_in_row;
        const long column = (pack - row * packs_in_row) * WIDTH;
        const int count = lanes_within(column, columns);
        const bool packed = aligned && count == WIDTH;

        value_t values[WIDTH];
        evaluate(ARGUMENTS, row, column, count, packed, values);
        const long skipped = RANK > 1 && gap ? row / block * gap : 0;
        STORE_RESULT(out + start + row * columns + skipped + column, values, count, packed)
    }
}
