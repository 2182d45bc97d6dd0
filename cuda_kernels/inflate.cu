// Decompress tiles that are zlib streams (RFC 1950 and 1951), and put them together. Constant: PIXEL (the type).
//
// A group takes a tile. Its first thread decodes, and then all add up the checksum. A tile is refused unless it has
// exactly its size and its checksum, and no damage makes a thread leave its own stream or tile.

#define QUICK_BITS 10  // codes up to this length take one look into a table
#define LITERALS 288
#define DISTANCES 32
#define END_OF_BLOCK 256
#define AT_ONCE 6
#define ADLER 65521

typedef struct {
    GLOBAL const u8* bytes;
    int at, size;  // past the size it reads zeros
    u64 bits;
    int count;
} Reader;

// A canonical Huffman code. An entry of `quick` is `symbol << 4 | length`, or 0 for a longer code.
typedef struct {
    u16 quick[1 << QUICK_BITS], counts[16], symbols[LITERALS];
} Code;

// Leave at least 32 bits in the reader.
FUNCTION void fill(Reader* reader) {
    if (reader->count >= 32) return;
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (reader->at + i < reader->size) word |= (u32)reader->bytes[reader->at + i] << 8 * i;
    reader->bits |= (u64)word << reader->count;
    reader->at += 4, reader->count += 32;
}

FUNCTION int take(Reader* reader, int count) {
    fill(reader);
    const int value = reader->bits & ((1u << count) - 1);
    reader->bits >>= count, reader->count -= count;
    return value;
}

// Make a code from the length of each symbol's. False if they are too many to be one.
FUNCTION bool make_code(LOCAL Code* code, LOCAL const u8* lengths, int symbols) {
    int next[16], places[16];
    for (int length = 0; length < 16; length++) code->counts[length] = 0;
    for (int symbol = 0; symbol < symbols; symbol++) code->counts[lengths[symbol]]++;
    for (int length = 1, first = 0, place = 0; length < 16; length++) {
        next[length] = first, places[length] = place;
        first += code->counts[length], place += code->counts[length];
        if (first > 1 << length) return false;
        first <<= 1;
    }
    for (int entry = 0; entry < 1 << QUICK_BITS; entry++) code->quick[entry] = 0;
    for (int symbol = 0; symbol < symbols; symbol++) {
        const int length = lengths[symbol];
        if (!length) continue;
        code->symbols[places[length]++] = symbol;
        if (length > QUICK_BITS) continue;
        int entry = 0;  // a code is stored from its highest bit
        for (int bit = 0; bit < length; bit++) entry |= (next[length] >> bit & 1) << (length - 1 - bit);
        for (next[length]++; entry < 1 << QUICK_BITS; entry += 1 << length) code->quick[entry] = symbol << 4 | length;
    }
    return true;
}

// The next symbol, or LITERALS if the bits are no code.
FUNCTION int take_symbol(Reader* reader, LOCAL const Code* code) {
    fill(reader);
    const int entry = code->quick[reader->bits & ((1 << QUICK_BITS) - 1)];
    if (entry) {
        reader->bits >>= entry & 15, reader->count -= entry & 15;
        return entry >> 4;
    }
    for (int length = 1, rank = 0, place = 0; length < 16; length++) {
        rank = 2 * rank + (reader->bits & 1);
        reader->bits >>= 1, reader->count--;
        if (rank < code->counts[length]) return code->symbols[place + rank];
        rank -= code->counts[length], place += code->counts[length];
    }
    return LITERALS;
}

// Make a block's two codes, which are fixed or else stored before its symbols.
FUNCTION bool take_codes(Reader* reader, bool is_fixed, LOCAL Code* codes, LOCAL u8* lengths) {
    const int literals = is_fixed ? LITERALS : take(reader, 5) + 257;
    const int distances = is_fixed ? DISTANCES : take(reader, 5) + 1, total = literals + distances;
    if (is_fixed) {
        for (int at = 0; at < total; at++) lengths[at] = at < 144 ? 8 : at < 256 ? 9 : at < 280 ? 7 : at < 288 ? 8 : 5;
    } else {
        const int listed = take(reader, 4) + 4;
        for (int at = 0; at < 19; at++) {  // in the order 16, 17, 18, 0, 8, 7, 9, 6, ...
            const int symbol = at < 3 ? 16 + at : at == 3 ? 0 : at % 2 ? 7 - (at - 5) / 2 : 8 + (at - 4) / 2;
            lengths[symbol] = at < listed ? take(reader, 3) : 0;
        }
        if (!make_code(codes, lengths, 19)) return false;
        for (int at = 0; at < total;) {
            const int symbol = take_symbol(reader, codes);
            if (symbol > 18 || (symbol == 16 && !at)) return false;
            const int length = symbol < 16 ? symbol : symbol == 16 ? lengths[at - 1] : 0;
            const int repeats = symbol < 16 ? 1 : symbol < 18 ? 3 + take(reader, symbol - 14) : 11 + take(reader, 7);
            if (at + repeats > total) return false;
            for (int i = 0; i < repeats; i++) lengths[at++] = length;
        }
    }
    return make_code(codes, lengths, literals) && make_code(codes + 1, lengths + literals, distances);
}

