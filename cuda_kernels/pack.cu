// Cut a block of labels into tiles, and compress each as a Zstandard frame (RFC 8878) that the host only writes.
//
// A general compressor searches for matches. In labels they are known: a pixel nearly always repeats the one above it,
// the one before it, or one a little to the right above. The entropy tables are fixed; pipeline/backends/gpu/zstd.py
// makes them. Constants: LABEL (the type), BLOCK (labels in a block), ROOM (its most bytes), ACCURACY, CODES,
// HEADER_BYTES. The encoder takes each four bytes as one label, even if they hold several.

#define REACH (sizeof(LABEL) == 4 ? 8 : 0)  // how far to the right, in the row above, a label is looked for
#define MOST_WEIGHTS 128  // that describe a Huffman code without being compressed themselves

// A bit stream, in the variables `bits`, `held`, `out` and `at`. The decoder reads it from its end.
#define PUSH(value, width) bits |= (u64)(value) << held, held += (width)
#define FLUSH() for (; held >= 8; held -= 8, bits >>= 8) out[at++] = (u8)bits

// The three `totals` start as 0. They get the count of labels that are not 0, the sum of all, and the highest.
KERNEL tally_labels(GLOBAL const LABEL* RESTRICT labels, Vec labels_shape, GLOBAL u64* totals) {
    u64 count = 0, sum = 0, highest = 0;
    for (int at = ITEM; at < volume(labels_shape); at += GROUPS * THREADS)
        count += labels[at] != 0, sum += labels[at], highest = max(highest, (u64)labels[at]);
    ATOMIC_ADD64(&totals[0], count), ATOMIC_ADD64(&totals[1], sum), ATOMIC_MAX64(&totals[2], highest);
}

// Take every `step`th label, and lay them out tile after tile from `first`. Past the labels' end a tile holds 0.
KERNEL cut_tiles(GLOBAL const LABEL* RESTRICT labels, Vec labels_shape, Vec step, Vec tile, Vec tiles,
                 GLOBAL LABEL* RESTRICT out, int first) {
    if (ITEM >= volume(tiles) * volume(tile)) return;
    const Vec which = unravel(ITEM / volume(tile), tiles), inner = unravel(ITEM % volume(tile), tile);
    const Vec at = vec((which.z * tile.z + inner.z) * step.z, (which.y * tile.y + inner.y) * step.y,
                       (which.x * tile.x + inner.x) * step.x);
    out[first + ITEM] = contains(labels_shape, at) ? labels[ravel(at, labels_shape)] : 0;
}

typedef struct {
    int first, size, row, plane;  // of its tile: where it lies, its labels, and the strides of y and z
    int start;                    // of the block in its tile
} Block;

FUNCTION int put(GLOBAL u8* out, int at, u64 value, int bytes) {
    for (int byte = 0; byte < bytes; byte++) out[at + byte] = (u8)(value >> 8 * byte);
    return at + bytes;
}

// How far back an equal label lies, or 0.
FUNCTION int find_match(GLOBAL const u32* labels, int p, Block block) {
    const u32 label = labels[p];
    if (p >= block.row && labels[p - block.row] == label) return block.row;
    if (p && labels[p - 1] == label) return 1;
    if (p >= block.plane && labels[p - block.plane] == label) return block.plane;
    for (int back = block.row - 1; p >= block.row && back >= max(block.row - REACH, 1); back--)
        if (labels[p - back] == label) return back;
    return 0;
}

// Write a block's literals, which lie before `end` from the last to the first. Where no label is above a low `highest`,
// their bytes get a Huffman code: the lowest values take `width` bits, and the others one less.
FUNCTION int write_literals(GLOBAL const u64* end, int count, u64 highest, GLOBAL u8* out, int at) {
    const int head = at, values = (int)max(min(highest, (u64)255), (u64)1) + 1, width = 32 - LEADING_ZEROS(values - 1);
    // Past the header, the code takes a byte and its weights. The streams take 6 for their sizes, and 4 for their ends.
    if (highest > MOST_WEIGHTS || count * (8 - width) / 2 <= 12 + values / 2) {
        at = put(out, at, 0xc | 4 * count << 4, 3);
        for (int n = 1; n <= count; n++) at = put(out, at, end[-n], 4);
        return at;
    }
    const int longs = 2 * values - (1 << width);
    at = put(out, at + 4, 126 + values, 1);
    for (int value = 0; value < values - 1; value += 2)  // the last value's weight is left out
        out[at++] = (value < longs ? 1 : 2) * (value + 2 < values ? 0x11 : 0x10);
    const int sizes_at = at;
    at += 6;
    for (int stream = 0; stream < 4; stream++) {
        const int start = at;
        u64 bits = 0;
        int held = 0;
        for (int byte = (stream + 1) * count - 1; byte >= stream * count; byte--) {
            const int value = end[-1 - byte / 4] >> 8 * (byte % 4) & 255;
            PUSH(value < longs ? value : value - longs / 2, width - (value >= longs));
            FLUSH();
        }
        PUSH(1, 8);
        FLUSH();
        if (stream < 3) put(out, sizes_at + 2 * stream, at - start, 2);
    }
    put(out, head, 0xa | 4 * count << 4 | (u64)(at - head - 4) << 18, 4);
    return at;
}

