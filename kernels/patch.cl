// GPU, for a blit in place: rows of the source go into parts of the target's rows, at any offset.
// One work-item has one aligned vector of the target, and stores only the bytes of it that lie in its row.

__kernel void patch(PARAMETERS) {
    const idx item = (idx)get_group_id(0) * (idx)get_local_size(0) + (idx)get_local_id(0), row = WHOLE_ROWS(item * 16);
    if (item >= ITEMS)
        return;
    idx from, start;
    row_starts(ARGUMENTS, row, &from, &start);
    const idx first = (start & -16) + (item * 16 - row * ROW_BYTES), column = first - start;
    const uint mask = bits_below(SPAN_BYTES - column) - bits_below(-column);
    __global const uchar *source = (__global const uchar *)SOURCE;
    __global uchar *to = (__global uchar *)TARGET + first;
    from += column;

    if (!has_cover(from, SOURCE_BYTES) || first + 16 > TARGET_BYTES) {
#pragma unroll 1
        for (int at = 0; at < 16; at++)
            if (mask >> at & 1)
                to[at] = source[from + at];
        return;
    }
    const Cover cover = load_cover(source, from, mask);
    uint4 value = 0;
    // Part of a memory sector is written far sooner if the sector is in the cache. A byte of this row's own fetches it.
    const idx sector = column - (first & 16);
    if (mask && (sector < 0 || sector + 32 > SPAN_BYTES))
        value = to[max(-column, (idx)0)];
    value = merged(value, cover, from, mask);
    if (mask == 0xffff) {
        *(__global uint4 *)to = value;
        return;
    }
    const uint words[4] = {value.x, value.y, value.z, value.w};
    uint part = 0, part_mask = 0;
#pragma unroll
    for (int word = 0; word < 4; word++) {
        const uint own = mask >> word * 4 & 15;
        if (own == 15)
            ((__global uint *)to)[word] = words[word];
        else if (own) {
            part = words[word];
            part_mask = own | word << 4;
        }
    }
    // A row is no shorter than a vector, so at most one word is cut.
#pragma unroll
    for (int at = 0; at < 4; at++)
        if (part_mask >> at & 1)
            to[(part_mask >> 4) * 4 + at] = part >> at * 8;
}
