// The filters that both stencil skeletons run. The window has ROWS by COLUMNS taps.
//
// Each defines `filter`, which gives the result. A SEPARABLE one also defines `down`, which folds one column of the
// window; its `filter` then reads those results as `middle`.

#define ACROSS(dx) (((dx) - ANCHOR_X) * CHANNELS)
#if UNROLLED
#define EACH_ROW _Pragma("unroll") for (int dy = 0; dy < ROWS; dy++)
#else
// A compiler that unrolled the rows of a large window would take minutes.
#define EACH_ROW _Pragma("unroll 1") for (int dy = 0; dy < ROWS; dy++)
#endif
#define EACH_COLUMN EACH_TAP for (int dx = 0; dx < COLUMNS; dx++)

#if WIDENS
// Sums of bytes have 16 bits: in the lanes of a CPU's vector, or in the two halves of a GPU's word.
#if LANES > 1
typedef Middles Sums;
#define IN_EACH_HALF(number) ((Sums)(number))
#else
typedef uint Sums;
#define IN_EACH_HALF(number) ((number) * (PAIRED ? 0x10001u : 1u))
#endif
#define BYTE_AT(sums, shift) ((sums) >> (shift) & IN_EACH_HALF(255))
#endif

#if defined(GAUSSIAN_BYTES)
// The weights are whole numbers, which come to 1 << SHIFT in all. Nothing is rounded until the end.

INLINE Sums down(PARAMETERS, const Place place) {
    Sums sum = 0;
    EACH_ROW sum += CONVERT(cell(place, dy, 0), Sums) * (Sums)(WEIGHTS_DOWN[dy]);
    return sum;
}

INLINE Values filter(PARAMETERS, const Place place) {
#if SHIFT < 16
    Sums sum = IN_EACH_HALF(1 << SHIFT >> 1);
    EACH_COLUMN sum += middle(place, ACROSS(dx)) * (Sums)(WEIGHTS_ACROSS[dx]);
    return CONVERT(BYTE_AT(sum, SHIFT), Values);
#else
    // The sum has 24 bits, so the columns' high bytes are also summed on their own. Though `sum` wraps round, taking
    // their part from it leaves the low bytes' part exactly.
    Sums sum = 0, of_high_bytes = 0;
    EACH_COLUMN {
        const Sums column = middle(place, ACROSS(dx)), weight = (Sums)(WEIGHTS_ACROSS[dx]);
        sum += column * weight;
        of_high_bytes += BYTE_AT(column, 8) * weight;
    }
    const Sums of_low_bytes = sum - (of_high_bytes << 8);
    return CONVERT(BYTE_AT(of_high_bytes + BYTE_AT(of_low_bytes, 8) + IN_EACH_HALF(128), 8), Values);
#endif
}

#elif defined(BOX_BYTES)
// For at most 256 taps, whose sum OpenCV divides by a multiplication.

INLINE Sums down(PARAMETERS, const Place place) {
    Sums sum = 0;
    EACH_ROW sum += CONVERT(cell(place, dy, 0), Sums);
    return sum;
}

INLINE Values filter(PARAMETERS, const Place place) {
    Sums sum = IN_EACH_HALF(ROUNDING);
    EACH_COLUMN sum += middle(place, ACROSS(dx));
#if LANES > 1
    // With a RECIPROCAL of 16 bits, a CPU has one instruction for the high half of the product.
    LANES_OF(uint, Words);
    return CONVERT(CONVERT(CONVERT(sum, Words) * (uint)RECIPROCAL >> 16, Sums) >> (SHIFT - 16), Values);
#else
    return (sum & 0xffff) * RECIPROCAL >> SHIFT | (PAIRED ? (sum >> 16) * RECIPROCAL >> SHIFT << 16 : 0);
#endif
}

#elif defined(WEIGHTED) && SEPARABLE
// Floats are summed in the order of their taps, so that every device gives the same bits.

