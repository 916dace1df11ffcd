// CPU: the entries at 16 places in a table of 256 bytes, which AVX-512 holds in four registers.
// BYTE_TABLES is 0 elsewhere, since a compiler would then take the permutes apart.

#if defined(__clang__) && (defined(__AVX512F__) || (defined(cl_intel_vec_len_hint) && defined(WIDE_VECTORS)))
#define BYTE_TABLES 1
#define FOUR(words, four) (uint4)(words[four.s0], words[four.s1], words[four.s2], words[four.s3])

typedef uint16 __attribute__((aligned(1))) quarter;

INLINE uint16 from_quarter(__global const uchar *table, const int number, const uint16 at) {
    const uint16 words = ((__global const quarter *)table)[number];
    return (uint16)(FOUR(words, at.s0123), FOUR(words, at.s4567), FOUR(words, at.s89ab), FOUR(words, at.scdef));
}

// The entry is the low byte of each lane.
INLINE uint16 look_up_bytes(__global const uchar *table, const uint16 places) {
    const uint16 at = places >> 2 & 15;
    const int16 is_even = (places & 64) == 0;
    const uint16 low = is_even ? from_quarter(table, 0, at) : from_quarter(table, 1, at);
    const uint16 high = is_even ? from_quarter(table, 2, at) : from_quarter(table, 3, at);
    return (places < 128 ? low : high) >> (places << 3 & 24);
}
#else
#define BYTE_TABLES 0
#define look_up_bytes(table, places) (places)
#endif
