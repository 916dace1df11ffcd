// For edits.cl: the edits that mix a pixel with its neighbours.

// Blends with ImageFilter.SMOOTH, which weighs the centre 5 and its eight neighbours 1, and leaves the border alone.
INLINE void sharpen(PICTURES, const int height, const int width, const float factor, const float bias) {
    EACH_ROW(y, height) {
        const idx row = (idx)y * width;
        if (y == 0 || y == height - 1) {
            EACH_COLUMN(x, 0, width)
                to[row + x] = from[row + x];
            continue;
        }
        EACH_COLUMN(side, 0, MIN(width, 2))
            to[row + side * (width - 1)] = from[row + side * (width - 1)];
        EACH_COLUMN(x, 1, width - 1) {
            __global const uint *const centre = from + row + x;
#define THREE(channel, at) (channel(centre[at - 1]) + channel(centre[at]) + channel(centre[at + 1]))
#define NINE(channel) (THREE(channel, -width) + THREE(channel, 0) + THREE(channel, width) + 4 * channel(*centre))
#define SHARPENED(channel) blended((uint)(NINE(channel) + 6) / 13, channel(*centre), factor, bias)
            to[row + x] = BY_CHANNEL(SHARPENED);
        }
    }
}

// Writes the weights from the centre outwards, and gives how far they are worth following. Weight k is `decay` to the
// power k * k: products are the same on every device, as `exp` is not.
INLINE int gaussian_weights(__local float *weights, const float decay, const int radius) {
    float weight = 1, ratio = decay, sum = 1;
    int reach = 0;
    for (; reach < radius && (weight *= ratio) > 0x1p-20f; reach++, ratio *= decay * decay)
        sum += 2 * weight;
    weight = divide(1.0f, sum), ratio = decay;
    for (int tap = 0; ITEM == 0 && tap <= reach; tap++, weight *= ratio, ratio *= decay * decay)
        weights[tap] = weight;
    return reach;
}

INLINE int reflected(const int at, const int size) {
    return at < 0 ? -at : at >= size ? 2 * (size - 1) - at : at;
}

// The taps are the outer loop, so that a CPU runs along the row in vectors.
INLINE void blur_down(__global const uint *restrict from, __global float *restrict line, const int y, const int height,
                      const int width, const int shift, __local const float *weights, const int reach) {
#define LEVEL_AT(row) (int)(from[(idx)(row) * width + x] >> shift & 255)
    EACH_COLUMN(x, 0, width)
        line[x] = weights[0] * LEVEL_AT(y);
    for (int tap = 1; tap <= reach; tap++) {
        const int above = reflected(y - tap, height), below = reflected(y + tap, height);
        const float weight = weights[tap];
        EACH_COLUMN(x, 0, width)
            line[x] += weight * (LEVEL_AT(above) + LEVEL_AT(below));
    }
}

INLINE void blur_across(__global const float *restrict line, __global float *restrict sums, __global uint *restrict to,
                        const int width, const int shift, __local const float *weights, const int reach) {
    EACH_COLUMN(x, 0, width)
        sums[x] = weights[0] * line[x] + 0.5f;
    for (int tap = 1; tap <= reach; tap++) {
        const float weight = weights[tap];
        EACH_COLUMN(x, 0, width)
            sums[x] += weight * (line[x - tap] + line[x + tap]);
    }
    EACH_COLUMN(x, 0, width)
        to[x] = (shift ? to[x] : 0) | (uint)clamped((int)sums[x], 255) << shift;
}

// torchvision's, one channel of a few rows at a time. For each of those rows, `work` holds a line with its reflected
// margins, and the sums along it.
INLINE void gaussian_blur(PICTURES, const int height, const int width, const float decay, const int radius_down,
                          const int radius_across, __global float *work, __local float *weights) {
    __local float *const across = weights + radius_down + 1;
    const int reach_down = gaussian_weights(weights, decay, radius_down);
    const int reach = gaussian_weights(across, decay, radius_across);
    __global float *const line = work + (idx)(ITEM / ROW_LANES) * 2 * (width + reach) + reach;
    SYNC;
    for (int top = 0; top < height; top += GROUP / ROW_LANES) {
        const int y = top + ITEM / ROW_LANES;
        for (int shift = 0; shift < 24; shift += 8) {
            if (y < height)
                blur_down(from, line, y, height, width, shift, weights, reach_down);
            SYNC;
            EACH_COLUMN(tap, 1, reach + 1) {
                line[-tap] = line[tap];
                line[width - 1 + tap] = line[width - 1 - tap];
            }
            SYNC;
            if (y < height)
                blur_across(line, line + width + reach, to + (idx)y * width, width, shift, across, reach);
            SYNC;
        }
    }
}

// One pixel of a box blur along a line whose edge repeats. The pixels within `radius` each have `weight`, out of 2^24,
// and the next two share the rest. The radius is 0 or 1, as timm's blurs have a deviation of at most 2.
INLINE uint boxed(__global const uint *line, const int stride, const int size, const int at, const int radius,
                  const uint weight, const bool clamps) {
    const uint rest = ((1 << 24) - (2 * radius + 1) * weight) / 2, near = radius ? weight : rest, far = radius * rest;
#define BESIDE(tap) line[(idx)(clamps ? clamped(at + tap, size - 1) : at + tap) * stride]
#define PAIR(channel, tap) (channel(BESIDE(-tap)) + channel(BESIDE(tap)))
#define BOXED(channel) \
    (channel(BESIDE(0)) * weight + PAIR(channel, 1) * near + PAIR(channel, 2) * far + (1 << 23)) >> 24
    return BY_CHANNEL(BOXED);
}

INLINE void box_blur(PICTURES, const int height, const int width, const bool down, const int radius,
                     const uint weight) {
    const int first = MIN(2, width), last = MAX(width - 2, first);
    EACH_ROW(y, height) {
        const idx row = (idx)y * width;
        if (down) {
            EACH_COLUMN(x, 0, width)
                to[row + x] = boxed(from + x, width, height, y, radius, weight, true);
            continue;
        }
        EACH_COLUMN(x, first, last)
            to[row + x] = boxed(from + row, 1, width, x, radius, weight, false);
        EACH_COLUMN(edge, 0, first + width - last) {
            const int x = edge < first ? edge : last + edge - first;
            to[row + x] = boxed(from + row, 1, width, x, radius, weight, true);
        }
    }
}

// ImageFilter.GaussianBlur: three boxes across, then three down.
INLINE void box_blurs(__global const uint *from, __global uint *to, const int height, const int width, const int radius,
                      const uint weight, __global uint *work) {
    for (int pass = 0; pass < 6; pass++) {
        box_blur(pass & 1 ? work : pass ? to : from, pass & 1 ? to : work, height, width, pass >= 3, radius, weight);
        SYNC;
    }
}
