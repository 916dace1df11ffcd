// Finds the decoder's state at the start of every segment of the stream, so that all can be decoded at once.
//
// A decoder that starts from a wrong state soon falls into step with the true one. So each segment is first decoded from
// a guess, and then again, round after round, wherever it did not start as the one before it ended. Once none is left,
// all are right, since the first is. One kernel does that within each work-group's segments, and the next joins them.
//
// Where the bits repeat, as in a page's margins, a wrong decoder may stay wrong, and the truth would gain only one
// segment a round. Two things help there. The guess looks for an MCU that is as long as the period. And the state in
// which the first segment of such a run ends is carried over the whole run, by whole MCUs. Both only propose states.

// The longest period that is looked for, and the longest in which an MCU is, in bits.
#define LONGEST_PERIOD 256
#define LONGEST_GUESS 96

// A state is a position from a segment's start, a block in the tables' cycle, and a coefficient in that block.
#define STATE(offset, block, k) ((offset) * 1024 + (block) * 64 + (k))

typedef struct {
    int entry, exit;
    // The period with which all its bits repeat those before them, or 0.
    short period;
    // The length of its last MCU, if that is a multiple of the period; or 0.
    short stride;
    // The round in which `exit` last changed.
    short changed;
    // Whether it is so unlikely to fall into step that it keeps its state until all others have settled.
    short held;
} Segment;

#define SEGMENTS ((__global Segment *)SEGMENT_WORDS)
#define SUMS ((__global int4 *)SUM_WORDS)
#define RUNS ((__global int4 *)RUN_WORDS)

typedef struct {
    BitReader bits;
    int block, k, cycle, interval, interval_end;
} Decoder;

INLINE int stream_bits(PARAMETERS) { return PICTURE->sound && PICTURE->ended ? INTERVAL_ENDS[INTERVALS - 1] + 8 : 0; }

INLINE int segment_count(const int bits) { return (bits + SEGMENT_BITS - 1) / SEGMENT_BITS; }

INLINE Decoder decoder_at(PARAMETERS, const int start, const int state) {
    const int position = start + (state >> 10);
    int low = 0, high = INTERVALS - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (INTERVAL_ENDS[middle] < position)
            low = middle + 1;
        else
            high = middle;
    }
    const Decoder decoder = {
        reader_at(STREAM_WORDS, position), state >> 6 & 15, state & 63, PICTURE->cycle, low, INTERVAL_ENDS[low]};
    return decoder;
}

INLINE int next_symbol(PARAMETERS, __local const HuffmanTable *huffman, const Decoder *decoder) {
    const bool is_dc = decoder->k == 0;
    return symbol_at(huffman + 2 * COMPONENT_OF(decoder->block) + !is_dc, is_dc, peek(&decoder->bits));
}

// An interval is padded with ones, and no code is all ones, so a symbol that starts in the padding overruns it.
INLINE bool overruns(const Decoder *decoder, const int symbol) {
    return decoder->bits.position + SYMBOL_BITS(symbol) > decoder->interval_end;
}

INLINE void restart(PARAMETERS, Decoder *decoder) {
    decoder->bits = reader_at(STREAM_WORDS, decoder->interval_end + 8);
    decoder->block = decoder->k = 0;
    decoder->interval = MIN(decoder->interval + 1, (int)INTERVALS - 1);
    decoder->interval_end = INTERVAL_ENDS[decoder->interval];
}

// Gives whether the symbol ends its block.
INLINE bool take(Decoder *decoder, const int symbol) {
    skip(&decoder->bits, SYMBOL_BITS(symbol));
    const int k = decoder->k + SYMBOL_RUN(symbol), following = decoder->block + 1 == decoder->cycle ? 0 : decoder->block + 1;
    decoder->k = k < 64 ? k : 0;
    decoder->block = k < 64 ? decoder->block : following;
    return k >= 64;
}

typedef struct {
    // From `stop`.
    int state;
    // The blocks that ended since the start or the last restart, and the length of the last whole MCU or 0.
    int blocks, restarted, stride;
} Walk;

// Decodes the symbols that start before `stop`, from a state that counts from `start`. It adds them to `symbols`.
INLINE Walk walk(PARAMETERS, __local const HuffmanTable *huffman, const int start, const int state, const int stop,
                 int *symbols) {
    Decoder decoder = decoder_at(ARGUMENTS, start, state);
    int blocks = 0, restarted = false, last_mcu = 0, mcu_before = 0;
    for (; decoder.bits.position < stop; ++*symbols) {
        const int symbol = next_symbol(ARGUMENTS, huffman, &decoder);
        if (overruns(&decoder, symbol)) {
            restart(ARGUMENTS, &decoder);
            blocks = 0;
            restarted = true;
            continue;
        }
        const bool ended = take(&decoder, symbol), whole = ended && decoder.block == 0;
        blocks += ended;
        mcu_before = whole ? last_mcu : mcu_before;
        last_mcu = whole ? decoder.bits.position : last_mcu;
    }
    const Walk done = {STATE(decoder.bits.position - stop, decoder.block, decoder.k), blocks, restarted,
                       mcu_before && !restarted ? last_mcu - mcu_before : 0};
    return done;
}

