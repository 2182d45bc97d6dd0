// The cells of filter_tiled.cu as 16-bit floats, and the sums of a window of them. An instruction takes two pixels.
// There are at most three channels. Features minus the bias lie within 2048 of 0.
//
// With APART, those of channel 0 are at least a range radius, as for L*u*v* they usually are. A pixel outside the
// window is then put out of range by leaving its centre unsubtracted, which saves one instruction in twelve.
//
// The sums are those of the integer rule. Up to 2048 steps, a 16-bit float is exact, which covers the features, their
// differences within range, and the sums over 15 pixels. Squared distances reach 4096, so odd ones are rounded, to a
// multiple of 4. That never carries one across 4096: an even square is a multiple of 4 and an odd one is 1 more, so
// only a sum of three odd squares is rounded up, and that is 3 more than a multiple of 8.
//
// The bits of a float under 2^-13 are its value in units of 2^-24, so small integers need no conversion.

#define PLANES 1
#define WORDS (CHANNELS == 3 ? 4 : CHANNELS)  // one load takes a cell
#define UNIT (APART ? 1 : RANGE_STEPS)        // the steps in which features are held
#define HOLE 16384                            // the features of a masked pixel
#define SQUARED_RANGE TWICE(0x6c00)           // 4096
#define STRETCHES ((LINE + 14) / 15)          // of a line, each summed on its own
#define STRETCH ((LINE + STRETCHES - 1) / STRETCHES)
#define TALLY_BITS 7  // a stretch's tally is its count of pixels shifted by this, plus the sum of their places
#define ZERO_SUM 1024  // added to the sum of a stretch, to make it positive
#define LINE_RADIUS (AXES == 3 ? RADIUS_Z : RADIUS_Y)

typedef struct ALIGNED(4 * WORDS) { Halves words[WORDS]; } Cell;

// `sources` has the index of each of the cell's pixels in each of the `features`, or -1 for a hole.
FUNCTION void fill_cell(LOCAL Cell* cell, GLOBAL const int* features, i64 size, const int* sources, int bias) {
    Cell filled = {{0}};
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        float pair[2];
#pragma unroll
        for (int x = 0; x < 2; x++)
            pair[x] = (sources[x] < 0 ? HOLE : features[c * size + sources[x]] - bias) * (1.0f / UNIT);
        filled.words[c] = halves_of(pair[0], pair[1]);
    }
    *cell = filled;
}

// Read a pixel's features, minus the bias. False for a hole.
FUNCTION bool read_pixel(LOCAL const Cell* tile, int pixel, int* features) {
    const Cell cell = tile[pixel / 2];
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) features[c] = (int)(low_half(cell.words[c] >> pixel % 2 * 16) * UNIT);
    return features[0] != HOLE;
}

// Which pixels at a place of their lines lie between two ends. All are counted from a pixel before the line's first.
// The centre is within a pixel of the line's middle, so most places need only one test.
FUNCTION Halves lies_between(int place, u32 starts, u32 stops) {
    const int at = SUBPIXELS * (place + 1);
    const Halves after = is_less(starts, TWICE(at), 0), before = is_less(TWICE(at), stops, 0);
    return at <= LINE_RADIUS ? after : at >= LINE_RADIUS + SUBPIXELS - 1 ? before : after & before;
}

// Add those pixels of a cell to the sums that are `inside` the window and in range.
FUNCTION void add_cell(Cell cell, const Halves* centre, Halves inside, int place, Halves* totals, Halves* tally) {
    Halves differences[CHANNELS], room = APART ? SQUARED_RANGE : inside, counts;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        differences[c] = multiply_subtract(centre[c], APART && c == 0 ? inside : ONES, cell.words[c]);
        if (APART) counts = multiply_subtract_clamped(differences[c], differences[c], room);
        room = multiply_subtract(differences[c], differences[c], room);
    }
    if (!APART) counts = CHANNELS == 1 ? is_smaller(differences[0], inside, 0) : is_less(0, room, 0);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) totals[c] = multiply_add(differences[c], counts, totals[c]);
    *tally = multiply_add(counts, TWICE((1 << TALLY_BITS) + place), *tally);
}

FUNCTION void sum_window(LOCAL const Cell* tile, LOCAL const Reach* reaches, Vec pixel, const Centre* centre,
                         Sums* sums) {
    Halves middle[CHANNELS];
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        const float feature = centre->feature[c] * (1.0f / UNIT);
        middle[c] = halves_of(feature, feature), sums->feature[c] = -2 * ZERO_SUM * COLUMNS * ROWS * STRETCHES;
    }
    const Vec first = window_offset(pixel, centre);
    const u32 along = TWICE(along_line(centre, first) + SUBPIXELS);
    u32 counts = 0;  // of the cells' left pixels, and of their right ones
    int columns = 0, rows = 0, places = 0;

#pragma unroll 4
    for (int turn = 0; turn < COLUMNS * ROWS; turn++) {
        const Line line = line_for(THREAD + turn, plus(pixel, first));
        const int y = first.y + line.row, x = first.x + 2 * line.column;
        const u32 reach = reach_at(reaches, centre, y, x) | reach_at(reaches, centre, y, x + 1) << 16;
#pragma unroll
        for (int start = 0; start < LINE; start += STRETCH) {
            Halves totals[CHANNELS] = {0}, tally = 0;
#pragma unroll
            for (int place = 0; place < STRETCH; place++) {
                if (start + place >= LINE) continue;
                const Halves inside = lies_between(start + place, along - reach, along + reach);
                add_cell(tile[line.cell + (start + place) * STRIDE], middle, inside, place, totals, &tally);
            }
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) {
                const u32 steps = multiply_add(totals[c], TWICE(UNIT), TWICE(ZERO_SUM));
                sums->feature[c] = add_both(steps, 1, sums->feature[c]);
            }
            const u32 found = tally >> TALLY_BITS & TWICE(0xffff >> TALLY_BITS);
            counts += found, columns = add_both(found, line.column, columns), places = add_both(tally, 1, places);
            if (ROWS > 1) rows = add_both(found, line.row, rows);
            if (start) places = add_both(found, start, places);
        }
    }
    sums->count = add_both(counts, 1, 0), places -= sums->count << TALLY_BITS;
    sums->at = offsets_of(first, sums->count, places, rows, 2 * columns + (counts >> 16));
}
