// What the JPEG kernels share. docs/jpeg.md tells how they work together; figures and tables cited are ITU-T T.81's.
//
// A kernel that meets anything it cannot be sure to decode as libjpeg-turbo does sets IRREGULAR, and the host then
// decodes that file. Whatever the bytes are, no kernel leaves its buffers, and every loop has a bound.
//
// No function returns a struct, since Oclgrind cannot run one that is inlined.

#define ME ((int)get_local_id(0))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

typedef struct {
    // By the next QUICK_BITS bits: in the low half the symbol that starts there, and in the high half a leap, which is
    // the sum of all the symbols of its block whose codes lie in those bits. Both are 0 if the first code is longer.
    uint quick[1 << QUICK_BITS];
    // For each length from 1: the first 16 bits that lie past its codes, and what turns a code into its value's place.
    int limits[16], offsets[16];
    uchar values[256];
} __attribute__((aligned(16))) HuffmanTable;

typedef struct {
    // For each component: its DC table, then its AC table.
    HuffmanTable huffman[6];
    // For each component, in zigzag order: the quantizer << 8 | the coefficient's place in its block.
    int quantizers[3][64];
    // The blocks after which the tables repeat: those of an MCU, or 1 if all components have equal tables.
    int cycle;
    // Whether the scan ends as it should, and whether all else is in order so far. Later kernels rely on both.
    int ended, sound;
} Picture;

// Each buffer adds to the cost of every launch, so arrays share them. In BY_SEGMENT, the Picture is followed by some
// arrays of 16 bytes a segment, and then by the stream.
#define PICTURE ((__global Picture *)BY_SEGMENT)
#define SEGMENT_ARRAY(type, number) ((__global type *)((__global int4 *)(PICTURE + 1) + (number) * SEGMENT_ROOM))
#define STREAM_WORDS SEGMENT_ARRAY(uint, SEGMENT_ARRAYS)

// SAMPLING has a byte for each component, as in the frame header. A component that is absent has no blocks.
#define BLOCKS_ACROSS(component) ((int)SAMPLING >> (8 * (component) + 4) & 15)
#define BLOCKS_DOWN(component) ((int)SAMPLING >> 8 * (component) & 15)
#define BLOCKS_OF(component) (BLOCKS_ACROSS(component) * BLOCKS_DOWN(component))
#define BLOCKS_BEFORE(component) (((component) > 0 ? BLOCKS_OF(0) : 0) + ((component) > 1 ? BLOCKS_OF(1) : 0))
#define COMPONENT_OF(block) (((block) >= BLOCKS_BEFORE(1)) + ((block) >= BLOCKS_BEFORE(2)))

// A symbol is a Huffman code and the `size` bits of a number after it. It moves on by `run` coefficients,
// which is END_OF_BLOCK if all the rest are zero.
#define END_OF_BLOCK 64
#define SYMBOL(length, size, run) ((length) + (size) | (size) << 5 | (run) << 9)
#define SYMBOL_BITS(symbol) ((symbol) & 31)
#define SYMBOL_SIZE(symbol) ((symbol) >> 5 & 15)
#define SYMBOL_RUN(symbol) ((symbol) >> 9)
// No code gives this run.
#define BAD_SYMBOL SYMBOL(16, 0, END_OF_BLOCK + 1)

// The symbol that starts `window`, whose code is known to be longer than `shorter` bits (figure F.16).
INLINE int searched_symbol(__local const HuffmanTable *table, const bool is_dc, const uint window, const int shorter) {
    const int top = window >> 16;
    int length = shorter + 1;
#pragma unroll
    for (int other = shorter; other < 16; other++)
        length += top >= table->limits[other];
    if (length > 16)
        return BAD_SYMBOL;
    const int value = table->values[((top >> (16 - length)) + table->offsets[length - 1]) & 255];
    const int size = value & 15, zeros = value >> 4;
    return SYMBOL(length, size, is_dc ? 1 : size || zeros == 15 ? zeros + 1 : END_OF_BLOCK);
}

INLINE uint quick_entry(__local const HuffmanTable *table, const uint window) {
    return table->quick[window >> (32 - QUICK_BITS)];
}

// The signed number that ends a symbol (figure F.12).
INLINE int number_of(const int symbol, const uint window) {
    const int mask = (1 << SYMBOL_SIZE(symbol)) - 1, bits = window >> (32 - SYMBOL_BITS(symbol)) & mask;
    return bits > mask >> 1 ? bits : bits - mask;
}

INLINE void load_tables(__local HuffmanTable *to, __global const HuffmanTable *from, const int count) {
    for (int at = ME; at < count * (int)(sizeof(HuffmanTable) / 16); at += get_local_size(0))
        ((__local int4 *)to)[at] = ((__global const int4 *)from)[at];
    SYNC();
}

// Reads the unstuffed stream, whose words have their first bit at the top. It fetches a word before it is needed.
typedef struct {
    __global const uint *words;
    int position;
    uint high, low, next;
} BitReader;

INLINE void seek(BitReader *reader, __global const uint *words, const int position) {
    __global const uint *word = words + (position >> 5);
    *reader = (BitReader){words, position, word[0], word[1], word[2]};
}

INLINE uint shifted_bits(const uint high, const uint low, const int shift) {
    return ((ulong)high << 32 | low) << shift >> 32;
}

INLINE uint peek(const BitReader *reader) { return shifted_bits(reader->high, reader->low, reader->position & 31); }

// By at most 32 bits.
INLINE void skip(BitReader *reader, const int bits) {
    const int before = reader->position;
    reader->position += bits;
    if ((before ^ reader->position) & 32) {
        reader->high = reader->low;
        reader->low = reader->next;
        reader->next = reader->words[(reader->position >> 5) + 2];
    }
}

// Prefix sums of x, y and z. They start again at a term whose w is set.
INLINE int4 summed(const int4 before, const int4 term) {
    return term.w ? term : as_int4(as_uint4(before) + as_uint4(term));
}

// The sum of the terms of the work-items before this one. Afterwards, `room` ends with the whole group's.
INLINE int4 group_prefix(int4 sum, __local int4 *room) {
    SYNC();
    room[ME] = sum;
    for (int step = 1; step < GROUP; step *= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        sum = summed(ME >= step ? room[ME - step] : (int4)0, sum);
        barrier(CLK_LOCAL_MEM_FENCE);
        room[ME] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return ME ? room[ME - 1] : (int4)0;
}

// One work-group replaces each term from `first` up to `last` by the sum of those before it.
INLINE void prefix_sums(__global int4 *terms, const int first, const int last, __local int4 *room) {
    const int share = (last - first + GROUP - 1) / GROUP, start = first + ME * share, stop = MIN(start + share, last);
    SYNC();
    int4 sum = 0;
#pragma unroll 4
    for (int at = start; at < stop; at++)
        sum = summed(sum, terms[at]);
    sum = group_prefix(sum, room);
#pragma unroll 4
    for (int at = start; at < stop; at++) {
        const int4 term = terms[at];
        terms[at] = sum;
        sum = summed(sum, term);
    }
    SYNC();
}
