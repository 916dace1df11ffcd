// Pictures as planes of rows, in which up to four CHANNELS lie side by side. clflow/stages/planes.py defines:
//
//   PLANE(number)       the indices of a plane, on all the axes before H
//   READ(plane, y, i)   element i of a row of the input X, where i = x * CHANNELS + channel; and WRITE, for Y
//   READ_16, WRITE_16   the same for sixteen elements, on a CPU
//   READ_AT, WRITE_AT   an element's address, if X_AT or Y_AT says that the tensor is plain memory

typedef struct {
    idx at[PLANE_AXES + 1];
} Plane;

#define REFLECT 1
#define SYMMETRIC 2
#define EDGE 3
#define CONSTANT 4

// The position that stands in for one outside an axis, or -1 if the border is constant.
INLINE idx bordered(const idx at, const idx size, const int border) {
    if ((uidx)at < (uidx)size)
        return at;
    if (border == CONSTANT)
        return -1;
    if (border == EDGE || size == 1)
        return at < 0 ? 0 : size - 1;
    const idx repeated = border == SYMMETRIC, period = 2 * (size - 1 + repeated);
    idx place = at < 0 ? -at - repeated : at;
    if (place >= period)
        place %= period;
    return place < size ? place : period - repeated - place;
}
