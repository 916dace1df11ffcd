// CPU, for permutations of any rank: squares transposed in registers, written as whole cache lines.
//
// "Across" is the target's fastest axes, taken as one; "along" is the source's. A block is ACROSS x ALONG
// elements: ACROSS runs of the source become ALONG runs of the target. Blocks at an edge step back and overlap
// their neighbours.
//
//     source --(LANES runs at a time)--> one of two buffers in the cache --(a run at a time)--> target
//
// A core reads fastest from a few long runs, and its writes cost little while it waits for reads. So each
// block is written out, bit by bit, while the next is read.

// A register holds two squares side by side, each with rows of 16 bytes. These take the lanes of two rows
// alternately: those of their low halves, or of their high ones.
#if LANES == 2
#define WIDE ulong4
#define LOW(a, b) SHUFFLE(WIDE, a, b, LIST4(0, 4, 2, 6))
#define HIGH(a, b) SHUFFLE(WIDE, a, b, LIST4(1, 5, 3, 7))
#elif LANES == 4
#define WIDE uint8
#define LOW(a, b) SHUFFLE(WIDE, a, b, LIST8(0, 8, 1, 9, 4, 12, 5, 13))
#define HIGH(a, b) SHUFFLE(WIDE, a, b, LIST8(2, 10, 3, 11, 6, 14, 7, 15))
#else
#define WIDE ushort16
#define LOW(a, b) SHUFFLE(WIDE, a, b, LIST16(0, 16, 1, 17, 2, 18, 3, 19, 8, 24, 9, 25, 10, 26, 11, 27))
#define HIGH(a, b) SHUFFLE(WIDE, a, b, LIST16(4, 20, 5, 21, 6, 22, 7, 23, 12, 28, 13, 29, 14, 30, 15, 31))
#endif
typedef WIDE __attribute__((aligned(1))) loose_wide;
// OpenCL has no vector of 32 bytes, so bytes are first paired up.
#define PAIRED (LANES == 16 ? 2 : 1)
#define SIDE (LANES / PAIRED)
// The elements of each source run that are read between two turns at writing.
#define CHUNK 32
#define LINE (64 / (int)sizeof(TARGET_TYPE))

// log2(SIDE) perfect shuffles transpose a square; each is one unpack or zip instruction per register.
INLINE void transpose(WIDE *rows) {
#pragma unroll
    for (int round = 1; round < SIDE; round *= 2) {
        WIDE mixed[SIDE];
#pragma unroll
        for (int i = 0; i < SIDE / 2; i++) {
            mixed[2 * i] = LOW(rows[i], rows[i + SIDE / 2]);
            mixed[2 * i + 1] = HIGH(rows[i], rows[i + SIDE / 2]);
        }
#pragma unroll
        for (int i = 0; i < SIDE; i++)
            rows[i] = mixed[i];
    }
}

// Column k of the two squares that start at `at` goes to columns[k % LANES], in its low half or its high one.
INLINE void read_squares(__global const SOURCE_TYPE *const *runs, const size_t at, WIDE *columns) {
#define ROW(i) (*(__global const loose_wide *)(runs[i] + at))
#pragma unroll
    for (int odd = 0; odd < PAIRED; odd++) {
        WIDE rows[SIDE];
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
#if LANES == 16
            const WIDE a = ROW(2 * i), b = ROW(2 * i + 1);
            rows[i] = odd ? a >> 8 | (b & (WIDE)(0xff00)) : (a & (WIDE)(0xff)) | b << 8;
#else
            rows[i] = ROW(i);
#endif
        }
        transpose(rows);
#pragma unroll
        for (int i = 0; i < SIDE; i++)
            columns[i * PAIRED + odd] = rows[i];
    }
}

