// Compute the variance of each held row, or with ROOT its standard deviation.

KERNEL_UP_TO(MOST_THREADS) run(__global stored_t* restrict out, PARAMETERS,
                               long rows, long columns, long team, long aligned, long divisor_bits) {
    SHARED value_t shared[MOST_THREADS];

    const int member = get_local_id(0) & (team - 1);
    const long own_row = (long)get_group_id(0) * (get_local_size(0) / (int)team) + get_local_id(0) / (int)team;
    const long row = own_row < rows ? own_row : 0;

    // The row is measured from its first value, so that the mean's rounding error is small beside the row's spread.
    value_t x[PACKS][WIDTH], first[WIDTH], most = 0, sum = 0, squares = 0;
    read_row(ARGUMENTS, row, columns, team, member, aligned, x);
    evaluate(ARGUMENTS, row, 0, 1, false, first);
    EACH_VALUE most = fmax(most, fabs(x[i][lane] -= first[0]));

    // A power of two keeps the sum and the squares in range.
    most = team_max(shared, most, member, team);
    const value_t unit = SAFE_SCALE(most * most);
    EACH_VALUE if (IS_INSIDE) sum = fma(x[i][lane], unit, sum);
    const value_t mean = team_sum(shared, sum, member, team) / (int)columns;
    EACH_VALUE {
        const value_t deviation = IS_INSIDE ? fma(x[i][lane], unit, -mean) : 0;
        squares = fma(deviation, deviation, squares);
    }
    const value_t variance = team_sum(shared, squares, member, team) / FROM_BITS(divisor_bits);
    if (member == 0 && own_row < rows) out[row] = ENCODE(ROOT ? sqrt(variance) / unit : variance / unit / unit);
}
