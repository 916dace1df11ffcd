// For edits.cl, after teamwork.cl: how a group shares a picture, and the edits that change each pixel's colour.

#define USES(edit) (USED >> edit & 1)

// The items of a group also read what the others wrote to global memory. A compiler may ignore the barrier for a
// restricted pointer.
#if GROUP > 1
#undef restrict
#define restrict
#define SYNC barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#else
#define SYNC
#endif

// Goes before a loop that gathers, which a CPU's compiler would think better done one pixel at a time.
#if GROUP == 1 && defined(__clang__) && !defined(__NV_CL_C_VERSION)
#define IN_VECTORS _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(1)")
#else
#define IN_VECTORS
#endif

// On a CPU these are plain loops, which the compiler turns into vectors.
#define ROW_LANES MIN(GROUP, 32)
#define EACH(at, count) for (idx at = ITEM; at < (count); at += GROUP)
#define EACH_ROW(y, count) for (int y = ITEM / ROW_LANES; y < (count); y += GROUP / ROW_LANES)
#define EACH_COLUMN(x, start, stop) for (int x = (start) + ITEM % ROW_LANES; x < (stop); x += ROW_LANES)

// A pixel is one word.
#define RED(pixel) ((int)((pixel) & 255))
#define GREEN(pixel) ((int)((pixel) >> 8 & 255))
#define BLUE(pixel) ((int)((pixel) >> 16 & 255))
#define PIXEL(red, green, blue) ((uint)(red) | (uint)(green) << 8 | (uint)(blue) << 16)
// A pixel from a macro that takes RED, GREEN or BLUE.
#define BY_CHANNEL(formula) PIXEL(formula(RED), formula(GREEN), formula(BLUE))

#define PICTURES __global const uint *restrict from, __global uint *restrict to

INLINE int clamped(const int value, const int high) {
    const int positive = MAX(value, 0);
    return MIN(positive, high);
}

INLINE int gray(const uint pixel) {
    return (19595 * RED(pixel) + 38470 * GREEN(pixel) + 7471 * BLUE(pixel) + 32768) >> 16;
}

// Image.blend: a factor of 0 gives `base`, and 1 gives `level`. A `bias` of a half rounds the result.
INLINE int blended(const int base, const int level, const float factor, const float bias) {
    const float mixed = (float)base + factor * (float)(level - base) + bias, positive = MAX(mixed, 0.0f);
    return (int)MIN(positive, 255.0f);
}

// Blends each pixel with its `own` grey, or else with `level`.
INLINE void blend_with_gray(PICTURES, const idx count, const bool own, const int level, const float factor,
                            const float bias) {
    EACH(at, count) {
        const uint pixel = from[at];
        const int base = own ? gray(pixel) : level;
#define BLENDED(channel) blended(base, channel(pixel), factor, bias)
        to[at] = BY_CHANNEL(BLENDED);
    }
}

INLINE int mean_gray(__global const uint *from, const idx count, __local ulong *sums) {
    ulong sum = 0;
    EACH(at, count)
        sum += (uint)gray(from[at]);
    sums[ITEM] = sum;
    for (int apart = GROUP / 2; apart > 0; apart /= 2) {
        SYNC;
        if (ITEM < apart)
            sums[ITEM] += sums[ITEM + apart];
    }
    SYNC;
    return (int)((2 * sums[0] + count) / (2 * (ulong)count));
}

// For small whole numbers. The half keeps the quotient so far from a whole number that any device's division will do.
INLINE int floored_quotient(const int dividend, const int divisor) {
    return (int)(((float)dividend + 0.5f) / (float)divisor);
}

// Pillow works a hue out in float32. Where that is exactly one of these numbers, it falls just short and is cut to the
// one below. With this, whole numbers give Pillow's result for every colour.
INLINE bool falls_short(const int hue) {
    return ((hue >= 1) & (hue <= 31)) | ((hue >= 88) & (hue <= 104) & (hue % 4 == 0)) | (hue == 176) | (hue == 184) |
           ((hue >= 129) & (hue <= 149) & (hue % 2 == 1)) | ((hue >= 149) & (hue <= 209) & (hue % 4 == 1));
}

