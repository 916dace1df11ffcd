// GPU, for stencils: one work-group makes one tile of the box from (TOP, LEFT) to (BOTTOM, RIGHT).
//
// It loads the tile and its halo into local memory, 16 bytes at a time. A separable filter then goes down the columns
// into a second array. An item works on a block of SHARE elements by DEPTH rows, whose windows overlap.

#define CHUNK (16 / (int)sizeof(Cell))
#define EACH_IN_DEPTH _Pragma("unroll") for (int dy = 0; dy < DEPTH; dy++)

INLINE bool is_aligned(__global const void *address, const int bytes) { return !((size_t)address & (bytes - 1)); }

// Up to 16 bytes of elements of `size` as one value. A vector of bytes would be taken apart again by some compilers.
INLINE uint4 packed(const Values *values, const int count, const int size) {
    uint words[4] = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < 16; i++) {
        // The loop's own bound is a constant, or a compiler may fail to unroll it, and keep `words` in memory.
        if (i >= count)
            continue;
        // Only a negative number has bits set above its own.
        const uint bits = as_uint(values[i]) & ((Cell)-1 < 0 ? ~0u >> (32 - 8 * size) : ~0u);
        words[i * size / 4] |= bits << i * size % 4 * 8;
    }
    return (uint4)(words[0], words[1], words[2], words[3]);
}

// An item has a value for each of its SHARE elements in a row, or for each pair of them.
#define EACH_IN_BLOCK EACH_IN_DEPTH _Pragma("unroll") for (int at = 0; at < SHARE >> PAIRED; at++)
#if PAIRED
#define LANE_OF(at) ((at) / 2 * 4 + (at) % 2)
#define ELEMENT(values, lane) (Cell)((values)[(lane) / 4 * 2 + (lane) % 2] >> ((lane) & 2) * 8)

INLINE uint4 packed_share(const Values *values, const int size) {
    Values words[SHARE / 2];
#pragma unroll
    for (int at = 0; at < SHARE / 2; at++)
        if (at < SHARE * size / 4)
            words[at] = size == 2 ? values[at] : values[2 * at] | values[2 * at + 1] << 8;
    return packed(words, SHARE * size / 4, 4);
}
#else
#define LANE_OF(at) (at)
#define ELEMENT(values, lane) (Cell)(values)[lane]
#define packed_share(values, size) packed(values, SHARE, size)
#endif

// Stores SHARE elements at once, at an address that is a multiple of their size.
#define STORE_SHARE(space, to, values)                           \
    {                                                            \
        const uint4 words = packed_share(values, sizeof(*(to))); \
        if (SHARE == 1)                                          \
            *(to) = (values)[0];                                 \
        else if (SHARE * sizeof(*(to)) == 4)                     \
            *(space uint *)(to) = words.x;                       \
        else if (SHARE * sizeof(*(to)) == 8)                     \
            *(space uint2 *)(to) = words.xy;                     \
        else                                                     \
            *(space uint4 *)(to) = words;                        \
    }

// The first `rows` rows of a block.
INLINE void write_block(PARAMETERS, const Plane plane, const idx y, const idx i, const int rows,
                        Values values[DEPTH][SHARE]) {
#ifdef Y_AT
    __global Cell *const to = WRITE_AT(plane, y, i);
    const long pitch = WRITE_AT(plane, 1, 0) - WRITE_AT(plane, 0, 0);
    if (rows >= DEPTH && i + SHARE <= RIGHT && is_aligned(to, SHARE * sizeof(Cell)) && pitch % SHARE == 0) {
        EACH_IN_DEPTH STORE_SHARE(__global, to + dy * pitch, values[dy]);
        return;
    }
#endif
    EACH_IN_DEPTH {
#pragma unroll
        for (int lane = 0; lane < SHARE; lane++)
            if (dy < rows && i + lane < RIGHT)
                WRITE(plane, y + dy, i + lane, ELEMENT(values[dy], lane));
    }
}

