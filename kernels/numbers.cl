// Arithmetic whose last bit matters. Each macro makes one function for vectors of N (empty for scalars).
// float16 travels as ushort, so no kernel needs cl_khr_fp16.

// Drivers disagree on what becomes of a NaN's payload; these keep it, as numpy does.
#define FROM_HALF(N)                                                                       \
    INLINE float##N from_half##N(ushort##N bits) {                                         \
        const uint##N wide = convert_uint##N(bits);                                        \
        const uint##N nan = (wide & 0x8000u) << 16 | 0x7f800000u | (wide & 0x3ffu) << 13;  \
        const float##N value = vload_half##N(0, (const __private half *)&bits);            \
        return (wide & 0x7fffu) > 0x7c00u ? as_float##N(nan) : value;                      \
    }

#define TO_HALF(N)                                                                         \
    INLINE ushort##N to_half##N(float##N value) {                                          \
        ushort##N bits;                                                                    \
        vstore_half##N##_rte(value, 0, (__private half *)&bits);                           \
        const uint##N wide = as_uint##N(value);                                            \
        const uint##N payload = max((wide & 0x7fffffu) >> 13, (uint##N)(1));               \
        const uint##N nan = (wide >> 16 & 0x8000u) | 0x7c00u | payload;                    \
        return convert_ushort##N(value != value ? nan : convert_uint##N(bits));            \
    }

// Rounding a double to float and then to half would round twice. Rounding to odd first makes that harmless.
#define TO_ODD_FLOAT(N)                                                                    \
    INLINE float##N to_odd_float##N(double##N value) {                                     \
        const ulong##N bits = as_ulong##N(value), dropped = bits & 0x1fffffffUL;           \
        const ulong##N odd = (bits ^ dropped) | min(dropped, (ulong##N)(1)) << 29;         \
        return convert_float##N(as_double##N(odd));                                        \
    }

#ifdef EXACT_DIVISION
#define DIVIDE(N) \
    INLINE float##N divide##N(float##N x, float##N d) { return x / d; }
#else
// OpenCL lets a quotient be 2.5 ulp off. One step on the exact remainder mends that.
#define DIVIDE(N)                                                                          \
    INLINE float##N divide##N(float##N x, float##N d) {                                    \
        const float##N rough = x / d, better = fma(fma(-rough, d, x), 1.0f / d, rough);    \
        return fabs(better) < INFINITY && fabs(rough) > 0x1p-100f ? better : rough;        \
    }
#endif
