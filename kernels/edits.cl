// Runs a list of edits, such as a blend, a lookup or a warp, on 8-bit pictures with Pillow's arithmetic. The list is
// data, so each item of a batch has its own, and an edit that was not drawn costs nothing. See stages/chance/edits.py.
//
// One work-group takes a picture through all its steps. A barrier is then enough between a histogram and its use, and
// on a CPU the picture stays in one core's cache. The edits themselves are in edit_colors.cl, edit_filters.cl and
// edit_warps.cl.

// The words of a step. CONSTANT is a warp's fill, or a blur's radii.
enum { KIND, VALUE, CONSTANT, MATRIX, WORDS = MATRIX + 6 };

// Not a GROUP_KERNEL, whose hint would keep a CPU's compiler from turning the loops into vectors.
__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void edit(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local long steps[STEPS][WORDS];
    __local ulong sums[GROUP];
    __local uint table[3 * 256];
    // The steps that this item drew, and last their number. PoCL 7 miscompiles a loop that skips the others as it goes.
    __local int drawn[STEPS + 1];
    if (ITEM == 0) {
        WRITE_STEPS(steps);
        int found = 0;
        for (int step = 0; step < STEPS; step++) {
            drawn[found] = step;
            found += steps[step][KIND] != NONE;
        }
        drawn[STEPS] = found;
    }
    SYNC;

    const int height = HEIGHT, width = WIDTH;
    const idx count = (idx)height * width;
    __global const uint *from = SOURCE + WORK_GROUP * SOURCE_HEIGHT * SOURCE_WIDTH;
    __global uint *const result = RESULT + WORK_GROUP * count, *const spare = SPARE + WORK_GROUP * SPARE_LENGTH;
    __global uint *const work = WORK + WORK_GROUP * WORK_LENGTH;

    const int turns = drawn[STEPS];
    if (!turns)
        EACH(at, count)
            result[at] = from[at];

    for (int turn = 0; turn < turns; turn++) {
        const int step = drawn[turn], kind = (int)steps[step][KIND];
        // The steps write the two buffers in turn, so that the last one writes the result.
        __global uint *const to = (turns - turn) & 1 ? result : spare;
        const long value = steps[step][VALUE];
        const uint constant_word = (uint)steps[step][CONSTANT];
        const bool truncates = TRUNCATING_STEPS >> step & 1;
        const float factor = as_float((uint)value), bias = truncates ? 0.0f : 0.5f;
#define IS(edit) (USES(edit) && kind == edit)
        if (IS(BRIGHTNESS) || IS(CONTRAST) || IS(SATURATION))
            blend_with_gray(from, to, count, IS(SATURATION), IS(CONTRAST) ? mean_gray(from, count, sums) : 0, factor,
                            bias);
        else if (IS(HUE))
            turn_hue(from, to, count, (int)value);
        else if (IS(POSTERIZE) || IS(SOLARIZE) || IS(SOLARIZE_ADD))
            change_levels(from, to, count, IS(POSTERIZE) ? (int)value : 8, IS(SOLARIZE) ? (int)value : 256,
                          IS(SOLARIZE_ADD) ? (int)value : 0);
        else if (IS(AUTOCONTRAST) || IS(EQUALIZE))
            spread_levels(from, to, count, IS(EQUALIZE), truncates, table);
        else if (IS(SHARPNESS))
            sharpen(from, to, height, width, factor, bias);
        else if (IS(GAUSSIAN))
            gaussian_blur(from, to, height, width, factor, constant_word >> 16, constant_word & 0xFFFF,
                          (__global float *)work, (__local float *)table);
        else if (IS(BOX_BLURS))
            box_blurs(from, to, height, width, (int)(value >> 32), (uint)value, work);
#if USES(NEAREST) || USES(LINEAR) || USES(CUBIC)
        else {
#define ENTRY(at) as_double(steps[step][MATRIX + at])
            const Warp warp = {
                ENTRY(0), ENTRY(1), ENTRY(2), ENTRY(3), ENTRY(4), ENTRY(5),
                SOURCE_HEIGHT, SOURCE_WIDTH, height, width, constant_word,
            };
            if (IS(NEAREST))
                warp_nearest(from, to, &warp, (__global int *)work);
            else if (IS(LINEAR))
                warp_smoothly(from, to, &warp, false);
            else if (IS(CUBIC))
                warp_smoothly(from, to, &warp, true);
        }
#endif
        SYNC;
        from = to;
    }
}
