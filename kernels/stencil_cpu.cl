// CPU, for stencils: one work-item makes one tile of the box from (TOP, LEFT) to (BOTTOM, RIGHT).
//
// It keeps the last ROWS rows of its source in a ring in the cache, each with its border. So the stages before are
// worked out once for each element, and the filter needs no test at the picture's edges.

// For loops of a few turns, which a compiler would make slower with vectors.
#define SINGLY IN_ORDER _Pragma("unroll 1")

typedef JOINED(X_TYPE, 16) __attribute__((aligned(1))) Sixteen;

typedef union {
    Cells all;
    Cell each[LANES];
    Sixteen parts[(LANES + 15) / 16];
} Parts;

INLINE Cells read_cells(PARAMETERS, const Plane plane, const idx y, const idx left, const int i) {
#if LANES == 1
    return READ(plane, y, left + i);
#elif defined(X_AT)
    return *(__global const Cells *)(READ_AT(plane, y, left) + i);
#else
    Parts cells;
#pragma unroll
    for (int part = 0; part < LANES / 16; part++)
        cells.parts[part] = READ_16(plane, y, left + i + part * 16);
    return cells.all;
#endif
}

INLINE void write_cells(PARAMETERS, const Plane plane, const idx y, const idx left, const int i, const Cells values) {
#if LANES == 1
    WRITE(plane, y, left + i, values);
#elif defined(Y_AT)
    *(__global Cells *)(WRITE_AT(plane, y, left) + i) = values;
#else
    const Parts cells = {values};
#pragma unroll
    for (int part = 0; part < LANES / 16; part++)
        WRITE_16(plane, y, left + i + part * 16, cells.parts[part]);
#endif
}

// Fetching the next rows early overlaps the wait for memory with the arithmetic. Any address may be prefetched.
INLINE void fetch_ahead(PARAMETERS, const Plane plane, const idx y, const idx left, const int i) {
#if LANES > 1 && defined(X_AT) && defined(Y_AT)
#pragma unroll
    for (int line = 0; line < LANES; line += 64 / sizeof(Cell)) {
        PREFETCH(READ_AT(plane, y + ROWS - 1 - ANCHOR_Y, left) + i + line);
        PREFETCH(WRITE_AT(plane, y, left) + i + line);
    }
#endif
}

// `row` is where the element at `left` goes.
INLINE void stage_row(PARAMETERS, const Plane plane, const idx wanted, const idx left, const int count, Cell *row) {
    const idx y = bordered(wanted, HEIGHT, BORDER);
    const int start = -(int)MIN(left, (idx)BEFORE);
    int inside = (int)MIN(WIDTH * CHANNELS - left, (idx)(count + AFTER)) - start;
    if (y < 0 || inside < LANES)
        inside = 0;
    // The last vector steps back and repeats a few elements, rather than run over.
    for (int next = 0; next < inside; next += LANES) {
        const int i = start + MIN(next, inside - LANES);
        *(Cells *)(row + i) = read_cells(ARGUMENTS, plane, y, left, i);
    }
    SINGLY for (int i = -BEFORE; i < start; i++)
        row[i] = bordered_cell(ARGUMENTS, plane, y, left + i);
    SINGLY for (int i = start + inside; i < count + AFTER; i++)
        row[i] = bordered_cell(ARGUMENTS, plane, y, left + i);
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void stencil(KERNEL_PARAMETERS) {
    READ_RECORD;
    Cell ring[RING_CELLS] __attribute__((aligned(64)));
    Middle middles[SEPARABLE ? MOST_PITCH : 1] __attribute__((aligned(64)));
    int rows[MOST_ROWS];

    const idx band = WORK_GROUP / TILES_ACROSS, number = band / TILES_DOWN;
    const Plane plane = PLANE(number);
    const idx left = LEFT + (WORK_GROUP - band * TILES_ACROSS) * TILE_WIDTH;
    const idx top = TOP + (band - number * TILES_DOWN) * TILE_HEIGHT, bottom = MIN(top + TILE_HEIGHT, BOTTOM);
    const int count = (int)MIN(RIGHT - left, TILE_WIDTH);

    for (int dy = 0; dy < ROWS; dy++)
        rows[dy] = dy * (int)PITCH + LEAD;
    for (idx y = top - (ROWS - 1); y < bottom; y++) {
        // The newest row takes the place of the oldest.
        const int newest = rows[0];
        EACH_TAP for (int dy = 1; dy < ROWS; dy++) rows[dy - 1] = rows[dy];
        rows[ROWS - 1] = newest;
        stage_row(ARGUMENTS, plane, y + ROWS - 1 - ANCHOR_Y, left, count, ring + newest);
        if (y < top)
            continue;
#define PLACE(i) ((Place){ring + (i), middles + LEAD + (i), rows})
#if SEPARABLE
#pragma unroll 1
        for (int i = -BEFORE & -LANES; i < count + AFTER; i += LANES)
            *(Middles *)(middles + LEAD + i) = down(ARGUMENTS, PLACE(i));
#endif
#pragma unroll 1
        for (int next = 0; next < count; next += LANES) {
            const int i = MAX(MIN(next, count - LANES), 0);
            fetch_ahead(ARGUMENTS, plane, y + 1, left, i);
            const Cells results = filter(ARGUMENTS, PLACE(i));
            if (count >= LANES) {
                write_cells(ARGUMENTS, plane, y, left, i, results);
            } else {
                const Parts few = {results};
                SINGLY for (int lane = 0; lane < count; lane++)
                    WRITE(plane, y, left + lane, few.each[lane]);
            }
        }
    }
}
