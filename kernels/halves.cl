// CPU: products of numbers that fit in 16 bits, for sixteen ints. x86 multiplies those far sooner than whole ints,
// and does two of them in each lane.

#if (defined(__AVX2__) || defined(cl_intel_vec_len_hint)) && defined(__has_builtin)
#if __has_builtin(__builtin_elementwise_min)
#define HALVES
#endif
#endif

#ifdef HALVES
typedef short halves __attribute__((ext_vector_type(32)));
#define AS_HALVES(x) __builtin_astype(x, halves)
#define AS_INTS(x) __builtin_astype(x, int16)

// The sum of each lane's two products, and the upper 16 bits of each product.
#if defined(__AVX512BW__) && __has_builtin(__builtin_ia32_pmaddwd512) && __has_builtin(__builtin_ia32_pmulhw512)
#define blend_halves(a, b) AS_INTS(__builtin_ia32_pmaddwd512(AS_HALVES(a), AS_HALVES(b)))
#define high_product16(a, b) AS_INTS(__builtin_ia32_pmulhw512(AS_HALVES(a), AS_HALVES(b)))
#elif defined(__AVX2__) && __has_builtin(__builtin_ia32_pmaddwd256) && __has_builtin(__builtin_ia32_pmulhw256)
#define ON_EIGHT(instruction, a, b) __builtin_astype(instruction(as_short16(a), as_short16(b)), int8)
#define ON_SIXTEEN(instruction, a, b) (int16)(ON_EIGHT(instruction, a.lo, b.lo), ON_EIGHT(instruction, a.hi, b.hi))
#define blend_halves(a, b) ON_SIXTEEN(__builtin_ia32_pmaddwd256, (a), (b))
#define high_product16(a, b) ON_SIXTEEN(__builtin_ia32_pmulhw256, (a), (b))
#else
// Intel's runtime names no instructions, but makes one of each of these.
typedef int products __attribute__((ext_vector_type(32)));
#define WIDENED(x) __builtin_convertvector(AS_HALVES(x), products)
#define EVERY_OTHER(all, n)                                                                                  \
    __builtin_shufflevector(all, all, n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, n + 16, n + 18, \
                            n + 20, n + 22, n + 24, n + 26, n + 28, n + 30)
INLINE int16 blend_halves(const int16 a, const int16 b) {
    const products all = WIDENED(a) * WIDENED(b);
    return EVERY_OTHER(all, 0) + EVERY_OTHER(all, 1);
}
#define high_product16(a, b) AS_INTS(__builtin_convertvector(WIDENED(a) * WIDENED(b) >> 16, halves))
#endif

INLINE int16 blend16(const int16 a, const int16 a_weight, const int16 b, const int16 b_weight) {
    return blend_halves(a | b << 16, a_weight | b_weight << 16);
}

INLINE int16 blend_fixed16(const int16 a, const int16 a_weight, const int16 b, const int16 b_weight) {
    const halves wholes = AS_HALVES((a >> 20 & 0xffff) | (b >> 4 & ~0xffff));
    const halves bytes = __builtin_elementwise_min(__builtin_elementwise_max(wholes, (halves)0), (halves)255);
    return blend_halves(AS_INTS(bytes), a_weight | b_weight << 16);
}
#else
#define FIXED_TO_BYTE(x) (MIN(MAX(x, (int16)0), (int16)0xfffffff) >> 20)
#define high_product16(a, b) ((a) * (b) >> 16)
#define blend16(a, a_weight, b, b_weight) ((a) * (a_weight) + (b) * (b_weight))
#define blend_fixed16(a, a_weight, b, b_weight) blend16(FIXED_TO_BYTE(a), a_weight, FIXED_TO_BYTE(b), b_weight)
#endif
