// For edits.cl: Image.transform with an affine matrix. Pillow cuts its results off rather than rounding them, so the
// last bit of a double can show, and each sum here is in Pillow's order.

#if USES(NEAREST) || USES(LINEAR) || USES(CUBIC)
// The centre (x, y) of a pixel of the result lies at (a x + b y + c, d x + e y + f) in the source.
typedef struct {
    double a, b, c, d, e, f;
    int source_height, source_width, height, width;
    uint fill;
} Warp;

// `floor` is a call on PoCL. This is for numbers that fit.
INLINE int rounded_down(const double value) {
    return (int)value - (value < (int)value);
}

// The pixel that a place lies in, or -1 outside the axis.
INLINE int pixel_at(const double place, const int size) {
    return place >= 0 && place < size ? (int)place : -1;
}

INLINE uint pixel_or_fill(__global const uint *from, const Warp *warp, const int row, const int column) {
    const bool inside = ((uint)row < (uint)warp->source_height) & ((uint)column < (uint)warp->source_width);
    const uint pixel = from[inside ? (idx)row * warp->source_width + column : 0];
    return inside ? pixel : warp->fill;
}

INLINE void tabulate(__global int *pixels, double place, const double step, const int count, const int size) {
    IN_ORDER
    for (int at = 0; at < count; at++, place += step)
        pixels[at] = pixel_at(place, size);
}

INLINE bool fits_fixed_point(const Warp *warp, const int x, const int y) {
    return fabs(x * warp->a + y * warp->b + warp->c) < 32768 && fabs(x * warp->d + y * warp->e + warp->f) < 32768;
}

INLINE uint fixed_point(const double value) {
    return rounded_down(value * 65536 + 0.5);
}

// Pillow has three ways, which round differently. `work` has room for a row and a column.
INLINE void warp_nearest(PICTURES, const Warp *warp, __global int *restrict work) {
    const double a = warp->a, b = warp->b, c = warp->c, d = warp->d, e = warp->e, f = warp->f;
    const int height = warp->height, width = warp->width;
    const bool upright = b == 0 && d == 0;
    if (upright && ITEM == 0) {
        tabulate(work, c + a * 0.5, a, width, warp->source_width);
        tabulate(work + width, f + e * 0.5, e, height, warp->source_height);
    }
    SYNC;
    if (upright) {
        EACH_ROW(y, height)
            EACH_COLUMN(x, 0, width)
                to[(idx)y * width + x] = pixel_or_fill(from, warp, work[width + y], work[x]);
    } else if (fits_fixed_point(warp, 0, 0) && fits_fixed_point(warp, width, 0) && fits_fixed_point(warp, 0, height) &&
               fits_fixed_point(warp, width, height)) {
        const uint2 along = (uint2)(fixed_point(a), fixed_point(d)), down = (uint2)(fixed_point(b), fixed_point(e));
        const uint2 first = (uint2)(fixed_point(c + a * 0.5 + b * 0.5), fixed_point(f + d * 0.5 + e * 0.5));
        EACH_ROW(y, height)
            EACH_COLUMN(x, 0, width) {
#define PLACE(axis) ((int)(first.axis + y * down.axis + x * along.axis) >> 16)
                to[(idx)y * width + x] = pixel_or_fill(from, warp, PLACE(s1), PLACE(s0));
            }
    } else {
        // Each place is the one before plus a step, so a work-item takes whole rows.
        double left = c + b * 0.5 + a * 0.5, top = f + e * 0.5 + d * 0.5;
        for (int y = 0; y < height; y++, left += b, top += e) {
            double column = left, row = top;
            IN_ORDER
            for (int x = 0; y % GROUP == ITEM && x < width; x++, column += a, row += d)
                to[(idx)y * width + x] = pixel_or_fill(from, warp, pixel_at(row, warp->source_height),
                                                       pixel_at(column, warp->source_width));
        }
    }
}

// The value `past` the second of four samples. A line needs only the middle two.
#define BETWEEN(cubic, v0, v1, v2, v3, past) \
    (cubic ? v1 + past * ((v2 - v0) + past * ((2 * (v0 - v1) + v2 - v3) + past * (v1 - v0 - v2 + v3))) \
           : v1 + (v2 - v1) * past)

typedef struct {
    double red, green, blue;
} Color;

// The colour `past` pixel `first + 1` of a line of `size` pixels that lie `stride` apart.
INLINE void along_line(Color *color, __global const uint *from, const idx start, const int stride, const int size,
                       const int first, const double past, const bool cubic) {
#define TAP(at) from[start + (idx)clamped(first + at, size - 1) * stride]
    const uint tap1 = TAP(1), tap2 = TAP(2), tap0 = cubic ? TAP(0) : 0, tap3 = cubic ? TAP(3) : 0;
#define MIXED(channel) BETWEEN(cubic, channel(tap0), channel(tap1), channel(tap2), channel(tap3), past)
    color->red = MIXED(RED), color->green = MIXED(GREEN), color->blue = MIXED(BLUE);
}

// Without `across`, each place is in the middle of a column, and without `down`, of a row. That saves most taps.
INLINE void interpolate(PICTURES, const Warp *warp, const bool cubic, const bool across, const bool down) {
    const int height = warp->source_height, width = warp->source_width;
    EACH_ROW(y, warp->height)
        IN_VECTORS
        EACH_COLUMN(x, 0, warp->width) {
            const double u = warp->a * (x + 0.5) + warp->b * (y + 0.5) + warp->c;
            const double v = warp->d * (x + 0.5) + warp->e * (y + 0.5) + warp->f;
            const bool inside = (u >= 0) & (u < width) & (v >= 0) & (v < height);
            const double s = inside ? u - 0.5 : 0, t = inside ? v - 0.5 : 0;
            const int left = rounded_down(s), top = rounded_down(t);
            const double beside = s - left, below = t - top;
#define ROW(color, at) \
    along_line(&color, from, (idx)clamped(top + at, height - 1) * width, 1, width, left - 1, beside, cubic)
            Color color, before, next, last;
            if (across)
                ROW(color, 0);
            else
                along_line(&color, from, left, width, height, top - 1, below, cubic);
            if (across && down) {
                ROW(next, 1);
                if (cubic)
                    ROW(before, -1), ROW(last, 2);
#define MIX_ROWS(part) color.part = BETWEEN(cubic, before.part, color.part, next.part, last.part, below)
                MIX_ROWS(red), MIX_ROWS(green), MIX_ROWS(blue);
            }
#define CUT(part) clamped((int)color.part, 255)
            to[(idx)y * warp->width + x] = inside ? PIXEL(CUT(red), CUT(green), CUT(blue)) : warp->fill;
        }
}

INLINE void warp_smoothly(PICTURES, const Warp *warp, const bool cubic) {
    if (warp->d == 0 && warp->e == 1 && warp->f == 0)
        interpolate(from, to, warp, cubic, true, false);
    else if (warp->a == 1 && warp->b == 0 && warp->c == 0)
        interpolate(from, to, warp, cubic, false, true);
    else
        interpolate(from, to, warp, cubic, true, true);
}
#endif
