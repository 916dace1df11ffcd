// GPU, for blits and padding: each row of the target takes one span from a row of the source, at any offset.
// One work-item makes one aligned vector of the target, so small elements cost no more than large ones.
// Everything counts in bytes.

#define EACH_ROW _Pragma("unroll") for (int row = 0; row < ROWS; row++)

__kernel void spans(PARAMETERS) {
    const idx first = ((idx)get_group_id(0) * (idx)get_local_size(0) + (idx)get_local_id(0)) * 16;
    if (first >= TARGET_BYTES)
        return;
    __global const uchar *source = (__global const uchar *)SOURCE;
    __global uchar *to = (__global uchar *)TARGET + first;

    // The last row whose span starts before the vector ends, and then the one before it.
    const idx last = WHOLE_ROWS(max(first + 15 - SPAN_START, (idx)0));
    idx from[ROWS];
    uint masks[ROWS], copied = 0;
    bool has_room = first + 16 <= TARGET_BYTES;
    EACH_ROW {
        const idx column = first - (last - row) * ROW_BYTES;
        const bool inside = row_start(ARGUMENTS, max(last - row, (idx)0), &from[row]) & (last >= row);
        from[row] += column;
        masks[row] = inside ? bits_below(SPAN_END - column) - bits_below(SPAN_START - column) : 0;
#ifdef PATTERN
        masks[row] &= PATTERN[first - WHOLE_PIXELS(first) * PIXEL_BYTES];
#endif
        copied |= masks[row];
        has_room &= !masks[row] | has_cover(from[row], SOURCE_BYTES);
    }

    if (!has_room) {
        // At either end of a buffer, whole words may not exist.
#pragma unroll 1
        for (int at = 0; at < 16 && first + at < TARGET_BYTES; at++) {
            uchar value = copied >> at & 1 ? 0 : REST_BYTE(first + at);
            EACH_ROW if (masks[row] >> at & 1) value = source[from[row] + at];
            to[at] = value;
        }
        return;
    }

    // Every load comes before any use, so that they are in flight together.
    uint4 value = 0;
    Cover covers[ROWS];
    if (copied != 0xffff)
        value = REST_VECTOR(first);
    EACH_ROW covers[row] = load_cover(source, from[row], masks[row]);
    EACH_ROW value = merged(value, covers[row], from[row], masks[row]);
    *(__global uint4 *)to = value;
}
