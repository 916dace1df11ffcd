// Goes ahead of a user's source, whose kernel is then rewritten to serve all the items of a list in one launch.
// That source must build and round as it would alone, so every name here has a prefix, and there is no pragma.
//
// Work-groups keep their shape, and those of all the items lie in one row. So only what counts groups has to change.

// What the work-item functions answer. Past the launch's dimensions, a place is 0 and a size is 1.
typedef struct {
    int global_size[4], num_groups[4], global_id[4], group_id[4];
} clflow_Place;

#define CLFLOW_ASK(field, dimension) ((size_t)clflow_place.field[clflow_at_most_3(dimension)])

static inline __attribute__((always_inline)) uint clflow_at_most_3(const uint dimension) {
    return dimension < 3 ? dimension : 3;
}

// `group` counts the item's own groups, row by row.
static inline __attribute__((always_inline)) void clflow_locate(clflow_Place *place, const uint group, const int rank) {
    const uint across = place->num_groups[0], down = place->num_groups[1];
    const uint row = rank > 1 ? group / across : 0, layer = rank > 2 ? row / down : 0;
    place->group_id[0] = group - row * across;
    place->group_id[1] = row - layer * down;
    place->group_id[2] = layer;
    place->global_id[0] = place->group_id[0] * (int)get_local_size(0) + (int)get_local_id(0);
    place->global_id[1] = place->group_id[1] * (int)get_local_size(1) + (int)get_local_id(1);
    place->global_id[2] = place->group_id[2] * (int)get_local_size(2) + (int)get_local_id(2);
}
