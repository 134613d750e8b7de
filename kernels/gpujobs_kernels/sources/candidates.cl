// A candidate for top_k: its rank, lower being better, and where it came from.

typedef struct ALIGNED(16) { ulong rank; long index; } candidate;

INLINE candidate nobody(void) {
    candidate last = {~0UL, 0x7fffffffffffffffL};
    return last;
}

INLINE bool precedes(candidate a, candidate b) { return a.rank != b.rank ? a.rank < b.rank : a.index < b.index; }
