// The cells of filter_tiled.cu as 16-bit integers, two channels in a word, and the sums of a window of them.
// Features minus the bias lie in 64..65407.

#define WORDS ((CHANNELS + 1) / 2)
#define ONE_PIXEL 2048  // a line's tally is its count of pixels times this, plus the sum of their places
#define HOLE 0xffffu    // the first feature of a masked pixel: far from all others, even wrapped

// A cell holds up to four channels. Further channels lie in further planes of cells.
#if CHANNELS == 1
typedef u16 Cell;
#elif CHANNELS == 2
typedef u32 Cell;
#else
typedef u64 Cell;
#endif
#define PLANES ((CHANNELS + 3) / 4)

// A mask has a bit for each pixel of a line.
#if LINE < 32
typedef u32 Mask;
#else
typedef u64 Mask;
#endif

// `sources` has the index of the cell's pixel in each of the `features`, or -1 for a hole.
FUNCTION void fill_cell(LOCAL Cell* cell, GLOBAL const int* features, i64 size, const int* sources, int bias) {
#pragma unroll
    for (int plane = 0; plane < PLANES; plane++) {
        u64 packed = sources[0] >= 0 ? 0 : HOLE;
#pragma unroll
        for (int c = 4 * plane; c < 4 * plane + 4; c++)
            if (c < CHANNELS && sources[0] >= 0)
                packed |= (u64)(features[c * size + sources[0]] - bias) << 16 * (c % 4);
        cell[plane * CELLS] = (Cell)packed;
    }
}

FUNCTION void load_words(LOCAL const Cell* cell, u32* words) {
#pragma unroll
    for (int w = 0; w < WORDS; w += 2) {
        u64 both = cell[w / 2 * CELLS];
        words[w] = (u32)both;
        if (w + 1 < WORDS) words[w + 1] = (u32)(both >> 32);
    }
}

// Read a pixel's features, minus the bias. False for a hole.
FUNCTION bool read_pixel(LOCAL const Cell* tile, int pixel, int* features) {
    u32 words[WORDS];
    load_words(tile + pixel, words);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) features[c] = words[c / 2] >> 16 * (c % 2) & 0xffff;
    return features[0] != HOLE;
}

// Add `value` to `total` if `stray` is 0 and `distance` is under `limit`. From C, NVIDIA's compiler makes selects of
// this, and the loop grows by a third.
FUNCTION void add_if(u32* total, u32 value, u32 stray, u32 distance, u32 limit) {
#ifdef HAS_PTX
    asm("{ .reg .pred p; setp.eq.u32 p, %2, 0; setp.lt.and.u32 p, %3, %4, p; @p add.u32 %0, %0, %1; }"
        : "+r"(*total) : "r"(value), "r"(stray), "r"(distance), "r"(limit));
#else
    if (!stray && distance < limit) *total += value;
#endif
}

// Add a pixel to the sums, unless it is `outside` the window or out of range. Each half of `shifted` is a feature's
// difference from the centre, plus RANGE_STEPS. A negative one borrows from its neighbour, but then the pixel is out.
FUNCTION void add_pixel(const u32* shifted, u32 outside, int place, u32* totals, u32* tally) {
    u32 stray = outside, distance = shifted[0] - 1, limit = 2 * RANGE_STEPS - 1;
    if (CHANNELS > 1) {
        u32 any = 0;
        distance = CHANNELS * RANGE_STEPS * RANGE_STEPS, limit = RANGE_STEPS * RANGE_STEPS;
#pragma unroll
        for (int w = 0; w < WORDS; w += 2) {
            u32 second = w + 1 < WORDS ? shifted[w + 1] : 0, bytes = shifted[w] + (second << 8);
            any |= shifted[w] | second;
            // As signed bytes these are d + 64 and d - 64, whose product is d * d - 64 * 64. An unused byte adds 0.
            distance = dot_bytes(bytes, bytes + 0x80808080u, distance);
        }
        stray |= any & 0xff80ff80u;
    }
#pragma unroll
    for (int w = 0; w < WORDS; w++) add_if(&totals[w], shifted[w], stray, distance, limit);
    add_if(tally, ONE_PIXEL + place, stray, distance, limit);
}

// Move the 16-bit totals, which hold those of SUMMED_LINES lines, to 32-bit sums.
FUNCTION void widen(u32* totals, int* wide) {
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) wide[c] += totals[c / 2] >> 16 * (c % 2) & 0xffff;
#pragma unroll
    for (int w = 0; w < WORDS; w++) totals[w] = 0;
}

FUNCTION void sum_window(LOCAL const Cell* tile, LOCAL const Reach* reaches, Vec pixel, const Centre* centre,
                         Sums* sums) {
    u32 shift[WORDS], totals[WORDS];
#pragma unroll
    for (int w = 0; w < WORDS; w++) totals[w] = 0;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        u32 field = (u32)(RANGE_STEPS - centre->feature[c]) << 16 * (c % 2);
        shift[c / 2] = c % 2 ? shift[c / 2] + field : field;
    }
    const Vec first = window_offset(pixel, centre);
    const int along = along_line(centre, first);
    int count = 0, columns = 0, rows = 0, places = 0, wide[CHANNELS] = {0};

#pragma unroll 1
    for (int turn = 0; turn < COLUMNS * ROWS; turn++) {
        const Line line = line_for(THREAD * (CHANNELS == 1 ? 2 : 1) + turn, plus(pixel, first));
        const int reach = reach_at(reaches, centre, first.y + line.row, first.x + line.column);
        const Mask outside = ~(Mask)0 << window_stop(along, reach) | ~(~(Mask)0 << window_start(along, reach));
        u32 tally = 0;
#pragma unroll
        for (int place = 0; place < LINE; place++) {
            u32 shifted[WORDS];
            load_words(tile + line.cell + place * STRIDE, shifted);
#pragma unroll
            for (int w = 0; w < WORDS; w++) shifted[w] += shift[w];
            add_pixel(shifted, (u32)(outside >> place / 32 * 32) & 1u << place % 32, place, totals, &tally);
        }
        int found = tally / ONE_PIXEL;
        count += found, columns += found * line.column, rows += found * line.row, places += tally % ONE_PIXEL;
        if (SUMMED_LINES < COLUMNS * ROWS && (turn + 1) % SUMMED_LINES == 0) widen(totals, wide);
    }
    widen(totals, wide);

    sums->count = count, sums->at = offsets_of(first, count, places, rows, columns);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) sums->feature[c] = wide[c] - RANGE_STEPS * count;
}
