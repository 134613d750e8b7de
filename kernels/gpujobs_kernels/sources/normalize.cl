// Compute softmax or layer norm of each held row.

// A sum and a largest magnitude are combined together, so that they share their barriers.
typedef struct ALIGNED(2 * sizeof(value_t)) { value_t sum, most; } summary;

INLINE summary merge(summary a, summary b) {
    const summary both = {a.sum + b.sum, fmax(a.most, b.most)};
    return both;
}
DEFINE_TEAM(team_summary, summary, merge)

KERNEL_UP_TO(MOST_THREADS) run(__global stored_t* restrict out, __global const stored_t* restrict weight,
                               __global const stored_t* restrict bias, PARAMETERS,
                               long rows, long columns, long team, long aligned, long eps_bits) {
    SHARED value_t shared[MOST_THREADS];

    const int member = get_local_id(0) & (team - 1);
    const long own_row = (long)get_group_id(0) * (get_local_size(0) / (int)team) + get_local_id(0) / (int)team;
    const long row = own_row < rows ? own_row : 0;

    value_t x[PACKS][WIDTH];
    read_row(ARGUMENTS, row, columns, team, member, aligned, x);

    value_t sum = 0;
#if SOFTMAX
    value_t most = -INFINITY;
    EACH_VALUE most = fmax(most, x[i][lane] = IS_INSIDE ? x[i][lane] : -INFINITY);
    most = team_max(shared, most, member, team);
    EACH_VALUE sum += x[i][lane] = exp(x[i][lane] - most);
    const value_t scale = 1 / team_sum(shared, sum, member, team);
#else
    // The row is measured from its first value, so that the mean's rounding error is small beside the row's spread.
    value_t first[WIDTH];
    evaluate(ARGUMENTS, row, 0, 1, false, first);
    EACH_VALUE {
        x[i][lane] -= first[0];
        if (IS_INSIDE) sum += x[i][lane];
    }
    const value_t eps = FROM_BITS(eps_bits);
#if MAY_LEAVE_RANGE
    SHARED summary summaries[MOST_THREADS];
    summary whole = {sum, 0};
    EACH_VALUE whole.most = fmax(whole.most, fabs(x[i][lane]));
    whole = team_summary(summaries, whole, member, team);
    const value_t unit = SAFE_SCALE(whole.most * whole.most + eps), mean = whole.sum * unit / (int)columns;
#else
    const value_t unit = 1, mean = team_sum(shared, sum, member, team) / (int)columns;
#endif
    sum = 0;
    EACH_VALUE {
        x[i][lane] = IS_INSIDE ? fma(x[i][lane], unit, -mean) : 0;
        sum = fma(x[i][lane], x[i][lane], sum);
    }
    const value_t scale = 1 / sqrt(team_sum(shared, sum, member, team) / (int)columns + eps * unit * unit);
#endif

    EACH(i, PACKS) if (own_row < rows && COLUMN(i) < (int)columns) {
        const int count = lanes_within(COLUMN(i), columns);
        result_pack_t given;
        value_t factors[WIDTH];
        EACH_LANE factors[lane] = scale;
#if HAS_WEIGHT
        if (aligned) given = *(__global const result_pack_t*)(weight + COLUMN(i));
        else GATHER(given, weight + COLUMN(i), 1, count)
        EACH_LANE x[i][lane] *= scale;
        EACH_LANE factors[lane] = DECODE(given.at[lane]);
#endif
#if HAS_BIAS
        if (aligned) given = *(__global const result_pack_t*)(bias + COLUMN(i));
        else GATHER(given, bias + COLUMN(i), 1, count)
        EACH_LANE x[i][lane] = fma(x[i][lane], factors[lane], DECODE(given.at[lane]));
#else
        EACH_LANE x[i][lane] *= factors[lane];
#endif
        STORE_RESULT(out + row * columns + COLUMN(i), x[i], count, aligned)
    }
}
