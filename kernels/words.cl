// For the skeletons that move 16 bytes at a time from any address. A mask has one bit for each of those bytes.

INLINE uint bits_below(const idx count) { return (1u << (uint)clamp(count, (idx)0, (idx)16)) - 1; }

// The five aligned words that cover 16 bytes. Oclgrind cannot run a function that returns a struct.
typedef uint8 Cover;

INLINE bool has_cover(const idx from, const idx bytes) { return from >= 0 && from + 20 <= bytes; }

INLINE Cover load_cover(__global const uchar *source, const idx from, const uint mask) {
    __global const uint *at = (__global const uint *)(source + (from & -4));
    Cover cover = 0;
    if (mask) {
        cover.lo = (uint4)(at[0], at[1], at[2], at[3]);
        cover.s4 = at[4];
    }
    return cover;
}

INLINE uint word_from(const uint low, const uint high, const uint shift) { return upsample(high, low) >> shift; }

// `value`, with the bytes that `mask` marks taken from `cover`.
INLINE uint4 merged(const uint4 value, const Cover cover, const idx from, const uint mask) {
    const uint shift = ((uint)from & 3) * 8;
    const uint4 own = cover.lo, nibbles = (uint4)(mask) >> (uint4)(0, 4, 8, 12) & 15u;
    const uint4 moved = (uint4)(word_from(own.x, own.y, shift), word_from(own.y, own.z, shift),
                                word_from(own.z, own.w, shift), word_from(own.w, cover.s4, shift));
    // The first product puts each bit at the bottom of a byte, and the second fills that byte.
    return bitselect(value, moved, (nibbles * 0x00204081u & 0x01010101u) * 255u);
}