// Write one run of a block. Its buffer holds a strip of PITCH vectors for each LANES of its source runs.
INLINE void write_run(PARAMETERS, __global TARGET_TYPE *block, const idx along, const idx run, const VECTOR *buffer) {
    const VECTOR *strips = buffer + (uint)((run & -2 * LANES) + (run & (LANES - 1)) * 2 + ((run & LANES) != 0));
    const size_t pitch = PITCH;
    __global TARGET_TYPE *to = block + target_offset(ARGUMENTS, along + run), *const end = to + ACROSS;
#if STREAMING && SAME_SIZE
    // Whole lines pass the cache fastest in wide stores. ZERO keeps a compiler from splitting them again.
    do {
#pragma unroll
        for (int part = 0; part < 2; part++, to += 2 * LANES, strips += 2 * pitch) {
            const uint8 pair = (uint8)(as_uint4(map(ARGUMENTS, strips[0])), as_uint4(map(ARGUMENTS, strips[pitch])));
            STREAM(pair ^ ZERO, (__global uint8 *)to);
        }
    } while (to < end);
#elif STREAMING
    for (; to < end; to += LANES, strips += pitch)
        STREAM(map(ARGUMENTS, *strips), (__global TARGET_VECTOR *)to);
#else
#if LARGE
    // Without STREAM, a line is read before it is written.
    __global TARGET_TYPE *later = block + target_offset(ARGUMENTS, MIN(along + run + 8, LAST_ALONG + ALONG - 1));
    for (idx at = 0; at < ACROSS + LINE - 1; at += LINE)
        PREFETCH(later + at);
#endif
    for (; to < end; to += LANES, strips += pitch)
        *(__global LOOSE_TARGET_VECTOR *)to = map(ARGUMENTS, *strips);
#endif
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void blocks(PARAMETERS) {
    WIDE buffers[2][BUFFER_SIZE / 2] __attribute__((aligned(64)));
    VECTOR *filling = (VECTOR *)buffers[0], *filled = (VECTOR *)buffers[1];
    // Where the filled block goes, and how many of its runs are written.
    __global TARGET_TYPE *to = 0;
    idx filled_along = 0, written = ALONG;

    const idx first = (idx)get_global_id(0) * BATCH, last = MIN(first + BATCH, BLOCKS);
    for (idx block = first; block <= last; block++) {
        idx source_start, target_start, across, along, owed = 0;
        block_start(ARGUMENTS, MIN(block, last - 1), &source_start, &target_start, &across, &along);
        __global const SOURCE_TYPE *from = (__global const SOURCE_TYPE *)SOURCE + (source_start + along);
        for (idx strip = 0; block < last && strip < ACROSS / LANES; strip++, across += LANES) {
            __global const SOURCE_TYPE *runs[LANES];
#pragma unroll
            for (int i = 0; i < LANES; i++)
                runs[i] = from + source_offset(ARGUMENTS, across + i);
            const long to_next = (long)source_offset(ARGUMENTS, across + LANES) - source_offset(ARGUMENTS, across);
            WIDE *columns = (WIDE *)(filling + strip * PITCH);
            for (size_t at = 0; at < ALONG;) {
                const size_t stop = MIN(at + CHUNK, (size_t)ALONG);
                owed += (stop - at) * LANES;
                for (; at < stop; at += 2 * LANES, columns += LANES) {
                    read_squares(runs, at, columns);
                    if (at % (4 * LANES) == 0)
#pragma unroll
                        for (int i = 0; i < LANES; i++)
                            PREFETCH(runs[i] + at + to_next);
                }
                for (; owed >= ACROSS && written < ALONG; owed -= ACROSS)
                    write_run(ARGUMENTS, to, filled_along, written++, filled);
            }
        }
        while (written < ALONG)
            write_run(ARGUMENTS, to, filled_along, written++, filled);
        VECTOR *const emptied = filled;
        filled = filling, filling = emptied;
        to = (__global TARGET_TYPE *)TARGET + (target_start + across - ACROSS);
        filled_along = along, written = 0;
    }
}
