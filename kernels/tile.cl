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

__kernel void tile(PARAMETERS) {
    const int item = get_local_id(0);
    // x: in the source; y: in the tile when reading; z: in the tile when writing; w: in the target.
    const int4 place = ((__global const int4 *)PLACES)[item];
    idx source_start, target_start;
    box_start(ARGUMENTS, get_group_id(0), &source_start, &target_start);
    __global const SOURCE_TYPE *from = (__global const SOURCE_TYPE *)SOURCE + (source_start + place.x);
    __global TARGET_TYPE *to = (__global TARGET_TYPE *)TARGET + (target_start + place.w);
    const int source_steps[STEPS] = SOURCE_STEPS, target_steps[STEPS] = TARGET_STEPS;

    // All loads come before any use, so that they are in flight together.
    SOURCE_TYPE held[STEPS][PACK];
    if (item < READERS) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if (step < READS) {
#pragma unroll
                for (int word = 0; word < PACK; word++)
                    held[step][word] = from[source_steps[step] + word * SOURCE_PITCH];
            }
    }

#if STAGED
    __local SOURCE_TYPE staged[PACK][TILE_SIZE];
    const int put_steps[STEPS] = PUT_STEPS, get_steps[STEPS] = GET_STEPS;
    if (item < READERS) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if (step < READS) {
                transpose_words(held[step]);
#pragma unroll
                for (int word = 0; word < PACK; word++)
                    staged[word][place.y + put_steps[step]] = held[step][word];
            }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#define ELEMENT(step, word) staged[word][place.z + get_steps[step]]
#else
// Both sides run through the box in the same order, so each item writes what it read.
#define ELEMENT(step, word) held[step][word]
#endif

    if (item < WRITERS) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            if (step < WRITES) {
#pragma unroll
                for (int word = 0; word < PACK; word++)
                    to[target_steps[step] + word * TARGET_PITCH] = map(ARGUMENTS, ELEMENT(step, word));
            }
    }
}
