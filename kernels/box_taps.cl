// Makes the table of taps for each box of `crop_resize`, with one work-item for each column. It follows taps.cl.

// As in clflow/ir/box_taps.py: the start of a box's table, and whose rule orders the passes.
enum { UNUSABLE = 0, DOWN_FIRST = 1, TAPS = 2, FIRST = 4, LAST = 6 };
enum { NEVER, PILLOW, PILLOW12 };

// The taps in the windows of a span.
INLINE int box_taps(const Span span, const int method, const bool fixed, const int most) {
    if (method < PILLOW_AREA || method >= TORCH_NEAREST)
        return method == OPENCV_AREA ? MIN((int)ceil(span.scale) + 1, most) : most;
    const int size = span.last + 1 - span.first;
    const double width = 2 * filter_reach(stretched_filter(method)) * MAX((double)size / span.count, 1);
    const double slack = method >= TORCH_ANTIALIASED_LINEAR ? (size + width) * 0x1p-21 : 1e-7;
    return MIN(fixed && method != PILLOW_AREA ? (int)ceil(width) : (int)(width + slack) + 1, size);
}

// Pillow and torch resize the pixels of a span as a picture of their own.
INLINE void cropped_column(__global int *column, const Span span, const int method, const int taps, const int at,
                           const bool fixed) {
    const int size = span.last + 1 - span.first;
    // Where a column depends on the others, the first item makes them all.
    const bool by_peak = fixed && method >= TORCH_ANTIALIASED_LINEAR && method < TORCH_NEAREST;
    const int columns = !(by_peak || method == PILLOW_NEAREST) ? 1 : at == 0 ? span.count : 0;
    int bits = fixed ? 22 : 0;
    if (by_peak) {
        double peak = 0;
        for (int each = 0; each < columns; each++) {
            const double own = stretched_window(column + each, stretched_filter(method), (double)size / span.count,
                                                size, span.stride, taps, each, 0, false);
            peak = MAX(peak, own);
        }
        while (0.5 + peak * (1 << bits) >= 32768)
            bits--;
    }
    for (int each = 0; each < columns; each++) {
        axis_column(column + each, at + each, method, size, span.count, span.stride, taps, bits, 0);
        column[each] += span.first;
    }
}

// One column of a box's table: the first `crop.y` are those of its rows. `starts` says where each axis's table is.
INLINE void box_column(__global int *table, int at, const int method, const bool fixed, const bool fits,
                       const int order, const double4 box, const int2 size, const int2 crop, const int2 most_taps,
                       const int2 starts, const int2 pixel, const bool centred) {
    const double2 limit = convert_double2(size);
    double2 low = (double2)(CLAMP(box.s0, 0, limit.x), CLAMP(box.s1, 0, limit.y));
    double2 high = (double2)(CLAMP(box.s2, 0, limit.x), CLAMP(box.s3, 0, limit.y));
    const bool numbers = box.s0 == box.s0 && box.s1 == box.s1 && box.s2 == box.s2 && box.s3 == box.s3;
    const bool usable = numbers && high.x - low.x > 1e-6 && high.y - low.y > 1e-6, horizontal = at >= crop.y;
    if (!usable) {
        low = 0;
        high = 1;
    }
    const double width = high.x - low.x, height = high.y - low.y;
    const double2 shown = (double2)(width * pixel.x, height * pixel.y);
    const double ratio = MIN(crop.x / shown.x, crop.y / shown.y);
    Span across, down;
    set_span(&across, low.x, high.x, size.x, fits ? MAX((int)rint(shown.x * ratio), 1) : crop.x, crop.x);
    set_span(&down, low.y, high.y, size.y, fits ? MAX((int)rint(shown.y * ratio), 1) : crop.y, crop.y);
    if (at == 0) {
        const double shrinks = height - down.count;
        table[UNUSABLE] = !usable;
        table[DOWN_FIRST] = shrinks > 0 && (order == PILLOW ? shrinks > 2 * (width - across.count)
                                                            : order == PILLOW12 && height > 100 * width);
    }
    Span span = down;
    if (horizontal) {
        span = across;
        at -= crop.y;
    }
    const int taps = box_taps(span, method, fixed, horizontal ? most_taps.x : most_taps.y);
    const int first = centred ? (span.stride - span.count) / 2 : 0;
    if (at == 0) {
        table[TAPS + horizontal] = taps;
        table[FIRST + horizontal] = first;
        table[LAST + horizontal] = first + span.count - 1;
    }
    if (at < first || at >= first + span.count)
        return;
    __global int *column = table + (horizontal ? starts.x : starts.y) + at;
    const int own = method == OPENCV_AREA && !(across.scale >= 1 && down.scale >= 1) ? OPENCV_AREA_PAIR : method;
    if (method >= PILLOW_NEAREST)
        cropped_column(column, span, method, taps, at - first, fixed);
    else
        opencv_column(column, span, own, method >= OPENCV_CUBIC, taps, at - first, fixed, horizontal * HORIZONTAL);
}

__kernel void box_tables(KERNEL_PARAMETERS) {
    READ_RECORD;
    const int2 crop = (int2)((int)CROP_X, (int)CROP_Y);
    // No group spans two boxes, so a CPU works out what follows from the box once for all its lanes.
    const idx box = WORK_GROUP / GROUPS_PER_BOX;
    const int column = (int)(WORK_ITEM - box * GROUPS_PER_BOX * (idx)get_local_size(0));
    if (column < crop.x + crop.y)
        box_column(TABLES + box * TABLE_LENGTH, column, METHOD, FIXED, FITS, ORDER,
                   (double4)(CORNERS_OF(box, 0), CORNERS_OF(box, 1), CORNERS_OF(box, 2), CORNERS_OF(box, 3)),
                   (int2)((int)SIZE_X, (int)SIZE_Y), crop, (int2)((int)MOST_TAPS_X, (int)MOST_TAPS_Y),
                   (int2)((int)START_X, (int)START_Y), (int2)((int)PIXEL_X, (int)PIXEL_Y), CENTRED);
}
