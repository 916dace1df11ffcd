// Makes the tables of all the resized axes of a run, with one work-item for each column. It follows taps.cl.
//
// EACH_AXIS repeats its argument for the number of each axis, and EACH_METHOD for each method that they have. So only
// the code of those methods is built, each with its own constants.

#define FACT(axis, name) (int)AXIS##axis##_##name
#define TAKE_IF_REACHED(axis)                                                                    \
    if (item >= FACT(axis, FIRST))                                                               \
        own = (int8)(FACT(axis, FIRST), FACT(axis, START), FACT(axis, METHOD), FACT(axis, SIZE), \
                     FACT(axis, COUNT), FACT(axis, TAPS), FACT(axis, BITS), FACT(axis, FLAGS));
#define MAKE_IF_OWN(method)                 \
    if (item < COLUMNS && own.s2 == method) \
        axis_column(TABLES + own.s1 + at, at, method, own.s3, own.s4, own.s4, own.s5, own.s6, own.s7);

__kernel void axis_tables(KERNEL_PARAMETERS) {
    READ_RECORD;
    const idx item = WORK_ITEM;
    int8 own = 0;
    EACH_AXIS(TAKE_IF_REACHED)
    const int at = (int)item - own.s0;
    EACH_METHOD(MAKE_IF_OWN)
}
