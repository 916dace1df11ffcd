// How a stencil's filter reaches the cells round an element, which a skeleton has put in its tile.
//
// A filter works on LANES neighbouring elements at once: one on a GPU, and several whole vectors on a CPU, where that
// hides the latency of each step. cell(place, dy, i) is in row dy of the window, i elements to the right.

#if defined(ON_CPU) && VECTORS && defined(__clang__) && !defined(__NV_CL_C_VERSION)
// OpenCL's own vectors end at 16 lanes, which for bytes is a quarter of a register.
#define LANES 64
#define LANES_OF(type, name) typedef type name __attribute__((ext_vector_type(LANES), aligned(1)))
#define CONVERT(value, type) __builtin_convertvector(value, type)
// A comparison of vectors gives -1 where it holds.
#define ONE_IF(condition, type) (-CONVERT(condition, type))
#else
#define LANES 1
#define LANES_OF(type, name) typedef type name
#define CONVERT(value, type) ((type)(value))
#define ONE_IF(condition, type) ((type)(condition))
#endif

// The second step lets macros among the arguments expand.
#define JOINED(a, b) PASTED(a, b)
#define PASTED(a, b) a##b

typedef X_TYPE Cell;
#if WIDENS
typedef ushort Middle;
#else
typedef Cell Middle;
#endif
LANES_OF(Cell, Cells);
LANES_OF(Middle, Middles);

#if UNROLLED
#define EACH_TAP _Pragma("unroll")
#else
#define EACH_TAP
#endif

// The elements that a window reaches to the left and to the right.
#define BEFORE (ANCHOR_X * CHANNELS)
#define AFTER ((COLUMNS - 1 - ANCHOR_X) * CHANNELS)

// An element of row `y`, which `bordered` gave, at any distance outside the picture.
INLINE Cell bordered_cell(PARAMETERS, const Plane plane, const idx y, const idx i) {
    const idx x = (i + BEFORE) / CHANNELS - ANCHOR_X, inside = bordered(x, WIDTH, BORDER);
    return y < 0 || inside < 0 ? (Cell)(OUTSIDE) : READ(plane, y, i + (inside - x) * CHANNELS);
}

#ifdef ON_CPU
#define PAIRED 0

typedef struct {
    const Cell *cells;
    const Middle *middles;
    // Where each row of the window starts in `cells`, which is a ring.
    const int *rows;
} Place;

typedef Cells Values;
INLINE Values cell(const Place place, const int dy, const int i) {
    return *(const Cells *)(place.cells + place.rows[dy] + i);
}
#define middle(place, i) (*(const Middles *)((place).middles + (i)))

#else
#define PAIRED (WIDENS & UNROLLED)

// The pointers are to the first of an item's elements, and this element is `lane` further on.
typedef struct {
    __local const Cell *cells;
    __local const Middle *middles;
    int lane;
} Place;

// A GPU has no arithmetic on less than 32 bits.
typedef VALUE Values;

// Element `i` is counted from an address that is a multiple of four elements. An item reads whole words, and once its
// loops are unrolled, the compiler shares each word among all the taps and all the elements that need it.
#define WORD(type, from, i) ((__local const type *)(from))[(i) >> 2]
#define HALF(pair, second) ((second) ? (pair).hi : (pair).lo)

#if PAIRED
// A value holds the elements i and i + 2 in its two halves, which halves the arithmetic. Middles are stored so too.

INLINE Values cell(const Place place, const int dy, const int offset) {
    const int i = place.lane + offset;
    const uint first = WORD(uint, place.cells + dy * PITCH, i), second = WORD(uint, place.cells + dy * PITCH, i + 2);
    return (i & 2 ? first >> 16 | second << 16 : first) >> (i & 1) * 8 & 0xff00ffu;
}

INLINE Values middle(const Place place, const int offset) {
    const int i = place.lane + offset;
    const uint first = HALF(WORD(uint2, place.middles, i), i & 1);
    const uint second = HALF(WORD(uint2, place.middles, i + 2), i & 1);
    return i & 2 ? first >> 16 | second << 16 : first;
}

#else

#define PICK(type, from, i)                                                                      \
    (!UNROLLED           ? (Values)(from)[i]                                                     \
     : sizeof(type) == 1 ? (Values)(type)(WORD(uint, from, i) >> ((i) & 3) * 8)                  \
     : sizeof(type) == 2 ? (Values)(type)(HALF(WORD(uint2, from, i), (i) & 2) >> ((i) & 1) * 16) \
                         : HALF(HALF(WORD(JOINED(VALUE, 4), from, i), (i) & 2), (i) & 1))

INLINE Values cell(const Place place, const int dy, const int i) {
    return PICK(Cell, place.cells + dy * PITCH, place.lane + i);
}
INLINE Values middle(const Place place, const int i) { return PICK(Middle, place.middles, place.lane + i); }

#endif
#endif
