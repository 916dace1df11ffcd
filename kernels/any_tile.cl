// GPU, for permutations whose sizes are data: a work-group moves one rectangle of up to STEPS elements an item.
//
// The rectangle's columns run through the target's fastest axes, and its rows through the source's. Each side is a
// power of two that comes from the record. The group first lists where each row and column lies in both buffers, which
// leaves no division for the elements. With TRANSPOSES, they go through local memory, so that both the reads and the
// writes are runs. Without, the two buffers share their fastest axis.

#define EACH _Pragma("unroll") for (int step = 0; step < STEPS; step++)

__kernel void any_tile(KERNEL_PARAMETERS) {
    READ_RECORD;
    // Offsets in the source and in the target.
    __local OFFSETS of_row[GROUP], of_column[GROUP];
    const int item = get_local_id(0), row_bits = ROW_BITS, column_bits = COLUMN_BITS;
    idx top, left;
    const OFFSETS start = tile_start(ARGUMENTS, (idx)(get_group_id(0) - FIRST_GROUP), &top, &left);
    const int rows = MIN(ROWS - top, 1 << row_bits), columns = MIN(COLUMNS - left, 1 << column_bits);
    if (item < rows)
        of_row[item] = row_offsets(ARGUMENTS, top + item);
    if (GROUP - 1 - item < columns)
        of_column[GROUP - 1 - item] = column_offsets(ARGUMENTS, left + GROUP - 1 - item);
    barrier(CLK_LOCAL_MEM_FENCE);

    __global const SOURCE_TYPE *source = (__global const SOURCE_TYPE *)SOURCE + start.x;
    __global TARGET_TYPE *target = (__global TARGET_TYPE *)TARGET + start.y;
    const int column = item & ((1 << column_bits) - 1), first_row = item >> column_bits, row_step = GROUP >> column_bits;
    HELD_TYPE held[STEPS];
#if TRANSPOSES
    // An odd pitch keeps a row's items in different memory banks.
    __local HELD_TYPE staged[GROUP * STEPS + GROUP];
    const int pitch = (1 << row_bits) + 1;
    const int row = item & ((1 << row_bits) - 1), first_column = item >> row_bits, column_step = GROUP >> row_bits;
    if (row < rows) {
        __global const SOURCE_TYPE *from = source + of_row[row].x;
        EACH if (first_column + step * column_step < columns)
            held[step] = from[of_column[first_column + step * column_step].x];
        EACH if (first_column + step * column_step < columns)
            staged[(first_column + step * column_step) * pitch + row] = held[step];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    if (column < columns) {
#if TRANSPOSES
        EACH if (first_row + step * row_step < rows)
            held[step] = staged[column * pitch + first_row + step * row_step];
#else
        __global const SOURCE_TYPE *from = source + of_column[column].x;
        EACH if (first_row + step * row_step < rows)
            held[step] = from[of_row[first_row + step * row_step].x];
#endif
        __global TARGET_TYPE *to = target + of_column[column].y;
        EACH if (first_row + step * row_step < rows)
            to[of_row[first_row + step * row_step].y] = map(ARGUMENTS, (SOURCE_TYPE)held[step]);
    }
}
