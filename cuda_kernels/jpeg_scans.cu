// Decode the Huffman-coded scans of baseline JPEG tiles (ITU-T T.81) into coefficients. A group takes one tile.
//
// Each thread takes a span of the bits, though it cannot know where a code starts in it. It guesses, and reads on to
// the span's end. A wrong reading soon falls into step with the right one, so each thread starts again from where the
// thread before it ended, until no start changes. The first thread's start is right, and so then are all.
// Constants: COMPONENTS (1 or 3), and ACROSS and DOWN (the blocks of the first component in a unit of the scan).

#define LUMA_BLOCKS (ACROSS * DOWN)
#define UNIT_BLOCKS (LUMA_BLOCKS + COMPONENTS - 1)
#define TABLES (2 * COMPONENTS)
#define QUICK_BITS 10  // codes of up to this length are looked up at once
#define NO_CODE (17 << 8)
#define LEAST_SPAN 256

// Places in the stored bytes, as pipeline/algorithms/jpeg.py lists them.
typedef struct { int start, stop, quantizers[3], codes[6]; } Scan;

// The Huffman tables: of each component, the one for DC and then the one for AC.
typedef struct {
    u16 quick[TABLES][1 << QUICK_BITS];  // a code's length << 8 | its symbol, or 0 if it is longer
    int ends[TABLES][16];                // by length: the first 16 bits that are past its codes
    int firsts[TABLES][16];              // by length: the number of a code's symbol, less that code
    u8 symbols[TABLES][256];
} Codes;

// How a span's reading ended. `state` is the bits past the span << 9 | the block in its unit << 6 | the zigzag k.
typedef struct { int state, blocks, at, invalid; } Reading;

FUNCTION int component_of(int block) { return max(block - LUMA_BLOCKS + 1, 0); }

// The sum over the threads before this one. The last of `sums` is left with the total.
FUNCTION int sum_before(LOCAL int* sums, int own) {
    BARRIER();
    sums[THREAD] = own;
    for (int distance = 1; distance < THREADS; distance *= 2) {
        BARRIER();
        const int earlier = THREAD >= distance ? sums[THREAD - distance] : 0;
        BARRIER();
        sums[THREAD] += earlier;
    }
    BARRIER();
    return sums[THREAD] - own;
}

// Fill `ends` and `firsts` from a table's 16 counts. False if the table is not a valid one.
FUNCTION bool count_codes(LOCAL Codes* codes, int table, GLOBAL const u8* stored) {
    int code = 0, symbols = 0;
    bool valid = true;
    for (int n = 0; n < 16; n++, code *= 2) {
        codes->firsts[table][n] = symbols - code;
        code += stored[n], symbols += stored[n];
        if (code >= 2 << n) valid = false, code = 0;
        codes->ends[table][n] = code << (15 - n);
    }
    for (int s = 0; table % 2 == 0 && s < min(symbols, 256); s++) valid &= stored[16 + s] < 16;
    return valid;
}

// The code with which 16 bits start, as in `quick`, among those that are longer than `shorter` and at most `longest`.
FUNCTION int find_code(LOCAL const Codes* codes, int table, int bits, int shorter, int longest, int otherwise) {
    for (int n = shorter; n < longest; n++)
        if (bits < codes->ends[table][n])
            return (n + 1) << 8 | codes->symbols[table][(codes->firsts[table][n] + (bits >> (15 - n))) & 255];
    return otherwise;
}

// Read the codes that start before the bit `stop`, for at most `room` blocks. The tables repeat after `period` blocks.
// With `write`, the coefficients go to `out` in zigzag order, and DC as its difference.
FUNCTION Reading read_span(LOCAL const Codes* codes, GLOBAL const u32* words, int start, int stop, int state,
                           int period, int room, bool write, GLOBAL i16* out) {
    int at = start + (state >> 9), block = state >> 6 & 7, k = state & 63, blocks = 0, invalid = 0;
    while (at < stop && blocks < room) {
        const u32 bits = (u32)(((u64)words[at >> 5] << 32 | words[(at >> 5) + 1]) << (at & 31) >> 32);
        const int table = 2 * component_of(block) + (k > 0);
        int code = codes->quick[table][bits >> (32 - QUICK_BITS)];
        if (!code) code = find_code(codes, table, bits >> 16, QUICK_BITS, 16, NO_CODE);
        const int length = code >> 8, zeros = code >> 4 & 15, size = code & 15;
        k += size || !k || zeros == 15 ? zeros : 63;
        invalid |= code == NO_CODE || (size && k > 63);
        if (write && size && k < 64) {
            const int value = bits << length >> (32 - size);
            out[64 * blocks + k] = value >> (size - 1) ? value : value + 1 - (1 << size);
        }
        at += length + size;
        if (++k > 63) k = 0, blocks++, block = block + 1 == period ? 0 : block + 1;
    }
    const Reading reading = {(at - stop) * 512 | block << 6 | k, blocks, at, invalid};
    return reading;
}

