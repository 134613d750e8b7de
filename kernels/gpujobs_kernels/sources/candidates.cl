// A candidate for top_k has a rank and the index that it came from. A lower rank is better.

typedef struct ALIGNED(16) { ulong rank; long index; } candidate;

INLINE candidate nobody(void) {
    candidate last = {~0UL, 0x7fffffffffffffffL};
    return last;
}

INLINE bool precedes(candidate a, candidate b) { return a.rank != b.rank ? a.rank < b.rank : a.index < b.index; }