#define ROW_CHUNKS (PITCH / CHUNK)
#define TILE_CHUNKS ((TILE_HEIGHT + MOST_ROWS - 1) * ROW_CHUNKS)
#define SOURCE_ROW(row) bordered(top + (row) - ANCHOR_Y, HEIGHT, BORDER)
// A task's row in the tile, and its chunk's first element. A task that lies outside repeats the nearest one inside.
#define ROW_OF(task) MIN((int)((uint)(task) / ROW_CHUNKS), rows - 1)
#define START_OF(task) clamp((int)((uint)(task) % ROW_CHUNKS) * CHUNK - LEAD, first, last - CHUNK)
#define CHUNK_OF(task) *(__local uint4 *)(tile + ROW_OF(task) * PITCH + START_OF(task))
// An item has this many loads in flight before it waits for any.
#define BURST MIN((TILE_CHUNKS + GROUP - 1) / GROUP, 6)

#ifdef X_AT
INLINE uint4 outside_chunk(void) {
    Values values[CHUNK];
#pragma unroll
    for (int lane = 0; lane < CHUNK; lane++)
        values[lane] = (Cell)(OUTSIDE);
    return packed(values, CHUNK, sizeof(Cell));
}

#define EACH_IN_BURST _Pragma("unroll") for (int step = 0, task = first_task; step < BURST; step++, task += GROUP)

// Gives false, and loads nothing, unless all its chunks start on words. Each is looked at, as stages that were fused in
// may put the rows anywhere. No branch lies between two loads, since the second would then wait for the first.
INLINE bool load_burst(PARAMETERS, const Plane plane, const idx top, const idx left, const int rows, const int first,
                       const int last, const int first_task, __local Cell *tile) {
    __global const Cell *from[BURST];
    bool is_outside[BURST];
    int low_bits = 0;
    EACH_IN_BURST {
        const idx y = SOURCE_ROW(ROW_OF(task));
        is_outside[step] = BORDER == CONSTANT && y < 0;
        from[step] = READ_AT(plane, is_outside[step] ? top : y, left + START_OF(task));
        low_bits |= (int)(size_t)from[step];
    }
    if (low_bits & 3)
        return false;
    uint4 chunks[BURST];
    if (low_bits & 15) {
        EACH_IN_BURST {
            __global const uint *const words = (__global const uint *)from[step];
            chunks[step] = (uint4)(words[0], words[1], words[2], words[3]);
        }
    } else
        EACH_IN_BURST chunks[step] = *(__global const uint4 *)from[step];
    EACH_IN_BURST CHUNK_OF(task) = is_outside[step] ? outside_chunk() : chunks[step];
    return true;
}
#endif

INLINE void load_chunks(PARAMETERS, const Plane plane, const idx top, const idx left, const int rows, const int first,
                        const int last, __local Cell *tile) {
#pragma unroll 1
    for (int first_task = get_local_id(0); first_task < rows * ROW_CHUNKS; first_task += BURST * GROUP) {
#ifdef X_AT
        if (load_burst(ARGUMENTS, plane, top, left, rows, first, last, first_task, tile))
            continue;
#endif
#pragma unroll 1
        for (int task = first_task; task < MIN(first_task + BURST * GROUP, rows * ROW_CHUNKS); task += GROUP) {
            const idx y = SOURCE_ROW(ROW_OF(task)), i = left + START_OF(task);
            Values values[CHUNK];
#pragma unroll
            for (int lane = 0; lane < CHUNK; lane++)
                values[lane] = BORDER == CONSTANT && y < 0 ? (Cell)(OUTSIDE) : READ(plane, y, i + lane);
            CHUNK_OF(task) = packed(values, CHUNK, sizeof(Cell));
        }
    }
}