// Copy a scan without the zero that follows each byte 255, as big-endian words. Returns its bits, or 0 at a marker.
FUNCTION int unstuff(GLOBAL const u8* stored, int size, GLOBAL u8* out, LOCAL int* sums, LOCAL int* marker) {
    const int each = (size + THREADS - 1) / THREADS, start = min(THREAD * each, size), stop = min(start + each, size);
    int kept = 0;
    for (int i = start; i < stop; i++) {
        kept += !i || stored[i - 1] != 255;
        if (stored[i] == 255 && stored[i + 1]) *marker = 1;
    }
    int at = sum_before(sums, kept);
    for (int i = start; i < stop; i++)
        if (!i || stored[i - 1] != 255) out[at++ ^ 3] = stored[i];
    MEMORY_BARRIER();
    return *marker ? 0 : 8 * sums[THREADS - 1];
}

// Turn one component's DC differences into values. False if one does not fit.
FUNCTION bool add_up_dc(GLOBAL i16* coefficients, int units, int component, LOCAL int* sums) {
    const int each = (units + THREADS - 1) / THREADS;
    const int start = min(THREAD * each, units), stop = min(start + each, units);
    const int first = component ? LUMA_BLOCKS + component - 1 : 0, last = LUMA_BLOCKS + component - 1;
    int dc = 0;
    bool fits = true;
    for (int unit = start; unit < stop; unit++)
        for (int block = first; block <= last; block++) dc += coefficients[64 * (unit * UNIT_BLOCKS + block)];
    dc = sum_before(sums, dc);
    for (int unit = start; unit < stop; unit++)
        for (int block = first; block <= last; block++) {
            GLOBAL i16* value = coefficients + 64 * (unit * UNIT_BLOCKS + block);
            dc += *value, *value = dc, fits &= dc == (i16)dc;
        }
    return fits;
}

// `plain` has the size of `stored`. `coefficients` and `refused` start as 0; a tile that is at all irregular gets 1.
KERNEL decode_scans(GLOBAL const u8* RESTRICT stored, GLOBAL const Scan* RESTRICT scans, int units, GLOBAL u32* plain,
                    GLOBAL i16* coefficients, GLOBAL u8* refused) {
    SHARED Codes codes;
    SHARED int sums[THREADS], states[THREADS], counts[THREADS], marker, changed_in, complete;
    GLOBAL const Scan* scan = scans + GROUP;
    GLOBAL u32* words = plain + scan->start / 4;
    GLOBAL i16* tile = coefficients + (i64)GROUP * units * UNIT_BLOCKS * 64;
    if (THREAD == 0) marker = complete = 0, changed_in = -1;
    if (THREAD < TABLES && !count_codes(&codes, THREAD, stored + scan->codes[THREAD])) refused[GROUP] = 1;
    for (int i = THREAD; i < TABLES * 256; i += THREADS)
        codes.symbols[i / 256][i % 256] = stored[scan->codes[i / 256] + 16 + i % 256];
    BARRIER();
    for (int i = THREAD; i < TABLES << QUICK_BITS; i += THREADS) {
        const int table = i >> QUICK_BITS, head = i & ((1 << QUICK_BITS) - 1);
        codes.quick[table][head] = find_code(&codes, table, head << (16 - QUICK_BITS), 0, QUICK_BITS, 0);
    }
    const int bits = unstuff(stored + scan->start, scan->stop - scan->start, (GLOBAL u8*)words, sums, &marker);

    // Where all components have the same tables, nothing would bring a wrong count of blocks into step.
    int period = 1;
    for (int table = 2; table < TABLES; table++)
        if (scan->codes[table] != scan->codes[table % 2]) period = UNIT_BLOCKS;
    const int span = max((bits + THREADS - 1) / THREADS, LEAST_SPAN), blocks = units * UNIT_BLOCKS;
    const int start = min(THREAD * span, bits), stop = min(start + span, bits);
    int state = -1;
    states[THREAD] = counts[THREAD] = 0;
    for (int pass = 0; pass == 0 || changed_in == pass - 1; pass++) {
        BARRIER();
        const int given = THREAD ? states[THREAD - 1] : 0;
        BARRIER();
        if (start < stop && given != state) {
            const Reading guess = read_span(&codes, words, start, stop, state = given, period, span, false, tile);
            states[THREAD] = guess.state, counts[THREAD] = guess.blocks, changed_in = pass;
        }
        BARRIER();
    }

    const int first = min(sum_before(sums, counts[THREAD]), blocks);
    const Reading reading =
        read_span(&codes, words, start, stop, max(state, 0), period, blocks - first, true, tile + 64 * first);
    if (reading.blocks && first + reading.blocks == blocks && (u32)(bits - reading.at) < 8) complete = 1;
    MEMORY_BARRIER();
    bool regular = complete && !reading.invalid;
    for (int component = 0; component < COMPONENTS; component++) regular &= add_up_dc(tile, units, component, sums);
    if (!regular) refused[GROUP] = 1;
}