INLINE Values down(PARAMETERS, const Place place) {
    Values sum = 0;
    IN_ORDER EACH_ROW sum += cell(place, dy, 0) * WEIGHTS_DOWN[dy];
    return sum;
}

INLINE Values filter(PARAMETERS, const Place place) {
    Values sum = 0;
    IN_ORDER EACH_COLUMN sum += middle(place, ACROSS(dx)) * WEIGHTS_ACROSS[dx];
    return sum;
}

#elif defined(WEIGHTED)

INLINE Values filter(PARAMETERS, const Place place) {
    Values sum = 0;
    IN_ORDER EACH_ROW {
        IN_ORDER EACH_COLUMN sum += cell(place, dy, ACROSS(dx)) * WEIGHTS[dy * COLUMNS + dx];
    }
    return sum;
}

#elif defined(EXTREME)
// EXTREME is MIN or MAX, and any value beats OUTSIDE.

INLINE Values extreme(const Values a, const Values b) { return EXTREME(a, b); }

#if SEPARABLE
INLINE Values down(PARAMETERS, const Place place) {
    Values best = cell(place, 0, 0);
    EACH_TAP for (int dy = 1; dy < ROWS; dy++) best = extreme(best, cell(place, dy, 0));
    return best;
}

INLINE Values filter(PARAMETERS, const Place place) {
    Values best = middle(place, ACROSS(0));
    EACH_TAP for (int dx = 1; dx < COLUMNS; dx++) best = extreme(best, middle(place, ACROSS(dx)));
    return best;
}
#else
// Where each row of the shape starts and stops.
__constant uchar runs[2 * ROWS] = {RUNS};

INLINE Values filter(PARAMETERS, const Place place) {
    Values best = 0;
    EACH_ROW {
        // Each run is taken on its own, so that a GPU can share it among the windows that have it.
        Values of_run = cell(place, dy, ACROSS(runs[2 * dy]));
        EACH_TAP for (int dx = runs[2 * dy] + 1; dx < runs[2 * dy + 1]; dx++)
            of_run = extreme(of_run, cell(place, dy, ACROSS(dx)));
        best = dy ? extreme(best, of_run) : of_run;
    }
    return best;
}
#endif

#elif defined(EXCHANGES)
// The median, by a sorting network. The compiler drops the minima and maxima that do not lead to the middle.

#define EXCHANGE(a, b)                               \
    {                                                \
        const Values low = MIN(taps[a], taps[b]);    \
        taps[b] = MAX(taps[a], taps[b]);             \
        taps[a] = low;                               \
    }

INLINE Values filter(PARAMETERS, const Place place) {
    Values taps[ROWS * COLUMNS];
    EACH_ROW EACH_COLUMN taps[dy * COLUMNS + dx] = cell(place, dy, ACROSS(dx));
    EXCHANGES
    return taps[ROWS * COLUMNS / 2];
}

#elif defined(MEDIAN_BYTES)
// The median, a bit at a time: a bit is set if at most half of the taps lie below the number that has it.

#if LANES > 1 && ROWS * COLUMNS < 256
typedef Cells Counts;
#else
LANES_OF(ushort, Counts);
#endif

INLINE Values filter(PARAMETERS, const Place place) {
    Values median = 0;
#pragma unroll 1
    for (int bit = 128; bit; bit >>= 1) {
        const Values trial = median | (Values)((Cell)bit);
        Counts below = 0;
        EACH_ROW {
            Values in_row = 0;
#pragma unroll
            for (int dx = 0; dx < COLUMNS; dx++)
                in_row += ONE_IF(cell(place, dy, ACROSS(dx)) < trial, Values);
            below += CONVERT(in_row, Counts);
        }
        median += ONE_IF(below <= (Counts)(ROWS * COLUMNS / 2), Values) * (Values)((Cell)bit);
    }
    return median;
}

#endif
