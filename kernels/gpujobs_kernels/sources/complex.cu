// Complex numbers, for CUDA alone: they need operator overloading.

template <class Real>
struct ALIGNED(2 * sizeof(Real)) complex {
    Real re, im;

    complex() = default;
    INLINE complex(Real re, Real im = 0) : re(re), im(im) {}
    template <class Other>
    INLINE explicit complex(complex<Other> z) : re(z.re), im(z.im) {}

    friend INLINE complex operator+(complex a, complex b) { return {a.re + b.re, a.im + b.im}; }
    friend INLINE complex operator*(complex a, complex b) {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }
    friend INLINE bool operator!=(complex a, complex b) { return a.re != b.re || a.im != b.im; }
};

PLAIN_DTYPE(complex64, complex<float>)
PLAIN_DTYPE(complex128, complex<double>)
