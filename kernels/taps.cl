// Works out which source pixels a resized pixel mixes, and with what weights. Every rounding is that of
// clflow/ir/taps.py and torch_taps.py, and so the reference library's. A table has a column for each of `count`
// outputs: the first pixel, then `taps` more rows. `column` points at its top, and rows are `stride` apart.

enum {
    OPENCV_NEAREST, OPENCV_LINEAR, OPENCV_AREA_PAIR, OPENCV_CUBIC, OPENCV_AREA,
    PILLOW_NEAREST, PILLOW_NEAREST_16, PILLOW_AREA, PILLOW_LINEAR, PILLOW_CUBIC, PILLOW_HAMMING, PILLOW_LANCZOS,
    TORCH_ANTIALIASED_LINEAR, TORCH_ANTIALIASED_CUBIC, TORCH_ANTIALIASED_LANCZOS,
    TORCH_LINEAR, TORCH_CUBIC, TORCH_NEAREST, TORCH_NEAREST_EXACT, RECIPROCAL
};

// The flags of an axis.
enum { HORIZONTAL = 1, CORNERS = 2, SUMMED = 4 };

// The stretch of an axis of `size` pixels that becomes `count` outputs, and the pixels that it touches.
typedef struct {
    double start, stop, scale;
    int first, last, size, count, stride;
} Span;

#define CLAMP(value, low, high) MIN(MAX(value, low), high)

// To return the struct would leave an LLVM intrinsic that Oclgrind cannot run.
INLINE void set_span(Span *out, const double start, const double stop, const int size, const int count,
                     const int stride) {
    const double scale = 1 / (count / (stop - start));
    const Span span = {start, stop, scale, (int)floor(start), (int)ceil(stop) - 1, size, count, stride};
    *out = span;
}

// The pixel at or before a sample, and the distance past it.
INLINE int opencv_position(const Span span, const int at, const bool area, float *fraction) {
    const double shift = span.start - span.first;
    if (area) {
        const double pixel = floor(at * span.scale + shift);
        const float past = (float)(at + 1 - (pixel + 1 - shift) * (span.count / (span.stop - span.start)));
        *fraction = past <= 0 ? 0 : past - floor(past);
        return span.first + (int)pixel;
    }
    const float position = (float)((at + 0.5) * span.scale - 0.5 + shift), pixel = floor(position);
    *fraction = position - pixel;
    return span.first + (int)pixel;
}

INLINE void opencv_pair(__global int *column, const Span span, int pixel, float fraction, const bool fixed,
                        const bool horizontal) {
    int next = CLAMP(pixel + 1, span.first, span.last);
    if (horizontal && (pixel < span.first || pixel >= span.last))
        fraction = 0;
    pixel = CLAMP(pixel, span.first, span.last);
    if (horizontal) {
        next = MIN(pixel + 1, span.size - 1);
        if (pixel == span.size - 1 && pixel > 0) {
            pixel -= 1;
            fraction += 1;
        }
    }
    column[0] = pixel;
    column[span.stride] = next;
    column[2 * span.stride] = fixed ? (int)rint((1 - fraction) * 2048) : as_int(1 - fraction);
    column[3 * span.stride] = fixed ? (int)rint(fraction * 2048) : as_int(fraction);
}

