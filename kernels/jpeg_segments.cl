// Finds the decoder's state at the start of every segment of the stream, so that all can be decoded at once.
//
// A decoder that starts from a wrong state soon falls into step with the true one. So each segment is first decoded
// as if an MCU began there, and then again, round after round, if it did not start as the one before it ended. Once
// none is left, all are right, since the first is. One kernel does that within each work-group's segments, and the
// next joins the groups.
//
// Where the bits repeat, as in a page's margins, a wrong decoder may stay wrong, and the truth would gain only one
// segment a round. So the state in which the first segment of such a run ends is carried over the whole run, by whole
// MCUs. That only proposes states: they are checked like any other.

// A round's barriers, and a look at one segment, take about as long as so many of a decoder's steps.
#define ROUND_COST 24
#define LOOK_COST 4

// A state is a position from a segment's start, a block in the tables' cycle, and a coefficient in that block.
#define STATE(offset, block, k) ((offset) * 1024 + (block) * 64 + (k))
#define STATE_OFFSET(state) ((state) >> 10)

typedef struct {
    int entry, exit;
    // The period with which all its bits repeat those before them, or 0.
    short period;
    // The bits after which its states seem to repeat: its last MCU, if that is whole periods, or else one period.
    short stride;
    // The round in which `exit` last changed.
    int changed;
} Segment;

#define SEGMENTS SEGMENT_ARRAY(Segment, 0)
// The terms of prefix sums, one for each segment. RUNS comes to hold how many that repeat lie just before it.
#define SUMS SEGMENT_ARRAY(int4, 1)
#define RUNS SEGMENT_ARRAY(int4, 2)
#define QUEUE SEGMENT_ARRAY(int, 3)

typedef struct {
    BitReader bits;
    // `table` is the one for the next symbol.
    int block, k, table, cycle, interval, interval_end;
} Decoder;

INLINE int stream_bits(PARAMETERS) { return PICTURE->sound && PICTURE->ended ? INTERVAL_ENDS[INTERVALS - 1] + 8 : 0; }

INLINE int segment_count(const int bits) { return (bits + SEGMENT_BITS - 1) / SEGMENT_BITS; }

INLINE void start_decoder(PARAMETERS, Decoder *decoder, const int start, const int state) {
    const int position = start + STATE_OFFSET(state);
    int low = 0, high = INTERVALS - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (INTERVAL_ENDS[middle] < position)
            low = middle + 1;
        else
            high = middle;
    }
    const int block = state >> 6 & 15, k = state & 63, table = 2 * COMPONENT_OF(block) + (k > 0);
    *decoder = (Decoder){{0}, block, k, table, PICTURE->cycle, low, INTERVAL_ENDS[low]};
    seek(&decoder->bits, STREAM_WORDS, position);
}

// The leap of a quick entry, or its first symbol if the block might end or `stop` come before the leap's last.
INLINE int next_step(const Decoder *decoder, const uint entry, const int stop) {
    const bool fits = decoder->k + SYMBOL_RUN(entry >> 16) % END_OF_BLOCK < 64;
    return (fits & (decoder->bits.position + QUICK_BITS <= stop)) ? entry >> 16 : entry & 0xFFFF;
}

// Gives whether the step ends its block.
INLINE bool take(PARAMETERS, Decoder *decoder, const int step) {
    // What does not depend on the step is worked out while that is still being looked up.
    const int block = decoder->block, following = block + 1 == decoder->cycle ? 0 : block + 1;
    const int own_ac = 2 * COMPONENT_OF(block) + 1, following_dc = 2 * COMPONENT_OF(following);
    const int k = decoder->k + SYMBOL_RUN(step);
    skip(&decoder->bits, SYMBOL_BITS(step));
    decoder->k = k < 64 ? k : 0;
    decoder->block = k < 64 ? block : following;
    decoder->table = k < 64 ? own_ac : following_dc;
    return k >= 64;
}

// An interval is padded with ones, and no code is all ones, so a symbol that starts in the padding overruns it.
INLINE bool has_overrun(const Decoder *decoder) { return decoder->bits.position > decoder->interval_end; }

INLINE void restart(PARAMETERS, Decoder *decoder) {
    seek(&decoder->bits, STREAM_WORDS, decoder->interval_end + 8);
    decoder->block = decoder->k = decoder->table = 0;
    decoder->interval = MIN(decoder->interval + 1, (int)INTERVALS - 1);
    decoder->interval_end = INTERVAL_ENDS[decoder->interval];
}

