// Lists where each block starts in the stream, and then turns the blocks that are needed into samples.
//
// Coefficients never reach global memory: the work-item that transforms a block decodes it once more.

// BY_BLOCK starts with the components' planes, each as large as its blocks in all the MCUs.
#define AFTER_BLOCKS(count) (BY_BLOCK + (idx)(count) * MCUS_ACROSS * MCUS_DOWN * 64)
#define PLANE(component) AFTER_BLOCKS(BLOCKS_BEFORE(component))
#define PITCH(component) ((int)MCUS_ACROSS * BLOCKS_ACROSS(component) * 8)

// For each block: the position of its DC symbol, and a word with that symbol's length and the coefficient itself.
// That counts from the start of the symbol's segment, unless a restart came between.
#define BLOCKS ((__global int2 *)AFTER_BLOCKS(MCU_BLOCKS))
#define BLOCK_FACTS(dc, restarted, symbol) (int)((uint)(dc) << 16 | (restarted) << 5 | SYMBOL_BITS(symbol))
#define BLOCK_DC(block) ((block).y >> 16)
#define BLOCK_RESTARTED(block) ((block).y & 32)

INLINE int component_of_sums(const int4 sums, const int component) {
    return component == 0 ? sums.x : component == 1 ? sums.y : sums.z;
}

// Afterwards, SUMS has each segment's sum of DC differences, by component.
__kernel void jpeg_list_blocks(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local HuffmanTable huffman[6];
    load_tables(huffman, PICTURE->huffman, 2 * COMPONENTS);
    const int start = WORK_ITEM * SEGMENT_BITS, stop = MIN(start + SEGMENT_BITS, stream_bits(ARGUMENTS));
    if (start >= stop)
        return;
    const int total = MCUS_ACROSS * MCUS_DOWN * MCU_BLOCKS, per_interval = INTERVAL_MCUS * MCU_BLOCKS;
    Decoder decoder;
    start_decoder(ARGUMENTS, &decoder, start, SEGMENTS[WORK_ITEM].entry);
    int block = decoder.interval * per_interval + SUMS[WORK_ITEM].x;
    int interval_stop = MIN((decoder.interval + 1) * per_interval, total);
    decoder.cycle = MCU_BLOCKS;
    decoder.block = block % decoder.cycle;

    int4 sums = 0;
    bool broken = false;
    while (decoder.bits.position < stop) {
        __local const HuffmanTable *table = huffman + decoder.table;
        const uint window = peek(&decoder.bits);
        uint entry = quick_entry(table, window);
        if (!entry)
            entry = searched_symbol(table, decoder.k == 0, window, QUICK_BITS) * 0x10001u;
        // As in libjpeg-turbo, what lies between an interval's last block and its marker is ignored.
        const bool counts = block < interval_stop;
        broken |= counts & ((entry & 0xFFFF) == BAD_SYMBOL);
        if (counts & (decoder.k == 0)) {
            const int component = COMPONENT_OF(decoder.block);
            sums += ((int4)(0, 1, 2, 3) == component) & number_of(entry, window);
            const int dc = component_of_sums(sums, component);
            BLOCKS[block] = (int2)(decoder.bits.position, BLOCK_FACTS(dc, sums.w, entry));
        }
        block += take(ARGUMENTS, &decoder, next_step(&decoder, entry, stop));
        if (has_overrun(&decoder)) {
            broken |= counts;
            restart(ARGUMENTS, &decoder);
            block = interval_stop;
            interval_stop = MIN(block + per_interval, total);
            sums = (int4)(0, 0, 0, true);
        }
    }
    SUMS[WORK_ITEM] = sums;
    if (broken)
        atomic_or(IRREGULAR, 1);
}

// Afterwards, SUMS has the DC coefficients with which each segment starts.
__kernel void jpeg_sum_dc(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local int4 room[GROUP];
    const int count = segment_count(stream_bits(ARGUMENTS));
    prefix_sums(SUMS, 0, count, room);
    // A sum that runs away wraps in some versions of libjpeg-turbo, and is an error in others.
    int outside = !count;
    for (int at = ME; at < count; at += GROUP) {
        const int4 beyond = (SUMS[at] + 32768) >> 16;
        outside |= beyond.x | beyond.y | beyond.z;
    }
    if (outside)
        atomic_or(IRREGULAR, 1);
    SYNC();
    if (ME == 0)
        PICTURE->sound = !IRREGULAR[0];
}

// Not zero unless `value` is a signed number of so many bits.
#define OVERFLOW(value, bits) (((value) + (1 << ((bits) - 1))) >> (bits))

