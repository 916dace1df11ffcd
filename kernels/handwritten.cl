// What every hand-written kernel starts with. One launch serves a whole list, and a kernel sees only its own item:
//
//     __kernel void brighten(KERNEL_PARAMETERS) {
//         READ_RECORD;
//         if (WORK_ITEM < COUNT)
//             RESULT[WORK_ITEM] = add_sat(PIXELS[WORK_ITEM], AMOUNT);
//     }
//
// The compiler defines each name that the stage gave (see clflow/ir/handwritten.py):
//
//   a number                   its value for this item
//   a tensor, scratch, table   a pointer to this item's elements, in C order. A tensor is aligned only to its element.
//   a fused input              NAME(i, j, ...), the element at that index, which must lie in the box that was asked for
//   a fused output             NAME(i, j, ..., value), which stores the value, or drops it if nothing needs it
//   either, with `vectors`     NAME_16(...), the same for 16 neighbours, which must all lie inside the last axis
//   either, if it is plain     NAME_AT(i, j, ...), a pointer along the last axis, good only inside the box. Test for it
//                              with #ifdef: it exists where no arithmetic was fused in, and that axis is dense.
//   any of these but a number  NAME_TYPE, its element's type. Floats of under 32 bits travel as unsigned bits.
//
// A function that uses those names takes PARAMETERS first, and is called with ARGUMENTS.

// These count from 0 for each item of a list, as get_group_id and get_global_id do not.
#define WORK_GROUP ((idx)(get_group_id(0) - FIRST_GROUP))
#define WORK_ITEM (WORK_GROUP * (idx)get_local_size(0) + (idx)get_local_id(0))