// Repeat the last `distance` bytes. Each load waits for the memory, so several are under way at once.
FUNCTION void copy_earlier(GLOBAL u8* to, int distance, int length) {
    for (int done = 0, from = 0; done < length; done += AT_ONCE) {
        u8 bytes[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, from = from + 1 < distance ? from + 1 : 0) bytes[i] = to[from - distance];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (done + i < length) to[done + i] = bytes[i];
    }
}

// Decode a block's symbols into a tile from `at` on. Returns where they end, or -1.
FUNCTION int take_symbols(Reader* reader, LOCAL const Code* codes, GLOBAL u8* tile, int at, int size) {
    for (int symbol; (symbol = take_symbol(reader, codes)) != END_OF_BLOCK;) {
        if (at == size || symbol > 285) return -1;
        if (symbol < END_OF_BLOCK) {
            tile[at++] = symbol;
            continue;
        }
        const int step = symbol - 257, more = step / 4 - 1;
        const int length = step < 8 ? 3 + step : step == 28 ? 258 : 3 + ((4 + step % 4) << more) + take(reader, more);
        const int far = take_symbol(reader, codes + 1), further = far / 2 - 1;
        if (far > 29) return -1;
        const int distance = far < 4 ? 1 + far : 1 + ((2 + far % 2) << further) + take(reader, further);
        if (distance > at || length > size - at) return -1;
        copy_earlier(tile + at, distance, length);
        at += length;
    }
    return at;
}

// Decode a stream. Returns the checksum that it states, or -1.
FUNCTION i64 take_stream(Reader* reader, LOCAL Code* codes, LOCAL u8* lengths, GLOBAL u8* tile, int size) {
    const int method = take(reader, 8), flags = take(reader, 8);
    if (method % 16 != 8 || method > 127 || flags & 32 || (method * 256 + flags) % 31) return -1;
    int at = 0;
    for (bool is_last = false; !is_last;) {
        is_last = take(reader, 1);
        const int kind = take(reader, 2);
        if (kind == 0) {
            take(reader, reader->count % 8);
            const int length = take(reader, 16);
            if (take(reader, 16) != 0xffff - length || length > size - at) return -1;
            for (int i = 0; i < length; i++) tile[at++] = take(reader, 8);
        } else {
            if (kind == 3 || !take_codes(reader, kind == 1, codes, lengths)) return -1;
            at = take_symbols(reader, codes, tile, at, size);
        }
        if (at < 0 || reader->at - reader->count / 8 > reader->size) return -1;
    }
    take(reader, reader->count % 8);
    i64 checksum = 0;
    for (int i = 0; i < 4; i++) checksum = checksum << 8 | take(reader, 8);
    return at == size && reader->at - reader->count / 8 <= reader->size ? checksum : -1;
}

// Tile i is `stored` from `ends[i]` up to `ends[i + 1]`, and has `size` bytes.
KERNEL inflate_tiles(GLOBAL const u8* RESTRICT stored, GLOBAL const i64* RESTRICT ends, int size, GLOBAL u8* tiles,
                     GLOBAL u8* RESTRICT decoded) {
    SHARED Code codes[2];
    SHARED u8 lengths[LITERALS + DISTANCES];
    SHARED u64 sums[THREADS][2];
    GLOBAL u8* tile = tiles + (i64)GROUP * size;
    i64 stated = -1;
    if (THREAD == 0) {
        Reader reader = {stored + ends[GROUP], 0, (int)(ends[GROUP + 1] - ends[GROUP]), 0, 0};
        stated = take_stream(&reader, codes, lengths, tile, size);
    }
    MEMORY_BARRIER();
    u64 plain = 0, weighted = 0;
    for (int at = THREAD; at < size; at += THREADS) plain += tile[at], weighted += (u64)tile[at] * (size - at);
    sums[THREAD][0] = plain, sums[THREAD][1] = weighted;
    BARRIER();
    if (THREAD == 0) {
        for (int other = 1; other < THREADS; other++) plain += sums[other][0], weighted += sums[other][1];
        decoded[GROUP] = stated == (i64)((weighted + size) % ADLER << 16 | (plain + 1) % ADLER);
    }
}

// Undo TIFF's horizontal predictor, with a thread for each sample of each row of `width` pixels.
KERNEL add_differences(GLOBAL PIXEL* tiles, int count, int width, int samples) {
    if (ITEM >= count) return;
    GLOBAL PIXEL* row = tiles + (i64)(ITEM / samples) * width * samples + ITEM % samples;
    PIXEL sum = 0;
    for (int x = 0; x < width; x++) row[x * samples] = sum += row[x * samples];
}

// Copy the window of `shape` at `start` in a grid of `counts` tiles.
KERNEL join_inflated(GLOBAL const PIXEL* RESTRICT tiles, Vec tile, Vec counts, Vec start, Vec shape, int samples,
                     GLOBAL PIXEL* RESTRICT pixels) {
    if (ITEM >= volume(shape)) return;
    const Vec at = plus(start, unravel(ITEM, shape));
    const i64 number = ravel(vec(at.z, at.y / tile.y, at.x / tile.x), counts);
    const i64 from = number * volume(tile) + ravel(vec(0, at.y % tile.y, at.x % tile.x), tile);
    for (int s = 0; s < samples; s++) pixels[(i64)ITEM * samples + s] = tiles[from * samples + s];
}
