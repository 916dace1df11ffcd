// Turns the scan into a plain stream of bits, by dropping each byte that follows 0xFF.
//
// A marker thus leaves one byte of 0xFF behind. INTERVAL_ENDS gets the position of that byte for each restart interval;
// a scan with no restart markers is one interval. A work-group takes a chunk of the file, and a work-item 16 bytes.

#define END_OF_IMAGE 0xD9
#define FIRST_RESTART 0xD0

typedef struct {
    uint words[4];
    // These have a bit for each of the 16 bytes. Any marker but a restart is a stop.
    uint kept, restarts, stops;
} Piece;

// The segments' arrays are not yet in use.
#define CHUNK_COUNTS SEGMENT_ARRAY(int4, 0)
#define PIECE_START (((int)SCAN_START & ~15) + (int)WORK_ITEM * 16)
#define BYTE_OF(piece, at) ((piece).words[(at) / 4] >> (at) % 4 * 8 & 255)

INLINE void read_piece(PARAMETERS, Piece *piece) {
    const int start = PIECE_START;
    const bool exists = start < FILE_LENGTH;
    const uint4 words = exists ? *(__global const uint4 *)(FILE + start) : (uint4)0;
    *piece = (Piece){{words.x, words.y, words.z, words.w}, 0, 0, 0};
    // These say whether the byte before, and the one before that, is the scan's and is 0xFF.
    bool escaped = exists && start > SCAN_START && FILE[start - 1] == 0xFF;
    bool filled = exists && start - 1 > SCAN_START && FILE[start - 2] == 0xFF;
#pragma unroll
    for (int at = 0; at < 16; at++) {
        const int byte = BYTE_OF(*piece, at);
        const bool inside = start + at >= SCAN_START && start + at < FILE_LENGTH;
        // More 0xFF may fill the gap before a marker. Before a stuffed zero, libjpeg-turbo reads it in two ways.
        const bool marker = inside && escaped && byte != 0xFF && (byte || filled);
        const bool restart = (byte & ~7) == FIRST_RESTART;
        piece->kept |= (inside && !escaped) << at;
        piece->restarts |= (marker && restart) << at;
        piece->stops |= (marker && !restart) << at;
        filled = escaped;
        escaped = inside && byte == 0xFF;
    }
}

INLINE int4 counts_of(const Piece *piece) {
    return (int4)(popcount(piece->kept), popcount(piece->restarts), popcount(piece->stops), 0);
}

__kernel void jpeg_count_bytes(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local int4 room[GROUP];
    Piece piece;
    read_piece(ARGUMENTS, &piece);
    group_prefix(counts_of(&piece), room);
    if (ME == 0)
        CHUNK_COUNTS[WORK_GROUP] = room[GROUP - 1];
}

__kernel void jpeg_unstuff(KERNEL_PARAMETERS) {
    READ_RECORD;
    __local int4 room[GROUP];
    int4 before = 0;
    for (int chunk = ME; chunk < WORK_GROUP; chunk += GROUP)
        before += CHUNK_COUNTS[chunk];
    group_prefix(before, room);
    before = room[GROUP - 1];
    Piece piece;
    read_piece(ARGUMENTS, &piece);
    before += group_prefix(counts_of(&piece), room);
    // What follows the first stop is no part of this picture.
    const uint first_stop = piece.stops & -piece.stops, ours = before.z ? 0 : 2 * first_stop - 1;

    int length = before.x;
#pragma unroll
    for (int at = 0; at < 16; at++)
        if ((piece.kept & ours) >> at & 1)
            ((__global uchar *)STREAM_WORDS)[length++ ^ 3] = BYTE_OF(piece, at);

    int interval = before.y;
    for (uint markers = (piece.restarts | first_stop) & ours; markers; markers &= markers - 1, interval++) {
        const uint earlier = (markers & -markers) - 1;
        const int marker = FILE[PIECE_START + popcount(earlier)];
        if (interval < INTERVALS)
            INTERVAL_ENDS[interval] = 8 * (before.x + popcount(piece.kept & earlier) - 1);
        if (interval < INTERVALS - 1 && marker != FIRST_RESTART + interval % 8)
            atomic_or(IRREGULAR, 1);
        if (interval >= INTERVALS - 1 && marker == END_OF_IMAGE)
            PICTURE->ended = true;
    }
}
