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

// Where the four windows start, and the bytes that each lane takes from its own. Every row and tap shares these.
typedef struct {
    uint starts[4];
    uint16 picks;
} Windows;

// An initializer, since Oclgrind cannot run a function that returns a struct.
#define WINDOWS_AT(offsets)                                    \
    {{(offsets).s0, (offsets).s4, (offsets).s8, (offsets).sc}, \
     ((offsets) - (offsets).s000044448888cccc) * 0x01010101u + 0x03020100u}

INLINE uint8 pick_eight(__global const uchar *low, __global const uchar *high, const uint8 picks) {
    const uint8 words = (uint8)(*(__global const window *)low, *(__global const window *)high);
    return PICK_BYTES(words, picks);
}

INLINE uint16 pick_words(__global const uchar *row, const Windows at) {
    return (uint16)(pick_eight(row + at.starts[0], row + at.starts[1], at.picks.lo),
                    pick_eight(row + at.starts[2], row + at.starts[3], at.picks.hi));
}
