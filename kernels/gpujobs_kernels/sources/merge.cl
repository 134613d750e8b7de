// Merge each row's sorted runs in pairs, keeping the best `kept` of a pair. This serves a k too large for select.cl.
// A candidate's new place is its place in its own run, plus the number that precede it in the other.

KERNEL(THREADS) run(__global candidate* restrict out, __global const candidate* restrict in,
                    long rows, long runs, long length, long kept) {
    const ulong id = (ulong)get_group_id(0) * THREADS + get_local_id(0);
    const long pairs = (runs + 1) / 2, place = id % length, pair = id / length / 2, row = pair / pairs;
    const long own = id / length - 2 * row * pairs, other = own ^ 1;
    if (row >= rows) return;

    in += row * runs * length;
    const candidate self = own < runs ? in[own * length + place] : nobody();
    long ahead = 0;
    for (long end = other < runs ? length : 0; ahead < end;) {
        const long middle = (ahead + end) / 2;
        const candidate rival = in[other * length + middle];
        if (own < other ? precedes(rival, self) : !precedes(self, rival)) ahead = middle + 1;
        else end = middle;
    }
    if (place + ahead < kept) out[pair * kept + place + ahead] = self;
}
