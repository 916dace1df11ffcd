// CPU, for any expression whose source lies across its target, such as a resize of a rotated picture.
//
// A work-item fills a tile of the target column by column, which follows the source's rows. It then transposes
// the tile, a square of 16 x 16 at a time, and writes it row by row. Squares at an edge step back and overlap
// their neighbours.
//
// The generated `many` and `one` make elements as they do for rows.cl, but keep them in the tile, one in each of
// its PLANES. `put_many` and `put_one` take them from there to the target.

#define AT(band, plane, place) (tile + (((band) * PLANES + (plane)) * PITCH + (place)) * 16)
#define SQUARE_START(first, number, length) MAX(MIN((first) + (number) * 16, (length) - 16), 0)

INLINE void transpose(ELEMENT *square) {
#if WIDTH > 1
    // Four perfect shuffles, two at a time, so that each four vectors stay in registers.
#define LOW(a, b) SHUFFLE(VECTOR, a, b, LIST16(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23))
#define HIGH(a, b) SHUFFLE(VECTOR, a, b, LIST16(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31))
    VECTOR halfway[16];
#pragma unroll
    for (int round = 0; round < 2; round++) {
        VECTOR *const from = round ? halfway : (VECTOR *)square, *const to = round ? (VECTOR *)square : halfway;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const VECTOR a = from[i], b = from[i + 4], c = from[i + 8], d = from[i + 12];
            to[4 * i] = LOW(LOW(a, c), LOW(b, d));
            to[4 * i + 1] = HIGH(LOW(a, c), LOW(b, d));
            to[4 * i + 2] = LOW(HIGH(a, c), HIGH(b, d));
            to[4 * i + 3] = HIGH(HIGH(a, c), HIGH(b, d));
        }
    }
#else
    for (int i = 1; i < 16; i++)
        for (int j = 0; j < i; j++) {
            const ELEMENT kept = square[i * 16 + j];
            square[i * 16 + j] = square[j * 16 + i];
            square[j * 16 + i] = kept;
        }
#endif
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void transposing(KERNEL_PARAMETERS) {
    READ_RECORD;
    ELEMENT tile[TILE_SIZE] __attribute__((aligned(128)));
    const idx piece = (idx)(get_group_id(0) - FIRST_GROUP);
    const idx top = band_of(ARGUMENTS, piece) * BANDS * 16, left = strip_of(ARGUMENTS, piece) * STRIPS * 16;
    const idx bands = MIN(BANDS, (ROWS - top + 15) / 16), strips = MIN(STRIPS, (COLUMNS - left + 15) / 16);
    const idx height = MIN(ROWS, 16), width = MIN(COLUMNS, 16);

    for (idx place = 0; place < (strips - 1) * 16 + width; place++) {
        const idx x = SQUARE_START(left, place / 16, COLUMNS) + place % 16;
        for (idx band = 0; band < bands; band++) {
            const idx y = SQUARE_START(top, band, ROWS);
#if WIDTH > 1
            const idx last = SQUARE_START(top, bands - 1, ROWS);
            const idx reached = height < 16 ? y : many(ARGUMENTS, piece, y, x, AT(band, 0, place), last);
            if (reached > y) {
                band += (reached - y) / 16 - 1;
                continue;
            }
#endif
#pragma unroll 1
            for (idx at = 0; at < height; at++)
                one(ARGUMENTS, piece, y + at, x, AT(band, 0, place) + at);
        }
    }

    for (idx band = 0; band < bands; band++) {
#pragma unroll 1
        for (idx square = 0; square < strips * PLANES; square++)
            transpose(AT(band, square % PLANES, square / PLANES * 16));
        for (idx row = 0; row < height; row++)
            for (idx strip = 0; strip < strips; strip++) {
                const idx y = SQUARE_START(top, band, ROWS) + row, x = SQUARE_START(left, strip, COLUMNS);
#if WIDTH > 1
                if (width == 16) {
                    put_many(ARGUMENTS, piece, y, x, AT(band, 0, strip * 16 + row));
                    continue;
                }
#endif
#pragma unroll 1
                for (idx at = 0; at < width; at++)
                    put_one(ARGUMENTS, piece, y, x + at, AT(band, 0, strip * 16 + row) + at);
            }
    }
}
