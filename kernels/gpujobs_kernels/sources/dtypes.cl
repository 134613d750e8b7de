// Each dtype has a type s_NAME in which it is stored and a type t_NAME in which it is computed.
// decode_NAME and encode_NAME convert between the two.

#define PLAIN_DTYPE(name, type)                  \
    typedef type s_##name;                       \
    typedef type t_##name;                       \
    INLINE type decode_##name(type x) { return x; } \
    INLINE type encode_##name(type x) { return x; }

PLAIN_DTYPE(int8, signed char)
PLAIN_DTYPE(int16, short)
PLAIN_DTYPE(int32, int)
PLAIN_DTYPE(int64, long)
PLAIN_DTYPE(uint8, uchar)
PLAIN_DTYPE(uint16, ushort)
PLAIN_DTYPE(uint32, uint)
PLAIN_DTYPE(uint64, ulong)
PLAIN_DTYPE(float32, float)
#ifdef HAS_DOUBLE
PLAIN_DTYPE(float64, double)
#endif
#ifdef __OPENCL_VERSION__  // OpenCL only copies complex values, into the buffers of users' kernels.
PLAIN_DTYPE(complex64, float2)
PLAIN_DTYPE(complex128, ulong2)
#endif

typedef uchar s_bool;
typedef uchar t_bool;
INLINE t_bool decode_bool(s_bool byte) { return byte != 0; }
INLINE s_bool encode_bool(t_bool x) { return x; }

typedef ushort s_float16;
typedef float t_float16;

typedef ushort s_bfloat16;
typedef float t_bfloat16;
INLINE float decode_bfloat16(ushort bits) { return as_float((uint)bits << 16); }
INLINE ushort encode_bfloat16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    ushort bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const uint bits = as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // This rounds to nearest, with ties to even.
#endif
}

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
