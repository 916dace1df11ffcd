// Makes a picture's tables from its file's own bytes, since the host would take longer over them than over all else.

#define DEFINE_HUFFMAN 0xC4
#define DEFINE_QUANTIZERS 0xDB
#define START_OF_SCAN 0xDA
// Where a table starts in the file, by its slot: four for DC, four for AC and four for quantizers.
#define QUANTIZER_SLOT 8
#define SLOTS 12
// The segments and tables that one work-item will step through. Files have about ten.
#define MOST_STEPS 96

// TABLE_CHOICES has 16 bits for each component: its byte of the scan header, then its quantizer's slot.
#define CHOICE(component, shift) ((int)(TABLE_CHOICES >> (16 * (component) + (shift))) & 3)
#define HUFFMAN_SLOT(table) ((table) % 2 ? 4 + CHOICE((table) / 2, 0) : CHOICE((table) / 2, 4))
#define QUANTIZERS_OF(component) (QUANTIZER_SLOT + CHOICE(component, 8))

// The host has checked that the segments follow one another up to the scan, but not what is in them.
INLINE bool find_tables(PARAMETERS, __local int *starts) {
    for (int slot = 0; slot < SLOTS; slot++)
        starts[slot] = 0;
    int at = FIRST_TABLE, end = at, marker = 0;
    for (int step = 0; step < MOST_STEPS && at <= end; step++) {
        if (at == end) {
            if (at + 4 > SCAN_START)
                return false;
            marker = FILE[at + 1];
            if (marker == START_OF_SCAN)
                return true;
            end = MIN(at + 2 + (FILE[at + 2] << 8 | FILE[at + 3]), (int)SCAN_START);
            at = marker == DEFINE_HUFFMAN || marker == DEFINE_QUANTIZERS ? at + 4 : end;
            continue;
        }
        const int kind = FILE[at] >> 4, slot = FILE[at] & 15;
        if (kind > 1 || slot > 3 || at + 17 > end)
            return false;
        if (marker == DEFINE_QUANTIZERS) {
            starts[QUANTIZER_SLOT + slot] = at;
            at += 1 + (64 << kind);
        } else {
            int count = 0;
            for (int length = 1; length <= 16; length++)
                count += FILE[at + length];
            if (count > 256)
                return false;
            starts[4 * kind + slot] = at;
            at += 17 + count;
        }
    }
    return false;
}

__constant uchar zigzag[64] = {ZIGZAG};
__constant uchar standard_tables[4][STANDARD_TABLE_BYTES] = {STANDARD_TABLES};

// A byte of a table's definition: its slot, 16 counts, and its values. Webcams leave their tables out and mean the
// standard's, which fill the first two slots of each kind.
INLINE int defining_byte(PARAMETERS, __local const int *starts, const int table, const int at) {
    const int slot = HUFFMAN_SLOT(table);
    return starts[slot] ? FILE[starts[slot] + at] : standard_tables[slot / 4 * 2 + slot % 2][at];
}

// Gives the number of codes (figure C.2), or -1 if they do not fit their lengths. No code may be all ones.
INLINE int assign_codes(PARAMETERS, __local const int *starts, const int number, __local HuffmanTable *table) {
    int code = 0, total = 0;
    bool fit = true;
    for (int length = 1; length <= 16; length++) {
        const int count = defining_byte(ARGUMENTS, starts, number, length);
        table->offsets[length - 1] = total - code;
        total += count;
        code += count;
        fit &= code < 1 << length;
        table->limits[length - 1] = MIN(code, 1 << length) << (16 - length);
        code *= 2;
    }
    return fit ? total : -1;
}

// Adds the AC symbols that follow a first one. The runs before an end of block must sum to less than END_OF_BLOCK.
INLINE int leap_from(int leap, __local const HuffmanTable *ac, const uint window) {
    while (leap && SYMBOL_BITS(leap) < QUICK_BITS && SYMBOL_RUN(leap) < END_OF_BLOCK - 16) {
        const int symbol = quick_entry(ac, window << SYMBOL_BITS(leap));
        if (!symbol || SYMBOL_BITS(leap) + SYMBOL_BITS(symbol) - SYMBOL_SIZE(symbol) > QUICK_BITS)
            break;
        leap += SYMBOL(SYMBOL_BITS(symbol), 0, SYMBOL_RUN(symbol));
    }
    return leap;
}

__kernel void jpeg_make_tables(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local HuffmanTable huffman[6];
    __local int starts[SLOTS], counts[6], faults, differences;
    const int used = 2 * COMPONENTS;
    if (ME == 0) {
        faults = !find_tables(ARGUMENTS, starts);
        differences = 0;
        // A table that was found last may reach past its segment.
        for (int slot = 0; faults && slot < SLOTS; slot++)
            starts[slot] = 0;
    }
    SYNC();
    for (int table = ME; table < used; table += GROUP) {
        const int slot = HUFFMAN_SLOT(table);
        counts[table] = assign_codes(ARGUMENTS, starts, table, huffman + table);
        if (counts[table] < 0 || (!starts[slot] && slot % 4 > 1))
            atomic_inc(&faults);
    }
    SYNC();
    for (int at = ME; at < used * 256; at += GROUP) {
        const int table = at / 256, place = at % 256;
        const int value = place < counts[table] ? defining_byte(ARGUMENTS, starts, table, 17 + place) : 0;
        huffman[table].values[place] = value;
        if (table % 2 == 0 && value > 15)
            atomic_inc(&faults);
    }
    for (int at = ME; at < COMPONENTS * 64; at += GROUP) {
        const int start = starts[QUANTIZERS_OF(at / 64)], k = at % 64;
        __global const uchar *table = FILE + start;
        const int quantizer = !start ? 0 : table[0] >> 4 ? table[1 + 2 * k] << 8 | table[2 + 2 * k] : table[1 + k];
        PICTURE->quantizers[at / 64][k] = quantizer << 8 | zigzag[k];
        if (!start)
            atomic_inc(&faults);
    }
    SYNC();
    for (int at = ME; at < used << QUICK_BITS; at += GROUP) {
        const int table = at >> QUICK_BITS, bits = at & ((1 << QUICK_BITS) - 1);
        const int symbol = searched_symbol(huffman + table, table % 2 == 0, (uint)bits << (32 - QUICK_BITS), 0);
        huffman[table].quick[bits] = SYMBOL_BITS(symbol) - SYMBOL_SIZE(symbol) <= QUICK_BITS ? symbol : 0;
    }
    SYNC();
    int differing = 0;
    for (int table = 0; table < used; table++) {
        __local const HuffmanTable *own = huffman + table, *first = huffman + table % 2;
        __global HuffmanTable *copy = PICTURE->huffman + table;
        for (int bits = ME; bits < 1 << QUICK_BITS; bits += GROUP) {
            const uint leap = leap_from(own->quick[bits], huffman + (table | 1), (uint)bits << (32 - QUICK_BITS));
            copy->quick[bits] = leap << 16 | own->quick[bits];
        }
        for (int at = ME; at < 256; at += GROUP)
            differing |= (copy->values[at] = own->values[at]) ^ first->values[at];
        for (int at = ME; at < 16; at += GROUP) {
            differing |= (copy->limits[at] = own->limits[at]) ^ first->limits[at];
            copy->offsets[at] = own->offsets[at];
        }
    }
    if (differing)
        atomic_inc(&differences);
    SYNC();
    if (ME == 0) {
        PICTURE->cycle = differences ? MCU_BLOCKS : 1;
        PICTURE->ended = false;
        PICTURE->sound = !faults;
        IRREGULAR[0] = 0;
    }
}