// `tile` is where the element at `left` goes, in the first row of the halo.
INLINE void load_tile(PARAMETERS, const Plane plane, const idx top, const idx left, __local Cell *tile) {
    const int rows = (int)MIN(BOTTOM - top, (idx)TILE_HEIGHT) + ROWS - 1;
    const int start = -BEFORE, stop = (int)MIN(RIGHT - left, (idx)TILE_WIDTH) + AFTER;
    // Chunks take what they can of the part of each row that may be read. Single cells make up the two ends.
    const int may_start = (int)MAX(MAX(LEFT - BEFORE, (idx)0) - left, (idx)-LEAD);
    const int may_stop = (int)MIN(MIN(RIGHT + AFTER, WIDTH * CHANNELS) - left, (idx)(PITCH - LEAD));
    int first = MAX(start & -CHUNK, (may_start + CHUNK - 1) & -CHUNK);
    int last = MIN((stop + CHUNK - 1) & -CHUNK, may_stop & -CHUNK);
    if (first < last)
        load_chunks(ARGUMENTS, plane, top, left, rows, first, last, tile);
    else
        first = last = start;
    const int at_start = MAX(first - start, 0), at_ends = at_start + MAX(stop - last, 0);
    for (int end = get_local_id(0); end < rows * at_ends; end += GROUP) {
        const int row = (uint)end / at_ends, place = end - row * at_ends;
        const int i = place < at_start ? start + place : last + place - at_start;
        tile[row * PITCH + i] = bordered_cell(ARGUMENTS, plane, SOURCE_ROW(row), left + i);
    }
}

// Tests run this skeleton on CPUs too, and Intel's CPU compiler crashes as it optimises some shapes' chains of maxima.
#if defined(cl_intel_vec_len_hint) && defined(RUNS)
__attribute__((optnone))
#endif
__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void stencil(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local uint4 cell_words[TILE_CHUNKS];
    __local uint4 middle_words[SEPARABLE ? TILE_HEIGHT * PITCH * sizeof(Middle) / 16 : 1];
    __local Cell *const cells = (__local Cell *)cell_words + LEAD;
    __local Middle *const middles = (__local Middle *)middle_words + LEAD;
#define PLACE(row, i, lane) ((Place){cells + (row) * PITCH + (i), middles + (row) * PITCH + (i), lane})

    const idx band = (uidx)WORK_GROUP / (uidx)TILES_ACROSS, number = (uidx)band / (uidx)TILES_DOWN;
    const Plane plane = PLANE(number);
    const idx left = LEFT + (WORK_GROUP - band * TILES_ACROSS) * TILE_WIDTH;
    const idx top = TOP + (band - number * TILES_DOWN) * TILE_HEIGHT;
    const int rows = (int)MIN(BOTTOM - top, (idx)TILE_HEIGHT);
    load_tile(ARGUMENTS, plane, top, left, cells);
    barrier(CLK_LOCAL_MEM_FENCE);

#if SEPARABLE
    const int start = -BEFORE & -SHARE, blocks = (TILE_WIDTH + AFTER - start + SHARE - 1) / SHARE;
    for (int task = get_local_id(0); task < (rows + DEPTH - 1) / DEPTH * blocks; task += GROUP) {
        const int row = (uint)task / blocks * DEPTH, i = start + (uint)task % blocks * SHARE;
        Values found[DEPTH][SHARE];
        EACH_IN_BLOCK found[dy][at] = down(ARGUMENTS, PLACE(row + dy, i, LANE_OF(at)));
        EACH_IN_DEPTH STORE_SHARE(__local, middles + (row + dy) * PITCH + i, found[dy]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#endif

    for (int task = get_local_id(0); task < (rows + DEPTH - 1) / DEPTH * (TILE_WIDTH / SHARE); task += GROUP) {
        const int row = (uint)task / (TILE_WIDTH / SHARE) * DEPTH, i = (uint)task % (TILE_WIDTH / SHARE) * SHARE;
        if (left + i >= RIGHT)
            continue;
        Values found[DEPTH][SHARE];
        EACH_IN_BLOCK found[dy][at] = filter(ARGUMENTS, PLACE(row + dy, i, LANE_OF(at)));
        write_block(ARGUMENTS, plane, top + row, left + i, rows - row, found);
    }
}
