// GPU, for permutations of any rank: a work-group moves one box of the tensor through local memory.
//
//     source --(in the source's order)--> local tile --(in the target's order)--> target
//
// The box spans the fastest axes of both sides, so that both the reads and the writes are long runs. In each
// phase, an element's place is the item's own offset (`places`, from the host) plus the step's offset, so
// the loops do no index arithmetic. Boxes at an edge step back and overlap their neighbours, which leaves
// nothing to bounds-check.
//
// With PACK > 1, an element is a PACK x PACK block of 1- or 2-byte values, moved as PACK 32-bit words.
// With GRAIN > 1, odd strides rule that out, but each run is still fetched as the aligned words that cover
// it; the tile's strides put every element at the same place within a word as in the source.

#if PACK == 4
INLINE void transpose_words(uint *w) {
    const uint a = (w[0] & 0x00ff00ffu) | (w[1] & 0x00ff00ffu) << 8, b = (w[0] >> 8 & 0x00ff00ffu) | (w[1] & 0xff00ff00u);
    const uint c = (w[2] & 0x00ff00ffu) | (w[3] & 0x00ff00ffu) << 8, d = (w[2] >> 8 & 0x00ff00ffu) | (w[3] & 0xff00ff00u);
    w[0] = (a & 0xffffu) | c << 16;
    w[1] = (b & 0xffffu) | d << 16;
    w[2] = a >> 16 | (c & 0xffff0000u);
    w[3] = b >> 16 | (d & 0xffff0000u);
}
#elif PACK == 2
INLINE void transpose_words(uint *w) {
    const uint low = (w[0] & 0xffffu) | w[1] << 16;
    w[1] = w[0] >> 16 | (w[1] & 0xffff0000u);
    w[0] = low;
}
#else
#define transpose_words(w)
#endif

#define EACH_STORE EACH_STEP(MOST_STORES, STORES, STORE_BURST)
#define EACH_WORD _Pragma("unroll") for (int word = 0; word < PACK; word++)

#if GRAIN > 1
// A word near the very end of the source, of which only some elements may exist.
INLINE uint last_word(__global const SOURCE_TYPE *source, idx word, idx end) {
    uint bits = 0;
#pragma unroll 1
    for (int at = 0; at < GRAIN && word * GRAIN + at < end; at++)
        bits |= (uint)source[word * GRAIN + at] << at * (32 / GRAIN);
    return bits;
}
#endif

__kernel void tile(PARAMETERS) {
    const int item = get_local_id(0);
    idx corners[RANK], source_start = 0, target_start = 0, box = 0;
    const bool inside = box_start(ARGUMENTS, get_group_id(0), corners, &source_start, &target_start, &box);
    if (!inside && MAY_SKIP_BARRIER)
        return;
    // x: in the source; y: in the tile when loading; z: in the tile when storing; w: in the target.
    const int4 place = ((__global const int4 *)PLACES)[item];
    __global const SOURCE_TYPE *source = (__global const SOURCE_TYPE *)SOURCE;
    __global TARGET_TYPE *to = (__global TARGET_TYPE *)TARGET + (target_start + place.w);
    const uint source_steps[MOST_LOADS] = SOURCE_STEPS, put_steps[MOST_LOADS] = PUT_STEPS;
    const uint get_steps[MOST_STORES] = GET_STEPS, target_steps[MOST_STORES] = TARGET_STEPS;

#if GRAIN > 1
    __local uint words[TILE_SIZE / GRAIN];
    const uint shift = source_start % GRAIN;
    if (inside && item < LOAD_ITEMS) {
        const uidx first = source_start + place.x;
        if (source_start <= LAST_WITH_ROOM) {
            uint held[MOST_LOADS];
            EACH_LOAD held[step] = ((__global const uint *)source)[(first + source_steps[step]) / GRAIN];
            EACH_PUT words[(shift + place.y + put_steps[step]) / GRAIN] = held[step];
        } else {
            EACH_LOAD words[(shift + place.y + put_steps[step]) / GRAIN] =
                last_word(source, (first + source_steps[step]) / GRAIN, SOURCE_END);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    __local const SOURCE_TYPE *staged = (__local const SOURCE_TYPE *)words + (shift + place.z);
    if (inside && item < STORE_ITEMS) {
        EACH_STORE to[target_steps[step]] = map(ARGUMENTS, staged[get_steps[step]]);
    }
#else
    __local SOURCE_TYPE staged[PACK][TILE_SIZE];
    if (inside && item < LOAD_ITEMS) {
        __global const SOURCE_TYPE *from = source + (source_start + place.x);
        SOURCE_TYPE held[MOST_LOADS][PACK];
        EACH_LOAD EACH_WORD held[step][word] = (from + source_steps[step])[word * SOURCE_PITCH];
        EACH_PUT {
            transpose_words(held[step]);
            EACH_WORD (staged[word] + place.y)[put_steps[step]] = held[step][word];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (inside && item < STORE_ITEMS) {
        EACH_STORE EACH_WORD
            (to + target_steps[step])[word * TARGET_PITCH] = map(ARGUMENTS, (staged[word] + place.z)[get_steps[step]]);
    }
#endif
}