// To 8-bit HSV, `shift` steps of 256 round the circle, and back.
INLINE void turn_hue(PICTURES, const idx count, const int shift) {
    EACH(at, count) {
        const int red = RED(from[at]), green = GREEN(from[at]), blue = BLUE(from[at]);
        const int high = MAX(MAX(red, green), blue), range = high - MIN(MIN(red, green), blue);
        const int saturation = floored_quotient(255 * range, MAX(high, 1));
        // The way round the circle, of which a sixth is `range`.
        const int way = red == high     ? green - blue + (green < blue ? 6 * range : 0)
                        : green == high ? 2 * range + blue - red
                                        : 4 * range + red - green;
        const int whole = floored_quotient(85 * way, MAX(2 * range, 1));
        const uint hue = (whole - ((whole * 2 * range == 85 * way) & falls_short(whole)) + shift) & 255;

        const int sixth = hue * 6 / 255, past = hue * 6 - sixth * 255;
        const int low = (uint)(high * (255 - saturation) + 127) / 255;
        const int middle = (uint)(high * (65025 - saturation * (sixth & 1 ? past : 255 - past)) + 32512) / 65025;
        // Bit k of each mask says that the channel is the highest, or the middle one, in sixth k of the circle.
#define LEVEL(highest, between) (highest >> sixth & 1 ? high : between >> sixth & 1 ? middle : low)
        to[at] = PIXEL(LEVEL(0x61, 0x12), LEVEL(0x06, 0x49), LEVEL(0x18, 0x24));
    }
}

// Keeps the top `bits`, inverts the levels from `threshold` up, and adds `added` to those below 128.
INLINE int changed_level(const int level, const int bits, const int threshold, const int added) {
    return (level >= threshold ? 255 - level : level < 128 ? level + added : level) & 0xFF00 >> bits;
}

INLINE void change_levels(PICTURES, const idx count, const int bits, const int threshold, const int added) {
    EACH(at, count) {
#define CHANGED(channel) changed_level(channel(from[at]), bits, threshold, added)
        to[at] = BY_CHANNEL(CHANGED);
    }
}

// Turns one channel's histogram into the table of ImageOps.equalize, or of ImageOps.autocontrast.
INLINE void spread_table(__local uint *table, const idx count, const bool equalize, const bool truncates) {
    int low = 0, high = 255;
    while (!table[low])
        low++;
    while (!table[high])
        high--;
    const uint step = (count - table[high]) / 255;
    uint below = step / 2;
    for (int level = 0; level < 256; level++) {
        int spread = equalize && step ? below / step : level;
        if (USES(AUTOCONTRAST) && !equalize && high > low) {
            spread = (level - low) * 255 / (high - low);
#if USES(AUTOCONTRAST) && TRUNCATING_STEPS
            const double scale = 255.0 / (high - low);
            spread = truncates ? (int)(level * scale - low * scale) : spread;
#endif
        }
        below += table[level];
        table[level] = clamped(spread, 255);
    }
}

INLINE void spread_levels(PICTURES, const idx count, const bool equalize, const bool truncates,
                          __local uint *restrict table) {
    EACH(at, 3 * 256)
        table[at] = 0;
    SYNC;
    EACH(at, count) {
        const uint pixel = from[at];
        COUNT_ONE(&table[RED(pixel)]);
        COUNT_ONE(&table[256 + GREEN(pixel)]);
        COUNT_ONE(&table[512 + BLUE(pixel)]);
    }
    SYNC;
    EACH(channel, 3)
        spread_table(table + 256 * channel, count, equalize, truncates);
    SYNC;
    EACH(at, count)
        to[at] = PIXEL(table[RED(from[at])], table[256 + GREEN(from[at])], table[512 + BLUE(from[at])]);
}
