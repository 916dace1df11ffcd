// CPU: makes the elements of one row from `start` up to `stop`, in explicit vectors.
//
// The generated `many` makes WIDTH elements at a time, and returns where it stopped. It makes none if a
// condition (a padded border, say) differs among the first WIDTH. The generated `one` then makes those singly.
// If it knows where that border is, it returns the earlier place from which a vector would end there.
// A vector may repeat elements beside this stretch, but none before `first`, and none from `end` on.

INLINE void make_row(PARAMETERS, ROW_PARAMETERS, const idx start, const idx stop, const idx first, const idx end) {
#if WIDTH > 1
    const idx last = MIN(stop - 1, end - WIDTH);
    for (idx x = start, back = 0, most_back = 0, singles = WIDTH; x < stop;) {
        // The last vector of a row steps back and repeats a few elements, rather than run over.
        // So may the last before a border: straight to its place if that is known, or else by trial.
        const idx from = MIN(x - back, end - WIDTH);
        const idx reached = from < first ? from : many(ARGUMENTS, ROW_ARGUMENTS, from, last);
        const bool is_known = ANY_START && !back && reached < from && reached + WIDTH > x;
        singles = is_known ? reached + WIDTH - x : singles;
        if (reached > from) {
            x = reached;
            back = 0;
            most_back = MOST_BACK;
            singles = WIDTH;
        } else if (is_known && reached >= first) {
            back = x - reached;
        } else if (reached < from || ++back > most_back) {
#pragma unroll 1
            for (const idx until = MIN(x + singles, stop); x < until; x++)
                one(ARGUMENTS, ROW_ARGUMENTS, x);
            back = most_back = 0;
            singles = WIDTH;
        }
    }
#else
    for (idx x = start; x < stop; x++)
        one(ARGUMENTS, ROW_ARGUMENTS, x);
#endif
}
