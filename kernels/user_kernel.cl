// Goes ahead of a user's source, whose kernel is then rewritten to serve all the items of a list in one launch.
// That source must build and round as it would alone, so every name here has a prefix, and there is no pragma.

// What the work-item functions answer: the place in one item's own launch, of up to three dimensions.
typedef struct {
    size_t global_id[4], global_size[4], local_id[4], local_size[4], group_id[4], num_groups[4];
} clflow_Place;

#define CLFLOW_ASK(field, dimension) ((size_t)clflow_place.field[clflow_at_most_3(dimension)])

static inline uint clflow_at_most_3(const uint dimension) {
    return dimension < 3 ? dimension : 3;
}

// Cuts a number into `digits` of `sizes`, fastest first. The last of the `count` takes all that is left.
#define CLFLOW_CUT(digits, number, sizes, count)                                          \
    do {                                                                                  \
        const uint clflow_0 = (uint)(number), clflow_1 = count > 1 ? clflow_0 / (uint)sizes[0] : 0; \
        const uint clflow_2 = count > 2 ? clflow_1 / (uint)sizes[1] : 0;                  \
        digits[0] = clflow_0 - clflow_1 * (uint)sizes[0];                                 \
        digits[1] = clflow_1 - clflow_2 * (uint)sizes[1];                                 \
        digits[2] = clflow_2;                                                             \
    } while (0)

// With a `local_size`, each real work-group is one of the user's.
#define CLFLOW_IN_GROUPS(count)                                                                        \
    CLFLOW_CUT(clflow_place.group_id, clflow_group, clflow_place.num_groups, count);                   \
    CLFLOW_CUT(clflow_place.local_id, clflow_lane, clflow_place.local_size, count);                    \
    for (int clflow_d = 0; clflow_d < 3; clflow_d++)                                                   \
        clflow_place.global_id[clflow_d] =                                                             \
            clflow_place.group_id[clflow_d] * clflow_place.local_size[clflow_d] + clflow_place.local_id[clflow_d];

// Without, each real work-item runs the block that follows for `share` of the user's, a row at a time.
#define CLFLOW_IN_ROWS(count, group_size, share, total)                                                       \
    size_t clflow_at = (clflow_group * group_size + clflow_lane) * share, clflow_left = 0;                    \
    const size_t clflow_stop = clflow_at + share < total ? clflow_at + share : total;                         \
    for (; clflow_at < clflow_stop; clflow_at += clflow_left) {                                               \
        CLFLOW_CUT(clflow_place.global_id, clflow_at, clflow_place.global_size, count);                       \
        const int clflow_first = (int)clflow_place.global_id[0];                                              \
        clflow_left = share == 1 ? 1 : clflow_place.global_size[0] - clflow_first;                            \
        clflow_left = clflow_left < clflow_stop - clflow_at ? clflow_left : clflow_stop - clflow_at;          \
        for (int clflow_x = clflow_first; clflow_x < clflow_first + (int)clflow_left; clflow_x++) {           \
            clflow_place.global_id[0] = clflow_x;
#define CLFLOW_END_OF_ROWS clflow_next:; }}
