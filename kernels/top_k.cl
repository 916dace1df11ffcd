// The PLACES of the WANTED greatest KEYS of each row. A long row is first cut into PIECES, each with its own group.

#define WHOLE 0
#define OF_PIECES 1

#ifdef IN_PIECES
#define FOUND ((__global Entry *)PIECES_BEST)
#endif

INLINE Entry entry_at(PARAMETERS, const int pass, const idx row, const idx place) {
#ifdef IN_PIECES
    if (pass == OF_PIECES)
        return FOUND[row * PIECES * WANTED + place];
#endif
    return ENTRY(KEYS(row, place), place);
}

#ifdef IN_PIECES
GROUP_KERNEL void best_of_pieces(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local Entry best[ROOM];
    __local int counter;
    const idx start = WORK_GROUP % PIECES * PIECE_LENGTH, stop = MIN(start + PIECE_LENGTH, LENGTH);
    const Search search = {WHOLE, WORK_GROUP / PIECES, start, stop, NO_ENTRY, NO_ENTRY, false};
    const int count = find_best(ARGUMENTS, search, WANTED, best, &counter);
    SHARED_LOOP(i, WANTED) FOUND[WORK_GROUP * WANTED + i] = i < count ? best[i] : NO_ENTRY;
}
#endif

GROUP_KERNEL void top_k(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local Entry best[ROOM];
    __local int counter;
#ifdef IN_PIECES
    const Search search = {OF_PIECES, WORK_GROUP, 0, PIECES * WANTED, NO_ENTRY, NO_ENTRY, false};
#else
    const Search search = {WHOLE, WORK_GROUP, 0, LENGTH, NO_ENTRY, NO_ENTRY, false};
#endif
    find_best(ARGUMENTS, search, WANTED, best, &counter);
    SHARED_LOOP(i, WANTED) PLACES[WORK_GROUP * WANTED + i] = PLACE_OF(best[i]);
}
