// Formulas call these functions, which C does not have.

INLINE ulong integer_power(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

// Return the number at `position` in the SplitMix64 sequence that starts at `key`.
INLINE ulong random_bits(ulong key, ulong position) {
    ulong z = key + (position + 1) * 0x9e3779b97f4a7c15UL;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9UL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebUL;
    return z ^ z >> 31;
}

// Map floats to integers that have the same order. Both zeros get the same rank, and NaN comes last.
INLINE ulong rank_float32(float x) {
    const uint bits = x == 0 ? 0 : as_uint(x);
    return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Choose a power of two to multiply values by, so that the sum of their squares neither overflows nor underflows.
// `square` is the square of the largest, and may itself have done either.
INLINE float safe_scale_float32(float square) { return square > 0x1p80f ? 0x1p-80f : square < 0x1p-90f ? 0x1p90f : 1; }

#ifdef HAS_DOUBLE
INLINE double safe_scale_float64(double square) { return square > 0x1p800 ? 0x1p-600 : square < 0x1p-800 ? 0x1p600 : 1; }

INLINE ulong rank_float64(double x) {
    const ulong bits = x == 0 ? 0 : as_ulong(x);
    return x != x ? ~0UL : bits >> 63 ? ~bits : bits | 1UL << 63;
}

// Round a double to odd, so that rounding the result to 16 bits gives what rounding once would have.
INLINE float narrow(double x) {
    const float nearest = x;
    return nearest == x || x != x ? nearest : as_float(as_uint(nearest) - (fabs((double)nearest) > fabs(x)) | 1);
}
#endif

// Count an index from the front of its axis. One that is outside fails the job later, and until then stands for 0.
INLINE long wrapped(long index, long size) {
    const long from_front = index < 0 ? index + size : index;
    return (ulong)from_front < (ulong)size ? from_front : 0;
}
