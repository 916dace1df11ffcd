// CPU: the 32-bit words at 16 byte offsets, where each four of those lie within 16 bytes from their first.
// A shuffle then stands in for four loads. WINDOWS is 0 where the compiler offers no such shuffle.

#if defined(__AVX2__) && defined(__clang__)
#define WINDOWS 1
typedef char bytes32 __attribute__((vector_size(32)));
#define PICK_BYTES(words, picks) \
    as_uint8(__builtin_ia32_pshufb256(__builtin_astype(words, bytes32), __builtin_astype(picks, bytes32)))
#elif defined(cl_intel_vec_len_hint)
// Intel's runtime makes one instruction of the built-in.
#define WINDOWS 1
#define PICK_HALF(words, picks) as_uint4(shuffle(as_uchar16(words), as_uchar16(picks)))
#define PICK_BYTES(words, picks) (uint8)(PICK_HALF(words.lo, picks.lo), PICK_HALF(words.hi, picks.hi))
#else
#define WINDOWS 0
#define PICK_BYTES(words, picks) (words)
#endif

typedef uint4 __attribute__((aligned(1))) window;

INLINE uint8 pick_eight(__global const uchar *start, const uint8 offsets) {
    const uint8 words = (uint8)(*(__global const window *)(start + offsets.s0),
                                *(__global const window *)(start + offsets.s4));
    const uint8 picks = (offsets - offsets.s00004444) * 0x01010101u + 0x03020100u;
    return PICK_BYTES(words, picks);
}

INLINE uint16 pick_words(__global const uchar *start, const uint16 offsets) {
    return (uint16)(pick_eight(start, offsets.lo), pick_eight(start, offsets.hi));
}
