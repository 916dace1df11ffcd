// CPU, for permutations of any rank: blocks transposed in 16-byte registers, written as whole cache lines.
//
// "Across" is the target's fastest axes, taken as one; "along" is the source's. A block is ACROSS x ALONG
// elements: ACROSS short runs of the source become ALONG short runs of the target. Blocks at an edge step
// back and overlap their neighbours.

// The lanes of two registers, alternately: those of their low halves, or of their high ones.
#if LANES == 2
#define LOW(a, b) (VECTOR)(a.s0, b.s0)
#define HIGH(a, b) (VECTOR)(a.s1, b.s1)
#elif LANES == 4
#define LOW(a, b) SHUFFLE(VECTOR, a, b, LIST4(0, 4, 1, 5))
#define HIGH(a, b) SHUFFLE(VECTOR, a, b, LIST4(2, 6, 3, 7))
#elif LANES == 8
#define LOW(a, b) SHUFFLE(VECTOR, a, b, LIST8(0, 8, 1, 9, 2, 10, 3, 11))
#define HIGH(a, b) SHUFFLE(VECTOR, a, b, LIST8(4, 12, 5, 13, 6, 14, 7, 15))
#else
#define LOW(a, b) SHUFFLE(VECTOR, a, b, LIST16(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23))
#define HIGH(a, b) SHUFFLE(VECTOR, a, b, LIST16(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31))
#endif

// log2(LANES) perfect shuffles transpose a square; each is one unpack or zip instruction per register.
INLINE void transpose(VECTOR *rows) {
#pragma unroll
    for (int round = 1; round < LANES; round *= 2) {
        VECTOR mixed[LANES];
#pragma unroll
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = LOW(rows[i], rows[i + LANES / 2]);
            mixed[2 * i + 1] = HIGH(rows[i], rows[i + LANES / 2]);
        }
#pragma unroll
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void blocks(PARAMETERS) {
    idx source_start, target_start, first_across, first_along;
    item_start(ARGUMENTS, get_global_id(0), &source_start, &target_start, &first_across, &first_along);
    __global const SOURCE_TYPE *from = (__global const SOURCE_TYPE *)SOURCE + source_start;
    __global TARGET_TYPE *to = (__global TARGET_TYPE *)TARGET + target_start;
    const idx last_across = MIN(first_across + ITEM_ACROSS, ACROSS_LENGTH);
    const idx last_along = MIN(first_along + ITEM_ALONG, ALONG_LENGTH);

    for (idx next_across = first_across; next_across < last_across; next_across += ACROSS) {
        const idx across = MIN(next_across, ACROSS_LENGTH - ACROSS);
        __global const SOURCE_TYPE *runs[ACROSS];
        for (int a = 0; a < ACROSS; a++)
            runs[a] = from + source_offset(ARGUMENTS, across + a);

        for (idx next_along = first_along; next_along < last_along; next_along += ALONG) {
            const idx along = MIN(next_along, ALONG_LENGTH - ALONG);
            VECTOR block[ALONG][ACROSS / LANES];
#pragma unroll 1
            for (int a = 0; a < ACROSS / LANES; a++) {
#pragma unroll
                for (int b = 0; b < ALONG; b += 4 * LANES)
#pragma unroll
                    for (int i = 0; i < LANES; i++)
                        PREFETCH(runs[a * LANES + i] + along + AHEAD + b);
#pragma unroll 1
                for (int b = 0; b < ALONG; b += LANES) {
                    VECTOR rows[LANES];
#pragma unroll
                    for (int i = 0; i < LANES; i++)
                        rows[i] = *(__global const LOOSE_VECTOR *)(runs[a * LANES + i] + along + b);
                    transpose(rows);
#pragma unroll
                    for (int i = 0; i < LANES; i++)
                        block[b + i][a] = rows[i];
                }
            }
#pragma unroll 1
            for (int b = 0; b < ALONG; b++) {
                __global TARGET_TYPE *line = to + target_offset(ARGUMENTS, along + b) + across;
#pragma unroll
                for (int a = 0; a < ACROSS / LANES; a++) {
#if STREAMING
                    STREAM(map(ARGUMENTS, block[b][a]), (__global TARGET_VECTOR *)line + a);
#else
                    ((__global LOOSE_TARGET_VECTOR *)line)[a] = map(ARGUMENTS, block[b][a]);
#endif
                }
            }
        }
    }
}