// So far back that no segment holds an MCU that started there.
#define NOWHERE (-SEGMENT_BITS - 1)

typedef struct {
    // The blocks that ended since the start or the last restart, and the length of the last whole MCU, if any.
    int blocks, restarted, stride;
} Walk;

// Passes the symbols that start before `stop`, from a state that counts from `start` to one that counts from `stop`.
// This loop is most of the decoder's time, and a branch costs as much as ten sums, so all rare cases share one.
// Those take twice as long, and so add two to `steps`.
INLINE int walk(PARAMETERS, __local const HuffmanTable *huffman, const int start, const int state, const int stop,
                Walk *done, int *steps) {
    Decoder decoder;
    start_decoder(ARGUMENTS, &decoder, start, state);
    *done = (Walk){0, false, 0};
    // Where the last MCU started, and the 32 bits there.
    int last_start = NOWHERE;
    uint last_window = 0;
    for (; (decoder.bits.position < stop) | has_overrun(&decoder); ++*steps) {
        const int position = decoder.bits.position, length = position - last_start;
        const uint window = peek(&decoder.bits), entry = quick_entry(huffman + decoder.table, window);
        const bool starts_mcu = !(decoder.k | decoder.block), repeats = starts_mcu & (window == last_window);
        int step = next_step(&decoder, entry, stop);
        done->stride = starts_mcu ? length : done->stride;
        if (!entry | repeats | has_overrun(&decoder)) {
            ++*steps;
            if (has_overrun(&decoder)) {
                if (decoder.interval == INTERVALS - 1)
                    break;
                restart(ARGUMENTS, &decoder);
                done->blocks = 0;
                done->restarted = true;
                last_start = NOWHERE;
                continue;
            }
            // If a short MCU repeats, as in a flat area, all its copies in the window are passed at once.
            if (repeats && length <= 32 && position + 32 <= stop) {
                const int copies = 32 / length;
                skip(&decoder.bits, copies * length);
                done->blocks += copies * decoder.cycle;
                last_start += copies * length;
                continue;
            }
            if (!entry)
                step = searched_symbol(huffman + decoder.table, decoder.k == 0, window, QUICK_BITS);
        }
        last_start = starts_mcu ? position : last_start;
        last_window = starts_mcu ? window : last_window;
        done->blocks += take(ARGUMENTS, &decoder, step);
    }
    return STATE(MAX(decoder.bits.position - stop, 0), decoder.block, decoder.k);
}

// The least distance, up to a segment's length, at which all the bits of the one at `words` came before; or 0.
INLINE int find_period(__global const uint *words) {
    const int length = SEGMENT_BITS / 32;
    // The word that is compared first. It stays where the last comparison failed, which rules out most others.
    int probe = 0;
    for (int back = 1; back <= length; back++) {
        const uint word = words[probe], high = words[probe - back], low = words[probe - back + 1];
        uint shifts = 0;
#pragma unroll
        for (int shift = 0; shift < 32; shift++)
            shifts |= (uint)(shifted_bits(high, low, shift) == word) << shift;
        while (shifts) {
            const int shift = 31 - clz(shifts);
            for (int alike = 1; shifted_bits(words[probe - back], words[probe - back + 1], shift) == words[probe];) {
                if (alike++ == length)
                    return 32 * back - shift;
                probe = (probe + 1) % length;
            }
            shifts ^= 1u << shift;
        }
    }
    return 0;
}

INLINE void decode_segment(PARAMETERS, __local const HuffmanTable *huffman, const int at, const int bits,
                           const int round, int *steps) {
    __global Segment *segment = SEGMENTS + at;
    const int start = at * SEGMENT_BITS;
    Walk done;
    const int exit = walk(ARGUMENTS, huffman, start, segment->entry, MIN(start + SEGMENT_BITS, bits), &done, steps);
    if (exit != segment->exit)
        segment->changed = round;
    segment->exit = exit;
    const bool measured = segment->period && !done.restarted && done.stride && done.stride <= SEGMENT_BITS;
    segment->stride = measured && done.stride % segment->period == 0 ? done.stride : segment->period;
    SUMS[at] = (int4)(done.blocks, 0, 0, done.restarted);
}

