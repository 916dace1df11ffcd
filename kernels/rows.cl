// CPU, for any expression: one work-item makes BATCH pieces of rows, in explicit vectors.
//
// Where rows are short, a piece is ROWS of them, so that its place is worked out once for them all.
// The generated `many` makes WIDTH elements at a time, and returns where it stopped. It makes none if a
// condition (a padded border, say) differs among the first WIDTH. The generated `one` then makes those singly.
// If it knows where that border is, it returns the earlier place from which a vector would end there.

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void rows(KERNEL_PARAMETERS) {
    READ_RECORD;
    const idx first = (idx)(get_group_id(0) - FIRST_GROUP) * BATCH, last = MIN(first + BATCH, PIECES);
    for (idx piece = first; piece < last; piece++) {
        const idx start = piece_start(ARGUMENTS, piece), stop = MIN(start + PIECE_LENGTH, ROW_LENGTH);
        for (idx y = 0; y < ROWS; y++) {
#if WIDTH > 1
            const idx last = MIN(stop - 1, ROW_LENGTH - WIDTH);
            for (idx x = start, back = 0, most_back = 0, singles = WIDTH; x < stop;) {
                // The last vector of a row steps back and repeats a few elements, rather than run over.
                // So may the last before a border: straight to its place if that is known, or else by trial.
                const idx from = MIN(x - back, ROW_LENGTH - WIDTH);
                const idx reached = from < 0 ? from : many(ARGUMENTS, piece, y, from, last);
                const bool is_known = ANY_START && !back && reached < from && reached + WIDTH > x;
                singles = is_known ? reached + WIDTH - x : singles;
                if (reached > from) {
                    x = reached;
                    back = 0;
                    most_back = MOST_BACK;
                    singles = WIDTH;
                } else if (is_known && reached >= 0) {
                    back = x - reached;
                } else if (reached < from || ++back > most_back) {
#pragma unroll 1
                    for (const idx end = MIN(x + singles, stop); x < end; x++)
                        one(ARGUMENTS, piece, y, x);
                    back = most_back = 0;
                    singles = WIDTH;
                }
            }
#else
            for (idx x = start; x < stop; x++)
                one(ARGUMENTS, piece, y, x);
#endif
        }
    }
}