// Eight points of Loeffler, Ligtenberg and Moschytz's inverse DCT, with 13-bit constants, rounded by `shift` bits.
INLINE void inverse_dct(int *points, const int step, const int shift) {
    const int half_unit = 1 << (shift - 1);
    const int c0 = points[0], c2 = points[2 * step], c4 = points[4 * step], c6 = points[6 * step];
    const int outer = (c0 + c4) * 8192 + half_unit, inner = (c0 - c4) * 8192 + half_unit;
    const int wide = c2 * 10703 + c6 * 4433, narrow = c2 * 4433 - c6 * 10704;
    const int even[4] = {outer + wide, inner + narrow, inner - narrow, outer - wide};
    // The odd half's rotations, multiplied out. Where multiply-add is one instruction, factoring gains nothing.
    const int c1 = points[step], c3 = points[3 * step], c5 = points[5 * step], c7 = points[7 * step];
    const int odd[4] = {
        c1 * 11363 + c3 * 9633 + c5 * 6437 + c7 * 2260,
        c1 * 9633 - c3 * 2259 - c5 * 11362 - c7 * 6436,
        c1 * 6437 - c3 * 11362 + c5 * 2261 + c7 * 9633,
        c1 * 2260 - c3 * 6436 + c5 * 9633 - c7 * 11363,
    };
#pragma unroll
    for (int at = 0; at < 4; at++) {
        points[at * step] = (even[at] + odd[at]) >> shift;
        points[(7 - at) * step] = (even[at] - odd[at]) >> shift;
    }
}

// The C and the SIMD forms of libjpeg-turbo's transform differ once a coefficient, a column's result or a sample
// outgrows these. No encoder's file comes near them.
#define COEFFICIENT_BITS 14
#define COLUMN_BITS 15
#define SAMPLE_BITS 10

// A work-item takes one block of the needed MCUs, and a work-group keeps to one component.
__kernel void jpeg_transform(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local HuffmanTable table;
    __local int quantizers[64];
    // A work-item's coefficients lie in pairs down one column, and so in one memory bank.
    __local short2 coefficients[32][BLOCK_GROUP];
    const int groups = ((int)(BOX_MCUS_ACROSS * BOX_MCUS_DOWN) + BLOCK_GROUP - 1) / BLOCK_GROUP;
    const int component = COMPONENT_OF((int)WORK_GROUP / groups);
    for (int k = ME; k < 64; k += BLOCK_GROUP)
        quantizers[k] = PICTURE->quantizers[component][k];
    load_tables(&table, PICTURE->huffman + 2 * component + 1, 1);

    const int across = BLOCKS_ACROSS(component), down = BLOCKS_DOWN(component), per_row = BOX_MCUS_ACROSS * across;
    const int number = WORK_ITEM - BLOCKS_BEFORE(component) * groups * BLOCK_GROUP;
    if (number >= per_row * BOX_MCUS_DOWN * down || !PICTURE->sound)
        return;
    const int x = BOX_MCU_LEFT * across + number % per_row, y = BOX_MCU_TOP * down + number / per_row;
    const int mcu = y / down * MCUS_ACROSS + x / across;
    const int2 block = BLOCKS[mcu * MCU_BLOCKS + BLOCKS_BEFORE(component) + y % down * across + x % across];
    BitReader bits;
    seek(&bits, STREAM_WORDS, block.x + SYMBOL_BITS(block.y));
    const int4 earlier = BLOCK_RESTARTED(block) ? (int4)0 : SUMS[block.x / SEGMENT_BITS];
    const int dc = (short)(component_of_sums(earlier, component) + BLOCK_DC(block)) * (quantizers[0] >> 8);

#pragma unroll
    for (int pair = 0; pair < 32; pair++)
        coefficients[pair][ME] = (short2)0;
    int overflow = OVERFLOW(dc, COEFFICIENT_BITS);
    for (int k = 0; k < 63;) {
        const uint window = peek(&bits);
        const int quick = quick_entry(&table, window) & 0xFFFF;
        const int symbol = quick ? quick : searched_symbol(&table, false, window, QUICK_BITS);
        skip(&bits, SYMBOL_BITS(symbol));
        k += SYMBOL_RUN(symbol);
        if (SYMBOL_SIZE(symbol)) {
            // A run past the block's end lands on its last coefficient, as in libjpeg-turbo.
            const int entry = quantizers[MIN(k, 63)], place = entry & 63;
            const int value = number_of(symbol, window) * (entry >> 8);
            ((__local short *)&coefficients[place / 2][ME])[place % 2] = value;
            overflow |= OVERFLOW(value, COEFFICIENT_BITS);
        }
    }

    int points[64];
#pragma unroll
    for (int pair = 0; pair < 32; pair++) {
        const short2 both = coefficients[pair][ME];
        points[2 * pair] = pair ? both.x : dc;
        points[2 * pair + 1] = both.y;
    }
#pragma unroll
    for (int column = 0; column < 8; column++)
        inverse_dct(points + column, 8, 11);
    __global uchar *corner = PLANE(component) + ((idx)y * PITCH(component) + x) * 8;
    int8 beyond = 0;
#pragma unroll
    for (int row = 0; row < 8; row++) {
        int *p = points + 8 * row;
        beyond |= OVERFLOW((int8)(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]), COLUMN_BITS);
        inverse_dct(p, 1, 18);
        const int8 samples = (int8)(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]);
        beyond |= OVERFLOW(samples, SAMPLE_BITS);
        *(__global uint2 *)(corner + row * PITCH(component)) = as_uint2(convert_uchar8_sat(samples + 128));
    }
    if (overflow || any(beyond != 0))
        atomic_or(IRREGULAR, 1);
}
