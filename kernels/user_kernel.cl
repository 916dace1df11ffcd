// Goes ahead of a user's source, whose kernel is then rewritten to serve all the items of a list in one launch.
// That source must build and round as it would alone, so there is no pragma, and what it can see has a prefix.
//
// Work-groups keep their shape, and those of all the items lie in one row. So only what counts groups has to change.

// What the work-item functions answer. Past the launch's dimensions, a place is 0 and a size is 1.
typedef struct {
    int clflow_global_size[4], clflow_num_groups[4], clflow_global_id[4], clflow_group_id[4];
} clflow_Place;

#define CLFLOW_ASK(field, dimension) ((size_t)clflow_place.clflow_##field[clflow_at_most_3(dimension)])

static inline __attribute__((always_inline)) uint clflow_at_most_3(const uint dimension) {
    return dimension < 3 ? dimension : 3;
}

// `group` counts the item's own groups, row by row.
static inline __attribute__((always_inline)) void clflow_locate(clflow_Place *place, const uint group, const int rank) {
    const uint across = place->clflow_num_groups[0], down = place->clflow_num_groups[1];
    const uint row = rank > 1 ? group / across : 0, layer = rank > 2 ? row / down : 0;
    place->clflow_group_id[0] = group - row * across;
    place->clflow_group_id[1] = row - layer * down;
    place->clflow_group_id[2] = layer;
    place->clflow_global_id[0] = place->clflow_group_id[0] * (int)get_local_size(0) + (int)get_local_id(0);
    place->clflow_global_id[1] = place->clflow_group_id[1] * (int)get_local_size(1) + (int)get_local_id(1);
    place->clflow_global_id[2] = place->clflow_group_id[2] * (int)get_local_size(2) + (int)get_local_id(2);
}
