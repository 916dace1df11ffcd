// For kernels that a GPU runs in work-groups of GROUP items, and a CPU in groups of one.
//
// One item has nothing to wait for and nobody to race with, and barriers and atomics would only slow it.

#if GROUP > 1
#define ITEM ((int)get_local_id(0))
#define WAIT_FOR_GROUP barrier(CLK_LOCAL_MEM_FENCE)
#define COUNT_ONE(counter) atomic_inc(counter)
#define SET_BITS(word, bits) atomic_or(word, bits)
#define GROUP_KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
#else
#define ITEM 0
#define WAIT_FOR_GROUP
#define COUNT_ONE(counter) (*(counter))++
#define SET_BITS(word, bits) *(word) |= (bits)
#define GROUP_KERNEL __kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
#endif

#define SHARED_LOOP(i, count) for (int i = ITEM; i < (count); i += GROUP)