INLINE uint bits_at(PARAMETERS, const int position) {
    return shifted_bits(STREAM_WORDS[position >> 5], STREAM_WORDS[(position >> 5) + 1], position & 31);
}

// The least distance at which the 64 bits from `start` came before, or 0.
INLINE int find_period(PARAMETERS, const int start) {
    const uint first = bits_at(ARGUMENTS, start), second = bits_at(ARGUMENTS, start + 32);
    for (int back = 32; back <= LONGEST_PERIOD; back += 32) {
        const uint high = STREAM_WORDS[(start - back) / 32], low = STREAM_WORDS[(start - back) / 32 + 1];
#pragma unroll
        for (int shift = 31; shift >= 0; shift--)
            if (shifted_bits(high, low, shift) == first && bits_at(ARGUMENTS, start - back + shift + 32) == second)
                return back - shift;
    }
    return 0;
}

INLINE Segment guessed_segment(PARAMETERS, __local const HuffmanTable *huffman, const int start, const int bits,
                               int *symbols) {
    Segment segment = {STATE(0, 0, 0), -1, 0, 0, 0, false};
    const int period = start && start + SEGMENT_BITS <= bits ? find_period(ARGUMENTS, start) : 0;
    // Reading the whole segment at once also brings it into the cache.
    uint differing = 0;
#pragma unroll 8
    for (int at = start; at < start + SEGMENT_BITS; at += 32)
        differing |= bits_at(ARGUMENTS, at) ^ bits_at(ARGUMENTS, at - period);
    segment.period = differing ? 0 : period;
    for (int mcu = start - period; mcu < start && period <= LONGEST_GUESS && !segment.held; mcu++) {
        const Walk trial = walk(ARGUMENTS, huffman, mcu, STATE(0, 0, 0), mcu + period, symbols);
        segment.held = trial.state == STATE(0, 0, 0) && trial.blocks == PICTURE->cycle;
        if (segment.held)
            segment.entry = walk(ARGUMENTS, huffman, mcu, STATE(0, 0, 0), start, symbols).state;
    }
    return segment;
}

INLINE void decode_segment(PARAMETERS, __local const HuffmanTable *huffman, const int at, const int bits,
                           const int round, int *symbols) {
    __global Segment *segment = SEGMENTS + at;
    const int start = at * SEGMENT_BITS;
    const Walk done = walk(ARGUMENTS, huffman, start, segment->entry, MIN(start + SEGMENT_BITS, bits), symbols);
    if (done.state != segment->exit)
        segment->changed = round;
    segment->exit = done.state;
    segment->stride = segment->period && done.stride % segment->period == 0 ? done.stride : 0;
    SUMS[at] = (int4)(done.blocks, 0, 0, done.restarted);
}

// The state that a segment should start in, for all that is known after the round before.
INLINE int proposed_entry(PARAMETERS, __local const HuffmanTable *huffman, const int at, const int round,
                          const bool release, int *symbols) {
    const int run = RUNS[at].x, start = at * SEGMENT_BITS;
    __global const Segment *leader = SEGMENTS + at - run;
    if (run > 1 && leader->changed == round - 1 && leader->stride) {
        const int back = ((run - 1) * SEGMENT_BITS - (leader->exit >> 10)) % leader->stride;
        return walk(ARGUMENTS, huffman, start - back, leader->exit & 1023, start, symbols).state;
    }
    return release || !(SEGMENTS[at].held || run > 1) ? SEGMENTS[at - 1].exit : SEGMENTS[at].entry;
}

typedef struct {
    int4 sums[GROUP];
    // The segments that this round must decode, and the symbols along the longest chain of work so far.
    int queued, spent;
} Room;

// Makes rounds over the segments from `first` up to `last`, and gives whether they agree before the budget is spent.
// Held ones count only if `thorough`.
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
        int symbols = ROUND_COST;
        for (int at = first + 1 + ME; at < last; at += GROUP, symbols += LOOK_COST) {
            const int entry = proposed_entry(ARGUMENTS, huffman, at, round, release, &symbols);
            if (entry != SEGMENTS[at].entry) {
                SEGMENTS[at].entry = entry;
                QUEUE[first + atomic_inc(&room->queued) - queued] = at;
            }
        }
        SYNC();
        const int count = room->queued - queued;
        for (int at = ME; at < count; at += GROUP)
            decode_segment(ARGUMENTS, huffman, QUEUE[first + at], bits, round, &symbols);
        atomic_max(&room->spent, spent + symbols);
        SYNC();
        spent = room->spent;
        queued += count;
        settled = !count && (release || !thorough);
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
        int symbols = 0;
        SEGMENTS[at] = guessed_segment(ARGUMENTS, huffman, at * SEGMENT_BITS, bits, &symbols);
        decode_segment(ARGUMENTS, huffman, at, bits, 0, &symbols);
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
    const bool settled = settle(ARGUMENTS, huffman, &room, 0, count, bits, true, PICTURE_BUDGET);
    prefix_sums(SUMS, 0, count, room.sums);
    if (ME == 0)
        PICTURE->sound = settled && bits;
}
