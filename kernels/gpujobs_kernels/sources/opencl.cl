// This file defines for OpenCL what cuda.cu defines for CUDA.

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define KERNEL_UP_TO(threads) __kernel void
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define SHARED __local
#define store_word(to, word) (*(to) = (word))

// A value has to round the same way in every kernel that computes it, so the compiler may not contract a multiply
// and an add. A template that wants that calls fma itself. CUDA gets the same rule as an option of NVRTC's.
#pragma OPENCL FP_CONTRACT OFF

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define HAS_DOUBLE
#endif

// PoCL's tanh stops one step short of 1, however large its argument.
#define saturating_tanh(x) (fabs(x) > 20 ? sign(x) : tanh(x))

// Loading and storing a half needs no extension; only arithmetic on it would.
INLINE float decode_float16(ushort bits) { return vload_half(0, (const half*)&bits); }

INLINE ushort encode_float16(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}
