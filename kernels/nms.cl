// Greedy non-maximum suppression, with one work-group for each picture.
//
// RANKED has a word for each box: the key of its best score, which is 0 if that is too low, and then its class. Boxes
// come from `find_best`, MOST_WANTED at a time, until enough are kept or none is left, so their number has no limit.
// A BATCH of them is compared at once with those kept and with one another. Bits then settle which of it are kept.

#define BATCH MIN(GROUP, 32)

#define RANK(picture, place) RANKED[(picture) * BOXES + (place)]

INLINE Entry entry_at(PARAMETERS, const int pass, const idx picture, const idx place) {
    return ENTRY(RANK(picture, place) >> 32, place);
}

INLINE float4 xyxy(const float4 box) { return box; }
INLINE float4 xywh(const float4 box) { return (float4)(box.lo, box.lo + box.hi); }
INLINE float4 cxcywh(const float4 box) { return (float4)(box.lo - 0.5f * box.hi, box.lo + 0.5f * box.hi); }

// Each step rounds as torchvision's does. An empty box, or one with a NaN, overlaps nothing.
INLINE bool overlap(PARAMETERS, const float4 a, const float4 b) {
    const float width = MIN(a.z, b.z) - MAX(a.x, b.x), height = MIN(a.w, b.w) - MAX(a.y, b.y), shared = width * height;
    if (!(width > 0.0f && height > 0.0f))
        return false;
    return divide(shared, (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared) > IOU;
}

GROUP_KERNEL void nms(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local Entry best[ROOM];
    __local int counter;
    // Those that are kept, and then the batch.
    __local float4 boxes[MOST_KEPT + BATCH];
    __local int classes[MOST_KEPT + BATCH];
    // For each of the batch, a bit for each earlier one that overlaps it. Its own bit stands for any that is kept.
    __local uint rivals[BATCH];

    const idx picture = WORK_GROUP;
    const int own = ITEM % BATCH;
    __global float *const rows = RESULT + picture * MAX_BOXES * 6;
    Search search = {0, picture, 0, BOXES, ENTRY(0, 0), NO_ENTRY, false};
    int kept = 0;
    for (int count = MOST_WANTED; count == MOST_WANTED && kept < MAX_BOXES;) {
        count = find_best(ARGUMENTS, search, MOST_WANTED, best, &counter);
        for (int first = 0; first < count && kept < MAX_BOXES; first += BATCH) {
            const int size = MIN(BATCH, count - first);
            const idx place = PLACE_OF(best[first + MIN(own, size - 1)]);
            const int label = (int)RANK(picture, place);
            const float4 box = BOX_FORMAT((float4)(ROW(picture, place, 0), ROW(picture, place, 1),
                                                   ROW(picture, place, 2), ROW(picture, place, 3)));
            const float score = ROW(picture, place, 4 + label);
            if (ITEM < BATCH) {
                boxes[kept + own] = box;
                classes[kept + own] = label;
                rivals[own] = 0;
            }
            WAIT_FOR_GROUP;
            uint found = 0;
            for (int other = ITEM / BATCH; other < kept + own && !(found >> own); other += GROUP / BATCH)
                if ((!BY_CLASS || classes[other] == label) && overlap(ARGUMENTS, boxes[other], box))
                    found |= 1u << (other < kept ? own : other - kept);
            if (found)
                SET_BITS(rivals + own, found);
            WAIT_FOR_GROUP;
            uint alive = 0;
            for (int i = 0; i < size; i++)
                alive |= rivals[i] & (alive | 1u << i) ? 0 : 1u << i;
            const int slot = kept + popcount(alive & ((1u << own) - 1));
            if (ITEM < BATCH && alive >> own & 1 && slot < MAX_BOXES) {
                boxes[slot] = box;
                classes[slot] = label;
                vstore4(box, 0, rows + slot * 6);
                vstore2((float2)(score, label), 0, rows + slot * 6 + 4);
            }
            kept = MIN(kept + (int)popcount(alive), (int)MAX_BOXES);
            WAIT_FOR_GROUP;
        }
        search.resumed = true;
        if (count)
            search.ceiling = best[count - 1];
    }
    SHARED_LOOP(i, (MAX_BOXES - kept) * 6) rows[kept * 6 + i] = 0.0f;
}
