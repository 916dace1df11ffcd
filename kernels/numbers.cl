// Arithmetic whose last bit matters. Each macro makes one function for vectors of N (empty for scalars).
// float16 travels as ushort, so no kernel needs cl_khr_fp16.

// Where the compiler knows that it targets x86, the conversions are single instructions rather than calls.
#if defined(ON_CPU) && defined(__F16C__) && defined(__clang__)
#define NARROW8(value) as_ushort8(__builtin_ia32_vcvtps2ph256(value, 0))
#ifdef __AVX512F__
#define NARROW16(value) __builtin_astype(__builtin_ia32_vcvtps2ph512_mask(value, 0, (short16)0, 0xffff), ushort16)
#else
#define NARROW16(value) (ushort16)(NARROW8(value.lo), NARROW8(value.hi))
#endif
#define NARROW4(value) NARROW8((float8)(value, value)).lo
#define NARROW2(value) NARROW4((float4)(value, value)).lo
#define NARROW(value) NARROW8((float8)(value)).s0
#define ROUND_TO_HALF(N) \
    INLINE ushort##N round_to_half##N(float##N value) { return NARROW##N(value); }
#else
#define ROUND_TO_HALF(N)                                                                   \
    INLINE ushort##N round_to_half##N(float##N value) {                                    \
        ushort##N bits;                                                                    \
        vstore_half##N##_rte(value, 0, (__private half *)&bits);                           \
        return bits;                                                                       \
    }
#endif

// Drivers disagree on what becomes of a NaN's payload; these two keep it, as numpy does.
#define FROM_HALF(N)                                                                       \
    INLINE float##N from_half##N(ushort##N bits) {                                         \
        const uint##N wide = convert_uint##N(bits);                                        \
        const uint##N nan = (wide & 0x8000u) << 16 | 0x7f800000u | (wide & 0x3ffu) << 13;  \
        const float##N value = vload_half##N(0, (const __private half *)&bits);            \
        return (wide & 0x7fffu) > 0x7c00u ? as_float##N(nan) : value;                      \
    }

#define TO_HALF(N)                                                                         \
    INLINE ushort##N to_half##N(float##N value) {                                          \
        const uint##N wide = as_uint##N(value), payload = (wide & 0x7fffffu) >> 13;        \
        const uint##N nan = (wide >> 16 & 0x8000u) | 0x7c00u | MAX(payload, (uint##N)(1)); \
        const uint##N rounded = convert_uint##N(round_to_half##N(value));                  \
        return convert_ushort##N(value != value ? nan : rounded);                          \
    }

// Rounding a double to float and then to half would round twice. Rounding to odd first makes that harmless.
#define TO_ODD_FLOAT(N)                                                                    \
    INLINE float##N to_odd_float##N(double##N value) {                                     \
        const ulong##N bits = as_ulong##N(value), dropped = bits & 0x1fffffffUL;           \
        const ulong##N odd = (bits ^ dropped) | MIN(dropped, (ulong##N)(1)) << 29;         \
        return convert_float##N(as_double##N(odd));                                        \
    }

#ifdef EXACT_DIVISION
#define DIVIDE(N) \
    INLINE float##N divide##N(float##N x, float##N d) { return x / d; }
#define ROOT(N) \
    INLINE float##N root##N(float##N x) { return sqrt(x); }
#else
// OpenCL lets a quotient be 2.5 ulp off. One step on the exact remainder mends that.
// A tiny dividend is scaled up for it, or the remainder would underflow.
#define DIVIDE(N)                                                                          \
    INLINE float##N divide##N(float##N x, float##N d) {                                    \
        const float##N rough = x / d, one = (float##N)(1.0f);                              \
        const float##N up = fabs(x) < 0x1p-64f ? one * 0x1p64f : one;                      \
        const float##N down = fabs(x) < 0x1p-64f ? one * 0x1p-64f : one;                   \
        const float##N step = fma(-rough, d * up, x * up) * (1.0f / d);                    \
        const float##N better = fma(step, down, rough);                                    \
        return fabs(better) < INFINITY && fabs(rough) > 0x1p-100f ? better : rough;        \
    }
// A root r is right if r * (the float below) < x <= r * (the float above). Tiny numbers are scaled up for that test.
#define ROOT(N)                                                                            \
    INLINE float##N root##N(float##N given) {                                              \
        const float##N x = given < 0x1p-64f ? given * 0x1p64f : given, rough = sqrt(x);    \
        const float##N near = fma(fma(-rough, rough, x), 0.5f / rough, rough);             \
        const float##N below = as_float##N(as_uint##N(near) - 1u), above = as_float##N(as_uint##N(near) + 1u); \
        const float##N r = fma(-near, below, x) <= 0.0f ? below : fma(-near, above, x) > 0.0f ? above : near;  \
        return x > 0.0f && x < INFINITY ? (given < 0x1p-64f ? r * 0x1p-32f : r) : rough;   \
    }
#endif
