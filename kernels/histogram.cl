// Counts the values of X, which are numbers of bins, for each plane, channel and tile of a grid.
//
// `count` takes a band of a tile's rows in each work-group, and leaves PARTIAL counts. `finish` adds those up, and
// gives them as they are or makes a table that equalizes. A group holds a SLICE of the BINS, which is mostly all.

#define SLICES ((BINS + SLICE - 1) / SLICE)
#define TILES (GRID_ROWS * GRID_COLUMNS)
// This many neighbouring items share a row.
#define TEAM MIN(GROUP, 32)
#define PIXELS_AT_ONCE 4

// A CPU counts neighbouring pixels in separate COPIES, or each would wait for the last where they are equal.
#define COUNTER(copy, channel) (counts + ((copy) % COPIES * CHANNELS + (channel)) * (SLICE + 8))

INLINE void count_bin(__local uint *counter, const uint bin) {
    const bool any_byte = (sizeof(X_TYPE) == 1) & (SLICE == 256);
    if (any_byte || bin < SLICE)
        COUNT_ONE(counter + bin);
}

GROUP_KERNEL void count(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local uint counts[COPIES * CHANNELS * (SLICE + 8)];
    const idx slice = WORK_GROUP % SLICES, band = WORK_GROUP / SLICES % BANDS;
    const idx tile = WORK_GROUP / SLICES / BANDS % TILES, number = WORK_GROUP / SLICES / BANDS / TILES;
    const Plane plane = PLANE(number);
    const idx top = tile / GRID_COLUMNS * TILE_HEIGHT, left = tile % GRID_COLUMNS * TILE_WIDTH;
    const idx bottom = top + MIN((band + 1) * BAND_HEIGHT, TILE_HEIGHT), right = left + TILE_WIDTH;
    const uint first_bin = slice * SLICE;

    SHARED_LOOP(i, COPIES * CHANNELS * (SLICE + 8)) counts[i] = 0;
    WAIT_FOR_GROUP;
    // Tiles that overhang the picture reflect it.
    for (idx row = top + band * BAND_HEIGHT + ITEM / TEAM; row < bottom; row += GROUP / TEAM) {
        const idx y = bordered(row, HEIGHT, REFLECT);
        idx x = left + ITEM % TEAM;
        for (; x + (PIXELS_AT_ONCE - 1) * TEAM < MIN(right, WIDTH); x += PIXELS_AT_ONCE * TEAM) {
            uint bins[PIXELS_AT_ONCE * CHANNELS];
#pragma unroll
            for (int i = 0; i < PIXELS_AT_ONCE * CHANNELS; i++)
                bins[i] = READ(plane, y, (x + i / CHANNELS * TEAM) * CHANNELS + i % CHANNELS);
#pragma unroll
            for (int i = 0; i < PIXELS_AT_ONCE * CHANNELS; i++)
                count_bin(COUNTER(i / CHANNELS, i % CHANNELS), bins[i] - first_bin);
        }
        for (; x < right; x += TEAM)
            for (int c = 0; c < CHANNELS; c++)
                count_bin(COUNTER(0, c), READ(plane, y, bordered(x, WIDTH, REFLECT) * CHANNELS + c) - first_bin);
    }
    WAIT_FOR_GROUP;
    for (int c = 0; c < CHANNELS; c++) {
        __global uint *const partial = PARTIAL + (((number * CHANNELS + c) * TILES + tile) * BANDS + band) * BINS;
        SHARED_LOOP(bin, MIN(SLICE, BINS - (int)first_bin)) {
            uint sum = 0;
            for (int copy = 0; copy < COPIES; copy++)
                sum += COUNTER(copy, c)[bin];
            partial[first_bin + bin] = sum;
        }
    }
}

#ifdef EQUALIZE

INLINE uchar nearest_byte(const long count, const float scale) { return (int)MIN(rint((float)count * scale), 255.0f); }

// The darkest level becomes 0, and the others are spread over the rest.
INLINE void opencv(PARAMETERS, __local long *counts, const long total, __global uchar *table) {
    int darkest = 0;
    while (!counts[darkest])
        darkest++;
    const long others = total - counts[darkest];
    const float scale = others ? divide(255.0f, (float)others) : 0.0f;
    long below = 0;
    for (int level = 0; level < 256; level++) {
        below += level > darkest ? counts[level] : 0;
        table[level] = others ? nearest_byte(below, scale) : level;
    }
}

// It is the brightest level that does not count, and the steps are whole numbers of pixels.
INLINE void pillow(PARAMETERS, __local long *counts, const long total, __global uchar *table) {
    int brightest = 255;
    while (!counts[brightest])
        brightest--;
    const long step = (total - counts[brightest]) / 255;
    long next = step - step / 2;
    for (int level = 0, given = 0; level < 256; next -= counts[level++]) {
        for (; step && next <= 0 && given < 255; next += step)
            given++;
        table[level] = step ? given : level;
    }
}

// What a level has over CLIP is shared among all levels, and the remainder among evenly spaced ones.
INLINE void clahe(PARAMETERS, __local long *counts, const long total, __global uchar *table) {
    long excess = 0, below = 0;
    for (int level = 0; level < 256; level++)
        excess += MAX(counts[level] - (long)CLIP, 0L);
    int remainder = excess % 256, lucky = 0;
    const int apart = 256 / MAX(remainder, 1);
    const float scale = divide(255.0f, (float)total);
    for (int level = 0; level < 256; level++) {
        below += MIN(counts[level], (long)CLIP) + excess / 256;
        if (remainder && level == lucky) {
            below++;
            remainder--;
            lucky += apart;
        }
        table[level] = nearest_byte(below, scale);
    }
}

#endif

// Each group takes 256 bins of one histogram.
GROUP_KERNEL void finish(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local long counts[256];
    const idx number = WORK_GROUP / ((BINS + 255) / 256);
    const int first_bin = WORK_GROUP % ((BINS + 255) / 256) * 256, bins = MIN(256, BINS - first_bin);
    SHARED_LOOP(bin, bins) {
        long sum = 0;
        for (idx band = 0; band < BANDS; band++)
            sum += PARTIAL[(number * BANDS + band) * BINS + first_bin + bin];
        counts[bin] = sum;
    }
    WAIT_FOR_GROUP;
#ifdef EQUALIZE
    if (ITEM == 0)
        EQUALIZE(ARGUMENTS, counts, (long)TILE_HEIGHT * TILE_WIDTH, RESULT + number * 256);
#else
    SHARED_LOOP(bin, bins) RESULT[number * BINS + first_bin + bin] = counts[bin];
#endif
}
