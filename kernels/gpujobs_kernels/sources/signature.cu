// This file is put in front of a user's source.
// Naming gpujobs::signature<decltype(gpujobs::describe(&kernel))> to NVRTC yields
// a mangled name that spells out the kernel's parameters, with typedefs resolved.

namespace gpujobs {
template <int> struct size {};
template <class, class> struct parameter {};
template <class...> struct parameters {};

template <class... gpujobs_types>
__device__ parameters<parameter<gpujobs_types, size<sizeof(gpujobs_types)>>...> describe(void (*)(gpujobs_types...));

template <class gpujobs_type> using variable = parameter<gpujobs_type, size<0>>;

template <class> __global__ void signature() {}
}
