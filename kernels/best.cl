// Finds the greatest entries of a row, in order, in one work-group's local memory. `top_k` and `nms` stand on it.
//
// An entry is a key and its place in the row. Of equal keys the earlier is the greater, so no two entries tie.
// The kernel's own file defines `entry_at`.

#if KEY_BYTES == 8
typedef ulong2 Entry;
#define ENTRY(key, place) ((Entry)(key, ~(uint)(place)))
#define PLACE_OF(entry) (~(uint)(entry).y)
#define BEATS(a, b) ((a).x > (b).x || ((a).x == (b).x && (a).y > (b).y))
#else
typedef ulong Entry;
#define ENTRY(key, place) ((ulong)(key) << 32 | ~(uint)(place))
#define PLACE_OF(entry) (~(uint)(entry))
#define BEATS(a, b) ((a) > (b))
#endif
#define NO_ENTRY ((Entry)(0))

// The entries that each item reads before the group next meets.
#define READS (GROUP > 1 ? 2 : 16)
#define ROOM (MOST_WANTED + MIN(MOST_WANTED, 256) + READS * GROUP)

INLINE Entry entry_at(PARAMETERS, const int pass, const idx row, const idx place);

// A bitonic sort whose exchanges all put the greater first, so that any count will do.
INLINE void sort(__local Entry *entries, const int count) {
    for (int size = 2; size < 2 * count; size *= 2) {
        for (int apart = size / 2; apart; apart /= 2) {
            for (int pair = ITEM, a; a = pair + (pair & -apart), a < count; pair += GROUP) {
                const int b = a ^ (apart == size / 2 ? size - 1 : apart);
                if (b < count) {
                    const Entry first = entries[a], second = entries[b];
                    const bool in_order = BEATS(first, second);
                    entries[a] = in_order ? first : second;
                    entries[b] = in_order ? second : first;
                }
            }
            WAIT_FOR_GROUP;
        }
    }
}

typedef struct {
    int pass;
    idx row, start, stop;
    // Only entries that beat `floor` count. If the search is `resumed`, `ceiling` must beat them too.
    Entry floor, ceiling;
    bool resumed;
} Search;

// Leaves up to `wanted` entries in `best`, which has ROOM, and returns how many. Whenever `best` is nearly full, it is
// sorted and cut short. Its last entry then becomes the floor, so few of those that follow get in at all.
INLINE int find_best(PARAMETERS, Search search, const int wanted, __local Entry *best, __local int *counter) {
    int count = 0;
    if (ITEM == 0)
        *counter = 0;
    WAIT_FOR_GROUP;
    for (idx start = search.start; start < search.stop; start += READS * GROUP) {
        Entry entries[READS];
#pragma unroll
        for (int i = 0; i < READS; i++) {
            const idx place = start + i * GROUP + ITEM;
            entries[i] = place < search.stop ? entry_at(ARGUMENTS, search.pass, search.row, place) : NO_ENTRY;
        }
#pragma unroll
        for (int i = 0; i < READS; i++)
            if (BEATS(entries[i], search.floor) && (!search.resumed || BEATS(search.ceiling, entries[i])))
                best[COUNT_ONE(counter)] = entries[i];
        WAIT_FOR_GROUP;
        count = *counter;
        WAIT_FOR_GROUP;
        const bool due = count > ROOM - READS * GROUP || start + READS * GROUP >= search.stop;
        sort(best, due ? count : 0);
        if (due && count >= wanted) {
            count = wanted;
            search.floor = best[wanted - 1];
            if (ITEM == 0)
                *counter = count;
        }
        WAIT_FOR_GROUP;
    }
    return count;
}