// The state that a segment should start in, for all that is known after the round before. Inside a run, a neighbour's
// exit counts only on `release`: until the run's leader is right, it would only keep every segment busy.
INLINE int proposed_entry(PARAMETERS, __local const HuffmanTable *huffman, const int at, const int round,
                          const bool release, int *steps) {
    const int run = RUNS[at].x, start = at * SEGMENT_BITS;
    __global const Segment *leader = SEGMENTS + at - run;
    if (run && leader->changed == round - 1) {
        const int ahead = (run - 1) * SEGMENT_BITS - STATE_OFFSET(leader->exit);
        const int back = ahead < 0 ? ahead : ahead % leader->stride;
        Walk unused;
        return walk(ARGUMENTS, huffman, start - back, leader->exit & 1023, start, &unused, steps);
    }
    return release || run < 2 ? SEGMENTS[at - 1].exit : SEGMENTS[at].entry;
}

typedef struct {
    int4 sums[GROUP];
    // The segments that this round must decode, and the steps along the longest chain of work so far.
    int queued, spent;
} Room;

// Makes rounds over the segments from `first` up to `last`, and gives whether they agree before the budget is spent.
// If `thorough`, runs are released whenever all else has settled; if not, their insides may still disagree.
INLINE bool settle(PARAMETERS, __local const HuffmanTable *huffman, __local Room *room, const int first, const int last,
                   const int bits, const bool thorough, const int budget) {
    for (int at = first + ME; at < last; at += GROUP) {
        SEGMENTS[at].changed = 0;
        RUNS[at] = SEGMENTS[at].period ? (int4)(1, 0, 0, 0) : (int4)(0, 0, 0, 1);
    }
    if (ME == 0)
        room->queued = room->spent = 0;
    prefix_sums(RUNS, first, last, room->sums);

    bool release = false, settled = false;
    for (int round = 1, spent = 0, queued = 0; !settled && spent < budget; round++) {
        int steps = ROUND_COST;
        for (int at = first + 1 + ME; at < last && spent + steps < budget; at += GROUP, steps += LOOK_COST) {
            const int entry = proposed_entry(ARGUMENTS, huffman, at, round, release, &steps);
            if (entry != SEGMENTS[at].entry) {
                SEGMENTS[at].entry = entry;
                QUEUE[first + atomic_inc(&room->queued) - queued] = at;
            }
        }
        SYNC();
        const int count = room->queued - queued;
        // A work-item always decodes its first, since the next kernel takes a group's exits to follow from its entries.
        for (int at = ME; at < count && (at == ME || spent + steps < budget); at += GROUP)
            decode_segment(ARGUMENTS, huffman, QUEUE[first + at], bits, round, &steps);
        atomic_max(&room->spent, spent + steps);
        SYNC();
        spent = room->spent;
        queued += count;
        settled = !count && (release || !thorough) && spent < budget;
        release = !count;
    }
    return settled;
}

__kernel void jpeg_settle_groups(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local HuffmanTable huffman[6];
    __local Room room;
    load_tables(huffman, PICTURE->huffman, 2 * COMPONENTS);
    const int bits = stream_bits(ARGUMENTS), first = WORK_GROUP * GROUP, at = WORK_ITEM;
    const int last = MAX(first, MIN(first + GROUP, segment_count(bits)));
    if (at < last) {
        int steps = 0;
        const int period = at && at < bits / SEGMENT_BITS ? find_period(STREAM_WORDS + at * (SEGMENT_BITS / 32)) : 0;
        const Segment guessed = {STATE(0, 0, 0), -1, period, 0, 0};
        SEGMENTS[at] = guessed;
        decode_segment(ARGUMENTS, huffman, at, bits, 0, &steps);
    }
    settle(ARGUMENTS, huffman, &room, first, last, bits, false, GROUP_BUDGET);
}

// Afterwards, SUMS has the blocks of its interval that end before each segment.
__kernel void jpeg_settle_picture(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local HuffmanTable huffman[6];
    __local Room room;
    load_tables(huffman, PICTURE->huffman, 2 * COMPONENTS);
    const int bits = stream_bits(ARGUMENTS), count = segment_count(bits);
    const int budget = PICTURE_BUDGET + count / GROUP * BUDGET_PER_GROUP;
    const bool settled = settle(ARGUMENTS, huffman, &room, 0, count, bits, true, budget);
    prefix_sums(SUMS, 0, count, room.sums);
    if (ME == 0)
        PICTURE->sound = settled && bits;
}
