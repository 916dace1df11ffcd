// Clears a buffer before a hand-written kernel adds to it. Each work-item clears SHARE elements.

__kernel void zero(KERNEL_PARAMETERS) {
    READ_RECORD;
    const idx first = WORK_ITEM * SHARE, stop = MIN(first + SHARE, LENGTH);
    for (idx at = first; at < stop; at++)
        BUFFER[at] = 0;
}
