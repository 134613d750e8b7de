// This file is put in front of a user's source.
// Naming gpujobs::signature<decltype(gpujobs::describe(&kernel))> to NVRTC yields
// a mangled name that spells out the kernel's parameters, with typedefs resolved.

namespace gpujobs {
template <int> struct size {};
template <class, class, class> struct parameter {};
template <class...> struct parameters {};

// The size of what a pointer points to. It is 0 for any other type, and for a pointer to a type that has no size.
template <class, class = void> struct pointee { using gpujobs_size = size<0>; };
template <class gpujobs_type> struct pointee<gpujobs_type*, decltype(void(sizeof(gpujobs_type)))> {
    using gpujobs_size = size<sizeof(gpujobs_type)>;
};

template <class... gpujobs_types>
__device__ parameters<
    parameter<gpujobs_types, size<sizeof(gpujobs_types)>, typename pointee<gpujobs_types>::gpujobs_size>...>
describe(void (*)(gpujobs_types...));

template <class gpujobs_type> using variable = parameter<gpujobs_type, size<0>, size<0>>;

template <class> __global__ void signature() {}
}
