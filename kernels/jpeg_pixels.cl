// Turns the components' planes into upright RGB. A work-item takes a tile of 4 by 4 pixels, as they are stored.
//
// PIXELS has whole tiles, so each of a tile's rows is three aligned words, however it is mirrored or transposed.

// The four samples along one axis from which a tile is made. `smooth` ones are its own two, and one on either side.
INLINE int4 sample_places(const int start, const int ratio, const bool smooth, const int last) {
    if (smooth)
        return clamp(start / 2 + (int4)(-1, 0, 1, 2), (int4)0, (int4)last);
    const int4 pixels = start + (int4)(0, 1, 2, 3);
    return ratio == 3 ? pixels / 3 : pixels >> ratio / 2;
}

INLINE int4 gathered(__global const uchar *row, const int4 places) {
    return (int4)(row[places.x], row[places.y], row[places.z], row[places.w]);
}

// libjpeg-turbo mixes the nearer and the farther sample 3 to 1 where a component is halved, and otherwise repeats it.
INLINE int16 upsampled(PARAMETERS, const int component, const int x, const int y) {
    __global const uchar *plane = PLANE(component);
    const idx pitch = PITCH(component);
    const bool full_x = MCU_WIDTH == 8 * BLOCKS_ACROSS(component), full_y = MCU_HEIGHT == 8 * BLOCKS_DOWN(component);
    if (full_x && full_y) {
#define ROW(row) convert_int4(*(__global const uchar4 *)(plane + (y + row) * pitch + x))
        return (int16)(ROW(0), ROW(1), ROW(2), ROW(3));
#undef ROW
    }
    const int ratio_x = (int)MCU_WIDTH / 8 / BLOCKS_ACROSS(component);
    const int ratio_y = (int)MCU_HEIGHT / 8 / BLOCKS_DOWN(component);
    const bool smooth_x = ratio_x == 2 && ratio_y <= 2 && WIDTH > 4, smooth_y = ratio_y == 2 && (full_x || smooth_x);
    const int4 columns = sample_places(x, ratio_x, smooth_x, ((int)WIDTH - 1) / 2);
    const int4 rows = sample_places(y, ratio_y, smooth_y, ((int)HEIGHT - 1) / 2);
    int16 tile = (int16)(gathered(plane + rows.x * pitch, columns), gathered(plane + rows.y * pitch, columns),
                         gathered(plane + rows.z * pitch, columns), gathered(plane + rows.w * pitch, columns));
    tile = smooth_y ? 3 * tile.s4567456789ab89ab + tile.s012389ab4567cdef : 4 * tile;
    tile = smooth_x ? 3 * tile.s1122556699aaddee + tile.s021346578a9bcedf : 4 * tile;
    // Halves are rounded up and down by turns, along the rows if those are mixed.
    const int4 even_odd = smooth_x && smooth_y ? (int4)(8, 7, 8, 7) : (int4)(4, 8, 4, 8);
    return (tile + (smooth_x ? even_odd.s0123012301230123 : even_odd.s0000111122223333)) >> 4;
}

INLINE int16 whole_byte(const int16 fixed) { return clamp(fixed >> 16, (int16)0, (int16)255); }

INLINE uint16 tile_colors(PARAMETERS, const int x, const int y) {
    int16 red = upsampled(ARGUMENTS, 0, x, y), green = red, blue = red;
    if (COMPONENTS > 1) {
        green = upsampled(ARGUMENTS, 1, x, y);
        blue = upsampled(ARGUMENTS, 2, x, y);
    }
    if (IS_YCBCR) {
        const int16 luma = red * 65536 + 32768, cb = green - 128, cr = blue - 128;
        red = whole_byte(luma + 91881 * cr);
        green = whole_byte(luma - 22554 * cb - 46802 * cr);
        blue = whole_byte(luma + 116130 * cb);
    }
    return as_uint16(red | green << 8 | blue << 16);
}

INLINE void store_pixels(__global uint *words, const uint4 colors) {
    words[0] = colors.x | colors.y << 24;
    words[1] = colors.y >> 8 | colors.z << 16;
    words[2] = colors.z >> 16 | colors.w << 8;
}

// Neighbouring work-items go down a band of BAND tiles first, so that they write runs in either orientation.
__kernel void jpeg_color(KERNEL_PARAMETERS) {
    READ_RECORD;
    const int column = (int)WORK_ITEM / BAND, per_band = BOX_TILES_ACROSS;
    const int row = column / per_band * BAND + (int)WORK_ITEM % BAND;
    if (row >= BOX_TILES_DOWN)
        return;
    int2 tile = (int2)((int)BOX_TILE_LEFT + column % per_band, (int)BOX_TILE_TOP + row);
    int2 tiles = ((int2)((int)WIDTH, (int)HEIGHT) + 3) / 4;
    uint16 colors = tile_colors(ARGUMENTS, 4 * tile.x, 4 * tile.y);
    if (FLIP_X) {
        colors = colors.s32107654ba98fedc;
        tile.x = tiles.x - 1 - tile.x;
    }
    if (FLIP_Y) {
        colors = colors.scdef89ab45670123;
        tile.y = tiles.y - 1 - tile.y;
    }
    if (TRANSPOSE) {
        colors = colors.s048c159d26ae37bf;
        tile = tile.yx;
        tiles = tiles.yx;
    }
    const idx pitch = 3 * tiles.x;
    __global uint *corner = (__global uint *)PIXELS + 4 * tile.y * pitch + 3 * tile.x;
    store_pixels(corner, colors.s0123);
    store_pixels(corner + pitch, colors.s4567);
    store_pixels(corner + 2 * pitch, colors.s89ab);
    store_pixels(corner + 3 * pitch, colors.scdef);
}
