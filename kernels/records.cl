// A general kernel takes its sizes from a record, and one launch serves all the items of a list.
//
//   records:  count, stride | item 0: section, section, ... | item 1: ...
//   section:  the item's first work-group, its start in each memory, then its sizes
//
// Each kernel of a plan has a section of its own, which starts at the word `section` of a record.

// A user's source may follow this, so its name has a prefix.
static inline __attribute__((always_inline))
__global const long *clflow_find_record(__global const long *records, const int section) {
    const long group = get_group_id(0), stride = records[1];
    __global const long *first = records + 2 + section;
    int low = 0, high = (int)records[0];
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (first[middle * stride] <= group)
            low = middle;
        else
            high = middle;
    }
    return first + low * stride;
}
