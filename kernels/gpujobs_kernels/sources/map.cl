// Write out an expression, in C order.

KERNEL(THREADS) run(__global stored_t* restrict out, PARAMETERS, long rows, long columns, long aligned) {
    const ulong packs_in_row = (columns + WIDTH - 1) / WIDTH;
    const ulong all_threads = (ulong)get_num_groups(0) * THREADS;

    for (ulong pack = (ulong)get_group_id(0) * THREADS + get_local_id(0); pack < rows * packs_in_row; pack += all_threads) {
        const long row = RANK == 1 ? 0 : pack / packs_in_row;
        const long column = (pack - row * packs_in_row) * WIDTH;
        const int count = lanes_within(column, columns);
        const bool packed = aligned && count == WIDTH;

        value_t values[WIDTH];
        evaluate(ARGUMENTS, row, column, count, packed, values);
        STORE_RESULT(out + row * columns + column, values, count, packed)
    }
}
