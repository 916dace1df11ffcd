// CPU, for any expression: one work-item makes BATCH pieces of rows, in explicit vectors.
//
// The generated `many` makes WIDTH elements at once, or returns false when a condition (a padded border,
// say) differs among them. The generated `one` then makes them singly.

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void rows(PARAMETERS) {
    const idx first = (idx)get_global_id(0) * BATCH, last = MIN(first + BATCH, PIECES);
    for (idx piece = first; piece < last; piece++) {
        const idx start = piece_start(ARGUMENTS, piece), stop = MIN(start + PIECE_LENGTH, ROW_LENGTH);
#if WIDTH > 1
        for (idx x = start; x < stop; x += WIDTH) {
            // The last vector of a row steps back and repeats a few elements, rather than run over.
            if (ROW_LENGTH >= WIDTH && many(ARGUMENTS, piece, MIN(x, ROW_LENGTH - WIDTH)))
                continue;
            const idx end = MIN(x + WIDTH, stop);
#pragma unroll 1
            for (idx at = x; at < end; at++)
                one(ARGUMENTS, piece, at);
        }
#else
        for (idx x = start; x < stop; x++)
            one(ARGUMENTS, piece, x);
#endif
    }
}
