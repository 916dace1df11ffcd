// CPU, for any expression: one work-item makes BATCH pieces of rows.
//
// Where rows are short, a piece is ROWS of them, so that its place is worked out once for them all.

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void rows(KERNEL_PARAMETERS) {
    READ_RECORD;
    const idx first = (idx)(get_group_id(0) - FIRST_GROUP) * BATCH, last = MIN(first + BATCH, PIECES);
    for (idx piece = first; piece < last; piece++) {
        const idx start = piece_start(ARGUMENTS, piece), stop = MIN(start + PIECE_LENGTH, ROW_LENGTH);
        for (idx y = 0; y < ROWS; y++)
            make_row(ARGUMENTS, piece, y, start, stop, 0, ROW_LENGTH);
    }
}
