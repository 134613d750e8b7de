// This kernel goes before a timed run.
// Reading a buffer larger than the cache evicts the inputs and leaves nothing to write back.
// Reading one word over and over only takes time, in which the host gets the timed launches queued.

KERNEL(THREADS) run(__global volatile uint* buffer, long words, long reads) {
    const ulong all_threads = (ulong)get_num_groups(0) * THREADS;
    uint seen = 0;
    for (ulong i = (ulong)get_group_id(0) * THREADS + get_local_id(0); i < reads; i += all_threads)
        seen = seen * 3 + buffer[(words == 1 ? seen : 8 * i) & (words - 1)];  // It reads one word of each sector.
    if (seen == 0x9e3779b9) buffer[0] = 0;
}
