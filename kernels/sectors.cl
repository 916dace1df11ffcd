// GPU, for targets whose rows start anywhere within a 32-byte memory sector. Writing part of a sector costs
// several times as much as writing all of it.
//
//     source --(elements, scattered)--> local tile --(aligned vectors)--> target
//
// A work-group moves one box. The tile has the target's order, and each run lies in it at the same place
// within a vector as in the target. With a halo, boxes overlap by a sector and write whole sectors alone, so
// only the two ends of a row go in smaller pieces. Without one, the ends of every run do.
//
// A permutation fills the tile as `tile.cl` does. Any other expression comes as a generated `unit`.

#define SECTOR (32 / (int)sizeof(TARGET_TYPE))
#define LANES ((int)(sizeof(VECTOR) / sizeof(TARGET_TYPE)))

#ifndef UNITS
#define EACH_IN_GRAIN _Pragma("unroll") for (int at = 0; at < GRAIN; at++)
#define IN_WORD (4 / (int)sizeof(SOURCE_TYPE))
// Words go into the tile a burst at a time. With all in flight, an item's registers would leave room for fewer groups.
#define EACH_IN_BURST(wanted) \
    _Pragma("unroll") for (int step = burst; step < MIN(burst + LOAD_BURST, MOST_LOADS) && (wanted); step++)
// NVIDIA's compiler takes plain pointers apart, and then spends an addition on every store.
typedef struct { uchar after[TILE_SIZE * sizeof(TARGET_TYPE)]; } Bytes;

INLINE void load_box(PARAMETERS, const int item, const idx source_start, __local TARGET_TYPE *staged) {
    const uint source_steps[MOST_LOADS] = SOURCE_STEPS, put_steps[MOST_LOADS] = PUT_STEPS;
    const idx first = source_start + (int)SOURCE_PLACES[item];
    __local TARGET_TYPE *places[GRAIN];
    EACH_IN_GRAIN places[at] = staged + PUT_PLACES[at * GROUP + item];
#ifdef STEPS
    // Margins and whole words can both reach outside the source.
    if (source_start < FIRST_WITH_ROOM || source_start > LAST_WITH_ROOM) {
#pragma unroll 1
        for (int step = 0; step < LOADS; step++) {
            EACH_IN_GRAIN {
                const idx place = clamp(first + (idx)STEPS[2 * step] + at, (idx)0, SOURCE_LAST);
                places[at][STEPS[2 * step + 1]] = map(ARGUMENTS, ((__global const SOURCE_TYPE *)SOURCE)[place]);
            }
        }
        return;
    }
#endif
#if GRAIN == 1
    __global const SOURCE_TYPE *from = (__global const SOURCE_TYPE *)SOURCE + first;
    SOURCE_TYPE held[MOST_LOADS];
    EACH_LOAD held[step] = from[source_steps[step]];
    EACH_PUT places[0][put_steps[step]] = map(ARGUMENTS, held[step]);
#else
    // GRAIN small elements that start anywhere come from the aligned words that cover them.
    // The shifts follow from the steps, but a compiler that saw as much would keep them all in registers.
    const uint shift_steps[MOST_LOADS] = SHIFT_STEPS;
#pragma unroll
    for (int burst = 0; burst < MOST_LOADS && (burst == 0 || burst < LOADS); burst += LOAD_BURST) {
        uint held[MOST_LOADS][GRAIN / IN_WORD + 1];
        EACH_IN_BURST(step == burst || step < LOADS) {
            __global const uint *words = (__global const uint *)SOURCE + ((uidx)first + source_steps[step]) / IN_WORD;
#pragma unroll
            for (int word = 0; word <= GRAIN / IN_WORD; word++)
                held[step][word] = words[word];
        }
        EACH_IN_BURST(step < PUTS) {
            const uint shift = ((uint)first * (32 / IN_WORD) + shift_steps[step]) & 31;
            EACH_IN_GRAIN {
                const uint bits = upsample(held[step][at / IN_WORD + 1], held[step][at / IN_WORD]) >> shift;
                *(__local TARGET_TYPE *)&((__local Bytes *)places[at])->after[put_steps[step]] =
                    map(ARGUMENTS, (SOURCE_TYPE)(bits >> at % IN_WORD * (32 / IN_WORD)));
            }
        }
    }
#endif
}
#endif

#ifdef MARGINS
// Along one padded axis, of which `size` places exist, a box covers those from `start` to `start + reach`.
// The margin's cells come before `end`.
typedef struct { idx start, size, reach, end; } Margin;

