// CPU, for resizes whose rows share rows of the source: one work-item makes a strip of a band of rows.
//
// A line is a row of the source, resized across. Each row of the result mixes TAPS of them, and the work-item keeps
// that many in the cache, so it makes each only once. `make_row` makes line `y` in `slots.s0` if it `fills`, and
// otherwise row `y` from the lines in `slots`.

#define EACH_TAP(tap) _Pragma("unroll") for (int tap = 0; tap < TAPS; tap++)

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
void lines(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local ELEMENT staged[TAPS * SLOT_SIZE] __attribute__((aligned(64)));
    const idx piece = (idx)(get_group_id(0) - FIRST_GROUP), top = band_start(ARGUMENTS, piece);
    const idx start = piece_start(ARGUMENTS, piece), stop = MIN(start + PIECE_LENGTH, ROW_LENGTH);
    idx held[TAPS];
    EACH_TAP(slot) held[slot] = -1;

    for (idx y = top; y < MIN(top + BAND_HEIGHT, HEIGHT); y++) {
        idx wanted[TAPS];
        int slots[4] = {0, 0, 0, 0};
        const int count = lines_of(ARGUMENTS, piece, y, wanted);
#pragma unroll 1
        for (int tap = 0; tap < count; tap++) {
            int found = -1, spare = 0;
            EACH_TAP(slot) {
                bool is_wanted = false;
                EACH_TAP(other) is_wanted |= held[slot] == wanted[other];
                spare = is_wanted ? spare : slot;
                found = held[slot] == wanted[tap] ? slot : found;
            }
            slots[tap] = found < 0 ? spare : found;
            if (found < 0) {
                held[spare] = wanted[tap];
                make_row(ARGUMENTS, piece, wanted[tap], true, staged, (int4)(spare), start, stop, start, stop);
            }
        }
        const int4 mixed = (int4)(slots[0], slots[1], slots[2], slots[3]);
        make_row(ARGUMENTS, piece, y, false, staged, mixed, start, stop, start, stop);
    }
}