// The last sequence comes first. The tables are for the lengths of literals, the offsets, and the lengths of matches.
FUNCTION int write_sequences(GLOBAL const u64* sequences, int count, GLOBAL const int* transitions,
                             GLOBAL const int* lengths, GLOBAL u8* out, int at) {
    u64 bits = 0;
    int held = 0, state[3] = {0, 0, 0};
    for (int n = count - 1; n >= 0; n--) {
        const int literals = lengths[sequences[n] & 0xffff], match = lengths[BLOCK + 1 + (sequences[n] >> 16 & 0xffff)];
        const u32 offset = sequences[n] >> 32;
        const int code[3] = {literals >> 24, 31 - LEADING_ZEROS(offset), match >> 24};
#pragma unroll
        for (int order = 1; order <= 3; order++) {
            const int kind = order % 3, step = transitions[((kind * CODES + code[kind]) << ACCURACY) + state[kind]];
            state[kind] = step >> 16;
            if (n < count - 1) PUSH(step & 255, step >> 8 & 255);
        }
        PUSH(literals & 0xffff, literals >> 16 & 255);
        FLUSH();
        PUSH(match & 0xffff, match >> 16 & 255);
        PUSH(offset - (1u << code[1]), code[1]);
        FLUSH();
    }
    PUSH(state[2] | state[1] << ACCURACY | state[0] << 2 * ACCURACY | 1 << 3 * ACCURACY, 3 * ACCURACY + 8);
    FLUSH();
    return at;
}

// A thread for each block, in small groups, since no two take the same branches. `sizes` gets the block's bytes,
// negated if it brings no label but 0. A block's row of `sequences` also holds its literals, from the end.
KERNEL encode_blocks(GLOBAL const u32* RESTRICT tiles, GLOBAL const Block* RESTRICT blocks, int block_count,
                     GLOBAL const u8* RESTRICT header, GLOBAL const int* RESTRICT transitions,
                     GLOBAL const int* RESTRICT lengths, GLOBAL const u64* RESTRICT totals,
                     GLOBAL u64* RESTRICT sequences, GLOBAL u8* RESTRICT out, GLOBAL int* RESTRICT sizes) {
    if (ITEM >= block_count) return;
    const Block block = blocks[ITEM];
    GLOBAL const u32* labels = tiles + block.first;
    const int stop = min(block.start + BLOCK, block.size);
    sequences += (i64)ITEM * BLOCK, out += (i64)ITEM * ROOM;
    int head = 0;
    if (block.start == 0)  // the magic number, then a 2 MB window and a size of 4 bytes
        head = put(out, put(out, put(out, 0, 0xfd2fb528u, 4), 0x5880, 2), 4 * block.size, 4);

    // The decoder's last three offsets have short names. Those from earlier blocks are unknown here.
    int recent[3] = {0, 0, 0}, count = 0, literals = 0, all_literals = 0;
    u32 any = 0;
    for (int p = block.start; p < stop;) {
        const int back = find_match(labels, p, block), from = p++;
        if (!back) {
            sequences[BLOCK - ++all_literals] = labels[from], any |= labels[from], literals++;
            continue;
        }
        while (p < stop && labels[p] == labels[p - back]) p++;
        int offset = 1;
        if (back != recent[0] || !literals) {  // after no literals, the names move down by one
            offset = back == recent[1] ? 2 - !literals : back == recent[2] ? 3 - !literals : 4 * back + 3;
            if (back != recent[1]) recent[2] = recent[1];
            recent[1] = recent[0], recent[0] = back;
        }
        sequences[count++] = (u64)offset << 32 | (p - from) << 16 | literals;
        literals = 0;
    }

    int at = write_literals(sequences + BLOCK, all_literals, totals[2], out, head + 3);
    at = count < 128 ? put(out, at, count, 1) : put(out, at, ((count >> 8) + 128) | (count & 255) << 8, 2);
    if (count) {
        // A tile's first block has the tables if it has a match, which a repeat among its first labels assures.
        const bool repeat = block.start && (labels[0] == labels[1] || labels[1] == labels[2]);
        out[at++] = repeat ? 0xfc : 0xa8;
        for (int byte = 0; byte < HEADER_BYTES && !repeat; byte++) out[at++] = header[byte];
        at = write_sequences(sequences, count, transitions, lengths, out, at);
    }
    put(out, head, (stop == block.size) | 2 << 1 | (at - head - 3) << 3, 3);
    sizes[ITEM] = any ? at : -at;
}

// A group for each block. `ends` has one more entry than there are blocks.
KERNEL join_blocks(GLOBAL const u8* RESTRICT encoded, GLOBAL const int* RESTRICT ends, GLOBAL u8* RESTRICT joined) {
    for (int byte = THREAD; byte < ends[GROUP + 1] - ends[GROUP]; byte += THREADS)
        joined[ends[GROUP] + byte] = encoded[(i64)GROUP * ROOM + byte];
}