INLINE double cubic(const double distance, const double a) {
    const double x = fabs(distance);
    return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

// Taps that fall outside the span add their weights to the pixel at its edge.
INLINE void opencv_window(__global int *column, const Span span, const int method, const int taps, const int at,
                          const bool summed) {
    float fraction;
    int pixel = opencv_position(span, at, method != OPENCV_CUBIC, &fraction) - (method == OPENCV_CUBIC);
    const double low = span.start + at * span.scale, high = MIN(low + span.scale, span.stop);
    if (method == OPENCV_AREA)
        pixel = (int)floor(low);
    const int first = MIN(CLAMP(pixel, span.first, span.last), span.size - taps);
    const int steps = method == OPENCV_CUBIC ? 4 : MAX(taps, 2);
    column[0] = first;
    for (int tap = 0, step = 0; tap < taps; tap++) {
        double sum = 0;
        IN_ORDER
        for (; step < steps && MIN(CLAMP(pixel + step, span.first, span.last) - first, taps - 1) == tap; step++) {
            const double left = pixel + step, overlap = MIN(left + 1, high) - MAX(left, low);
            if (method == OPENCV_CUBIC)
                sum += cubic((double)fraction - (step - 1), -0.75);
            else if (method == OPENCV_AREA)
                sum += (overlap > 1e-3 ? overlap : 0) / (summed ? 1 : MAX(high - low, 1e-9));
            else
                sum += step == 0 ? 1 - fraction : step == 1 ? fraction : 0;
        }
        column[(1 + tap) * span.stride] = as_int((float)sum);
    }
}

INLINE void opencv_column(__global int *column, const Span span, const int method, const bool window, const int taps,
                          const int at, const bool fixed, const int flags) {
    if (method == OPENCV_NEAREST) {
        column[0] = MIN(span.first + (int)floor(span.start - span.first + at * span.scale), span.last);
    } else if (window) {
        opencv_window(column, span, method, taps, at, flags & SUMMED);
    } else {
        float fraction;
        const int pixel = opencv_position(span, at, method == OPENCV_AREA_PAIR, &fraction);
        opencv_pair(column, span, pixel, fraction, fixed, flags & HORIZONTAL);
    }
}

// The device's own sin might differ from the host's in the last bit.
INLINE double sin_pi(const double x) {
    const double whole = rint(x), angle = (x - whole) * M_PI, square = angle * angle;
    double series = 1 / 51090942171709440000.0;
    series = 1 / 121645100408832000.0 - square * series;
    series = 1 / 355687428096000.0 - square * series;
    series = 1 / 1307674368000.0 - square * series;
    series = 1 / 6227020800.0 - square * series;
    series = 1 / 39916800.0 - square * series;
    series = 1 / 362880.0 - square * series;
    series = 1 / 5040.0 - square * series;
    series = 1 / 120.0 - square * series;
    series = 1 / 6.0 - square * series;
    series = 1 - square * series;
    return ((int)whole & 1 ? -angle : angle) * series;
}

INLINE double sinc_pi(const double x) {
    return x == 0 ? 1 : sin_pi(x) / (x * M_PI);
}

INLINE double pillow_weight(const int filter, const double distance) {
    const double x = fabs(distance);
    if (filter == PILLOW_AREA)
        return distance > -0.5 && distance <= 0.5 ? 1 : 0;
    if (filter == PILLOW_LANCZOS)
        return x < 3 ? sinc_pi(x) * sinc_pi(x / 3) : 0;
    if (filter == PILLOW_HAMMING)
        return x == 0 ? 1 : x < 1 ? sinc_pi(x) * ((double)0.54f + (double)0.46f * sin_pi(0.5 - x)) : 0;
    return filter == PILLOW_CUBIC ? cubic(x, -0.5) : MAX(1 - x, 0);
}

// Rounded to `bits` fractional bits and padded to 22, or as a float if `bits` is 0.
INLINE int stored_weight(const double weight, const int bits) {
    const int rounded = (int)(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5));
    return bits ? rounded * (1 << (22 - bits)) : as_int((float)weight);
}

INLINE double kept(const double value, const bool single) {
    return single ? (double)(float)value : value;
}

// Pillow's name for the filter of a method that widens as the picture shrinks.
INLINE int stretched_filter(const int method) {
    return method == TORCH_ANTIALIASED_LINEAR    ? PILLOW_LINEAR
           : method == TORCH_ANTIALIASED_CUBIC   ? PILLOW_CUBIC
           : method == TORCH_ANTIALIASED_LANCZOS ? PILLOW_LANCZOS
                                                 : method;
}

INLINE double filter_reach(const int filter) {
    return filter == PILLOW_AREA ? 0.5 : filter == PILLOW_CUBIC ? 2 : filter == PILLOW_LANCZOS ? 3 : 1;
}

