// A team holds a whole row in its registers, so that it can go over it several times with one pass over memory.
// Each of its threads holds PACKS packs.

#define ADD(a, b) ((a) + (b))
DEFINE_TEAM(team_sum, value_t, ADD)
DEFINE_TEAM(team_max, value_t, fmax)

#define COLUMN(i) ((i * (int)team + member) * WIDTH)
#define EACH_VALUE EACH(i, PACKS) EACH_LANE
#define IS_INSIDE (COLUMN(i) + lane < (int)columns)

// A pack past the end reads the first one instead. With no branch, a thread's reads are all in flight at once.
INLINE void read_row(PARAMETERS, long row, long columns, long team, int member, long aligned, value_t x[PACKS][WIDTH]) {
    if (aligned) EACH(i, PACKS) evaluate(ARGUMENTS, row, COLUMN(i) < (int)columns ? COLUMN(i) : 0, WIDTH, true, x[i]);
    else EACH(i, PACKS) {
        const int column = COLUMN(i) < (int)columns ? COLUMN(i) : 0;
        evaluate(ARGUMENTS, row, column, lanes_within(column, columns), false, x[i]);
    }
}