// A test for each element would cost more than its copy. So padding is loaded like the rest, and then overwritten.
INLINE void fill_margins(PARAMETERS, const int item, const idx *corners, __local TARGET_TYPE *staged) {
    const Margin margins[MARGIN_COUNT] = MARGINS;
#pragma unroll
    for (int number = 0; number < MARGIN_COUNT; number++) {
        const Margin margin = margins[number];
        if (margin.start >= 0 && margin.start + margin.reach < margin.size)
            continue;
#pragma unroll 1
        for (int at = (number ? margins[number - 1].end : 0) + item; at < margin.end; at += GROUP) {
            // x: in the tile; y: along the axis.
            const int2 cell = ((__global const int2 *)MARGIN_CELLS)[at];
            if ((uidx)(margin.start + cell.y) >= (uidx)margin.size)
                staged[cell.x] = (TARGET_TYPE)FILL;
        }
    }
}
#endif

#define PIECE(type, wanted)                                                              \
    if (sizeof(type) >= sizeof(TARGET_TYPE) && (wanted) && at + sizeof(type) <= count) { \
        *(__global type *)(to + at) = *(__local const type *)(from + at);                \
        at += sizeof(type);                                                              \
    }

// Fewer bytes than a sector, which start at byte `skew` of the target, in aligned pieces that grow and then shrink.
INLINE void write_part(__global uchar *to, __local const uchar *from, const uint skew, const uint count) {
    uint at = 0;
    PIECE(uchar, skew & 1) PIECE(ushort, (skew + at) & 2) PIECE(uint, (skew + at) & 4)
#if VECTOR_BYTES == 16
    PIECE(uint2, (skew + at) & 8) PIECE(uint4, true)
#else
    PIECE(uint2, true) PIECE(uint2, true)
#endif
    PIECE(uint2, true) PIECE(uint, true) PIECE(ushort, true) PIECE(uchar, true)
}

__kernel void sectors(PARAMETERS) {
    const int item = get_local_id(0);
    idx corners[RANK], source_start = 0, target_start = 0, box = 0;
    const bool inside = box_start(ARGUMENTS, get_group_id(0), corners, &source_start, &target_start, &box);
    if (!inside && MAY_SKIP_BARRIER)
        return;
    __local VECTOR tile[TILE_SIZE / LANES];
    __local TARGET_TYPE *staged = (__local TARGET_TYPE *)tile + (target_start & (LANES - 1));
#ifdef UNITS
#pragma unroll 1
    for (idx number = item; inside && number < UNITS; number += GROUP)
        unit(ARGUMENTS, number, corners, staged);
#else
    if (inside && item < LOAD_ITEMS)
        load_box(ARGUMENTS, item, source_start, staged);
#endif
#ifdef MARGINS
    barrier(CLK_LOCAL_MEM_FENCE);
    if (inside)
        fill_margins(ARGUMENTS, item, corners, staged);
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!inside)
        return;

    // Where each run starts. x: in the target; y: in the tile.
    __global const int2 *runs = (__global const int2 *)RUNS;
    __global TARGET_TYPE *to = (__global TARGET_TYPE *)TARGET + target_start;
    const int skew = target_start & (SECTOR - 1);
    // The box before has written the sectors that start below this.
    const int written = box == 0 ? 0 : box == LAST_BOX ? LAST_WRITTEN : WRITTEN;
#pragma unroll 1
    for (uint slot = item; slot < SLOTS; slot += GROUP) {
        const uint number = mul_hi(slot, RUN_RECIPROCAL);
        const int2 run = runs[number];
        const int head = -(skew + run.x) & (SECTOR - 1), at = (slot - number * RUN_SLOTS) * LANES;
        const int sector = head + (at & -SECTOR);
        if (sector >= written && sector + SECTOR <= RUN_LENGTH)
            *(__global VECTOR *)(to + (run.x + head + at)) = *(__local const VECTOR *)(staged + (run.y + head + at));
    }

    // An item takes the head of a run, before its first whole sector, or its tail. The last items are the idlest.
    const bool heads = !HAS_HALO || box == 0, tails = !HAS_HALO || box == LAST_BOX;
#pragma unroll 1
    for (uint slot = GROUP - 1 - item; (heads | tails) && slot < RUN_COUNT * 2; slot += GROUP) {
        const int2 run = runs[slot / 2];
        const int head = min(-(skew + run.x) & (SECTOR - 1), RUN_LENGTH), tail = head + ((RUN_LENGTH - head) & -SECTOR);
        const int start = slot & 1 ? tail : 0, count = slot & 1 ? tails * (RUN_LENGTH - tail) : heads * head;
        write_part((__global uchar *)(to + (run.x + start)), (__local const uchar *)(staged + (run.y + start)),
                   (skew + run.x + start) * sizeof(TARGET_TYPE), count * sizeof(TARGET_TYPE));
    }
}