// With `single`, places are rounded to float32, as torch's are for floats. Gives the largest weight.
INLINE double stretched_window(__global int *column, const int filter, const double scale, const int size,
                               const int stride, const int taps, const int at, const int bits, const bool single) {
    const double stretch = MAX(scale, 1), shrink = kept(1 / stretch, single);
    const double support = kept(filter_reach(filter) * stretch, single), centre = kept((at + 0.5) * scale, single);
    const int start = MAX((int)(kept(centre - support, single) + 0.5), 0);
    const int stop = MIN((int)(kept(centre + support, single) + 0.5), size), first = MIN(start, size - taps);
    double sum = 0, peak = 0;
    IN_ORDER
    for (int pixel = start; pixel < stop; pixel++)
        sum += pillow_weight(filter, (pixel - centre + 0.5) * shrink);
    column[0] = first;
    for (int pixel = first; pixel < first + taps; pixel++) {
        double weight = 0;
        if (pixel >= start && pixel < stop)
            weight += pillow_weight(filter, (pixel - centre + 0.5) * shrink) / (sum == 0 ? 1 : sum);
        column[(1 + pixel - first) * stride] = stored_weight(weight, bits);
        peak = MAX(peak, weight);
    }
    return peak;
}

// Taps that fall outside the axis add their weights to the pixel at its edge, before those are rounded.
INLINE void torch_window(__global int *column, const bool linear, double place, const int size, const int stride,
                         const int taps, const int bits) {
    place = linear ? MAX(place, 0) : place;
    const int pixel = MIN((int)floor((float)place), size - 1), stop = linear ? 2 : 3;
    const double fraction = CLAMP(place - pixel, 0, 1);
    int step = linear ? 0 : -1;
    const int first = MIN(MAX(pixel + step, 0), size - taps);
    column[0] = first;
    for (int tap = 0; tap < taps; tap++) {
        double sum = 0;
        IN_ORDER
        for (; step < stop && CLAMP(pixel + step, 0, size - 1) == first + tap; step++)
            sum += linear ? 1 - fabs(step - fraction) : cubic(step - fraction, -0.75);
        column[(1 + tap) * stride] = stored_weight(sum, bits);
    }
}

// One column of the table for a whole axis. `bits` is 0 if its weights are floats.
INLINE void axis_column(__global int *column, const int at, const int method, const int size, const int count,
                        const int stride, const int taps, const int bits, const int flags) {
    const bool corners = flags & CORNERS;
    const bool single = method >= TORCH_NEAREST || (method >= TORCH_ANTIALIASED_LINEAR && !bits);
    const double ratio = !corners ? (double)size / count : count > 1 ? (double)(size - 1) / (count - 1) : 0;
    const double scale = kept(ratio, single);
    if (method == RECIPROCAL) {
        column[0] = as_int((float)(1.0 / size));
    } else if (method >= TORCH_NEAREST) {
        column[0] = MIN((int)(float)((at + (method == TORCH_NEAREST ? 0 : 0.5)) * scale), size - 1);
    } else if (method >= TORCH_LINEAR) {
        const double place = kept(corners ? scale * at : scale * (at + 0.5) - 0.5, single);
        torch_window(column, method == TORCH_LINEAR, place, size, stride, taps, bits);
    } else if (method >= PILLOW_AREA) {
        stretched_window(column, stretched_filter(method), scale, size, stride, taps, at, bits, single);
    } else if (method == PILLOW_NEAREST_16) {
        column[0] = MIN((int)((at + 0.5) * scale), size - 1);
    } else if (method == PILLOW_NEAREST) {
        // A running sum rounds at every step, so the first item makes all the columns.
        double centre = scale / 2;
        IN_ORDER
        for (int each = 0; at == 0 && each < count; each++, centre += scale)
            column[each] = MIN((int)centre, size - 1);
    } else {
        Span span;
        set_span(&span, 0, size, size, count, stride);
        opencv_column(column, span, method, method >= OPENCV_CUBIC, taps, at, bits, flags);
    }
}
