// A region holds one argument of a user's kernel: `nbytes` from word `first` on, with canaries all around.
// Before the launch this lays the region out, and afterwards it looks for bytes that are not as it left them.

enum { BEFORE, PAST, INSIDE, PLACES };

KERNEL(THREADS) run(__global ulong* region, __global const ulong* source, __global uint* verdicts,
                    long words, long first, long nbytes, long canary, long argument, long is_laying, long has_source) {
    __global uint* nearest = verdicts + PLACES * argument;
    const long thread = (long)get_group_id(0) * THREADS + get_local_id(0);
    const long all_threads = (long)get_num_groups(0) * THREADS;
    if (is_laying && thread < PLACES) nearest[thread] = ~0u;

    const bool is_the_kernels = !is_laying && !has_source;  // A result's own bytes may have become anything.
    const long skipped = is_the_kernels ? nbytes / 8 : 0;
    for (long i = thread; i < words - skipped; i += all_threads) {
        const long word = i < first ? i - first : i - first + skipped;
        const long own_bytes = word < 0 ? 0 : nbytes - 8 * word;
        const ulong own = own_bytes <= 0 ? 0 : own_bytes >= 8 ? ~0UL : (1UL << 8 * own_bytes) - 1;

        ulong laid = canary & ~own;
        if (has_source && own_bytes >= 8) laid = source[word];
        else if (has_source)
            for (int byte = 0; byte < own_bytes; byte++)
                laid |= (ulong)((__global const uchar*)(source + word))[byte] << 8 * byte;
        if (is_laying) {
            region[first + word] = laid;
            continue;
        }

        ulong changed = (region[first + word] ^ laid) & (is_the_kernels ? ~own : ~0UL);
        for (long at = 8 * word; changed; changed >>= 8, at++) {
            const int place = at < 0 ? BEFORE : at >= nbytes ? PAST : INSIDE;
            const long far = place == BEFORE ? -1 - at : place == PAST ? at - nbytes : at;
            const uint bytes = far < ~1u ? far : ~1u;
            if ((changed & 0xff) && bytes < nearest[place]) atomic_min(nearest + place, bytes);
        }
    }
}
