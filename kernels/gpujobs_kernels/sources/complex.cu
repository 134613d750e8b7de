// Only CUDA has complex numbers, because they need operator overloading. Their special cases follow NumPy.

template <class Real>
struct ALIGNED(2 * sizeof(Real)) complex {
    Real re, im;

    complex() = default;
    INLINE complex(Real re, Real im = 0) : re(re), im(im) {}
    template <class Other>
    INLINE explicit complex(complex<Other> z) : re(z.re), im(z.im) {}

    friend INLINE complex operator-(complex a) { return {-a.re, -a.im}; }
    friend INLINE complex operator+(complex a, complex b) { return {a.re + b.re, a.im + b.im}; }
    friend INLINE complex operator-(complex a, complex b) { return {a.re - b.re, a.im - b.im}; }
    friend INLINE complex operator*(complex a, complex b) {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }

    // Division uses Smith's method, which does not overflow on the way.
    friend INLINE complex operator/(complex a, complex b) {
        if (b == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
        const bool is_flat = fabs(b.re) >= fabs(b.im);
        const Real ratio = is_flat ? b.im / b.re : b.re / b.im;
        const Real scale = 1 / (is_flat ? b.re + b.im * ratio : b.im + b.re * ratio);
        if (is_flat) return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
        return {(a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale};
    }

    friend INLINE bool operator==(complex a, complex b) { return a.re == b.re && a.im == b.im; }
    friend INLINE bool operator!=(complex a, complex b) { return !(a == b); }
    friend INLINE bool operator<(complex a, complex b) {
        return a.re == b.re ? a.im < b.im : a.re < b.re && a.im == a.im && b.im == b.im;
    }
    friend INLINE bool operator<=(complex a, complex b) { return a < b || a == b; }
    friend INLINE bool operator>(complex a, complex b) { return b < a; }
    friend INLINE bool operator>=(complex a, complex b) { return b <= a; }

    friend INLINE Real fabs(complex a) { return hypot(a.re, a.im); }

    friend INLINE complex direction(complex a) {
        if (isinf(a.re) != isinf(a.im)) return isinf(a.re) ? complex(a.re > 0 ? 1 : -1) : complex(0, a.im > 0 ? 1 : -1);
        if (isinf(a.re)) return {NAN, NAN};
        return a == 0 ? complex(0) : complex(a.re / fabs(a), a.im / fabs(a));
    }

    friend INLINE complex pow(complex a, complex b) {
        if (b == 0) return 1;
        if (a == 0) return b.re > 0 ? complex(0) : complex(NAN, NAN);
        if (b.im == 0 && b.re == rint(b.re) && fabs(b.re) < 100) {
            complex result = a;
            for (int left = fabs(b.re) - 1; left; left >>= 1, a = a * a)
                if (left & 1) result = result * a;
            return b.re < 0 ? 1 / result : result;
        }
        const complex exponent = b * complex(log(fabs(a)), atan2(a.im, a.re));
        const Real size = exp(exponent.re);
        return {size * cos(exponent.im), exponent.im == 0 ? exponent.im : size * sin(exponent.im)};
    }
};

PLAIN_DTYPE(complex64, complex<float>)
PLAIN_DTYPE(complex128, complex<double>)
