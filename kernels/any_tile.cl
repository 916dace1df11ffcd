// GPU, for permutations whose sizes are data: a work-group moves one rectangle of up to STEPS elements an item.
//
// The rectangle's columns run through the target's fastest axes, and its rows through the source's. Each side is a
// power of two that comes from the record. The group first lists where each row and column lies in both buffers, which
// leaves no division for the elements. With TRANSPOSES, they go through local memory, so that both the reads and the
// writes are runs. Without, the two buffers share their fastest axis.

#define EACH _Pragma("unroll") for (int step = 0; step < STEPS; step++)

__kernel void any_tile(KERNEL_PARAMETERS) {
    READ_RECORD;
    // An item's steps take neighbouring entries of these, which are then loaded as vectors.
    __local idx from_row[GROUP] __attribute__((aligned(16))), to_row[GROUP] __attribute__((aligned(16)));
    __local idx from_column[GROUP] __attribute__((aligned(16))), to_column[GROUP];
    const int item = get_local_id(0), row_bits = ROW_BITS, column_bits = COLUMN_BITS;
    idx top, left;
    const OFFSETS start = tile_start(ARGUMENTS, (idx)(get_group_id(0) - FIRST_GROUP), &top, &left);
    const int rows = MIN(ROWS - top, 1 << row_bits), columns = MIN(COLUMNS - left, 1 << column_bits);
    // Past an edge, entries repeat the last, so that no load needs a test. The two lists go to different items.
    if (item < 1 << row_bits) {
        const OFFSETS offsets = row_offsets(ARGUMENTS, top + MIN(item, rows - 1));
        from_row[item] = offsets.x;
        to_row[item] = offsets.y;
    }
    const int other = GROUP - 1 - item;
    if (other < 1 << column_bits) {
        const OFFSETS offsets = column_offsets(ARGUMENTS, left + MIN(other, columns - 1));
        from_column[other] = offsets.x;
        to_column[other] = offsets.y;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    __global const SOURCE_TYPE *source = (__global const SOURCE_TYPE *)SOURCE + start.x;
    const int column = item & ((1 << column_bits) - 1), first_row = (item >> column_bits) * STEPS;
    HELD_TYPE held[STEPS];
#if TRANSPOSES
    // An odd pitch keeps a row's items in different memory banks.
    __local HELD_TYPE staged[GROUP * STEPS + GROUP];
    const int pitch = (1 << row_bits) + 1;
    const int row = item & ((1 << row_bits) - 1), first_column = (item >> row_bits) * STEPS;
    if (row < rows && first_column < columns) {
        __global const SOURCE_TYPE *from = source + from_row[row];
        EACH held[step] = from[from_column[first_column + step]];
        EACH staged[(first_column + step) * pitch + row] = held[step];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    if (column < columns && first_row < rows) {
#if TRANSPOSES
        EACH held[step] = staged[column * pitch + first_row + step];
#else
        __global const SOURCE_TYPE *from = source + from_column[column];
        EACH held[step] = from[from_row[first_row + step]];
#endif
        __global TARGET_TYPE *to = (__global TARGET_TYPE *)TARGET + (start.y + to_column[column]);
        if (first_row + STEPS <= rows) {
            EACH to[to_row[first_row + step]] = map(ARGUMENTS, (SOURCE_TYPE)held[step]);
        } else {
            EACH if (first_row + step < rows) to[to_row[first_row + step]] = map(ARGUMENTS, (SOURCE_TYPE)held[step]);
        }
    }
}
