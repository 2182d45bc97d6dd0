// The fast mean-shift filter. pipeline/backends/gpu/tiling.py says when it applies, and sets its constants.
//
// A group keeps a tile and its halo in shared memory as 16-bit features, two in a word. A thread takes the tile's next
// pixel as soon as its own has converged, so no lane waits for the slowest.
//
// A window is COLUMNS x ROWS lines of LINE pixels, along y in 2-D and along z in 3-D. Centres lie anywhere, so lanes
// that read their windows in the same order would collide in the memory banks. Each starts at another line instead,
// chosen by address: at every step the lanes of a warp read different banks.
//
// Where a complete halo would leave no room for a tile, it is cut short (SPILLS). The few pixels whose centres then
// drift out of it are listed, and filter_general.cu filters those.

#if RANGE_STEPS != 64
#error "add_pixel packs differences into bytes, which needs 64 steps in a range radius"
#endif

#define WORDS ((CHANNELS + 1) / 2)
#define ONE_PIXEL 2048  // a line's tally is its count of pixels times this, plus the sum of their places
#define HOLE 0xffffu    // the first feature of a masked pixel: far from all others, even wrapped
#define CELLS (HELD_Z * HELD_Y * HELD_X)
#define HALF_LENGTHS ((AXES == 3 ? RADIUS_Y + 1 : 1) * (RADIUS_X + 1))
#define STRIDE (AXES == 3 ? HELD_Y * HELD_X : HELD_X)

// A cell holds up to four channels. Further channels lie in further planes of cells.
#if CHANNELS == 1
typedef u16 Cell;
#elif CHANNELS == 2
typedef u32 Cell;
#else
typedef u64 Cell;
#endif
#define PLANES ((CHANNELS + 3) / 4)

// A mask has a bit for each pixel of a line, and a reach is half a line's length in 1/16 pixel.
#if LINE < 32
typedef u32 Mask;
typedef u8 Reach;
#else
typedef u64 Mask;
typedef u16 Reach;
#endif

FUNCTION void load_words(LOCAL const Cell* cell, u32* words) {
#pragma unroll
    for (int w = 0; w < WORDS; w += 2) {
        u64 both = cell[w / 2 * CELLS];
        words[w] = (u32)both;
        if (w + 1 < WORDS) words[w + 1] = (u32)(both >> 32);
    }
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

// The first cell of a centre's window, from its pixel.
FUNCTION Vec first_cell(const Centre* centre) {
    return vec(AXES == 3 ? window_start(centre->at.z, RADIUS_Z) : 0, window_start(centre->at.y, RADIUS_Y),
               window_start(centre->at.x, RADIUS_X));
}

FUNCTION bool is_held(Vec corner) {
    const Vec window = AXES == 3 ? vec(LINE, ROWS, COLUMNS) : vec(1, LINE, COLUMNS);
    return contains(minus(vec(HELD_Z + 1, HELD_Y + 1, HELD_X + 1), window), corner);
}

FUNCTION void sum_window(LOCAL const Cell* tile, LOCAL const Reach* half_lengths, Vec pixel, const Centre* centre,
                         Sums* sums) {
    u32 shift[WORDS], totals[WORDS];
#pragma unroll
    for (int w = 0; w < WORDS; w++) totals[w] = 0;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        u32 field = (u32)(RANGE_STEPS - centre->feature[c]) << 16 * (c % 2);
        shift[c / 2] = c % 2 ? shift[c / 2] + field : field;
    }
    const Vec first = first_cell(centre), corner = plus(pixel, first);
    const int along = AXES == 3 ? centre->at.z - SUBPIXELS * first.z : centre->at.y - SUBPIXELS * first.y;
    const int bank = THREAD * (CHANNELS == 1 ? 2 : 1);
    int count = 0, columns = 0, rows = 0, places = 0, wide[CHANNELS] = {0};

#pragma unroll 1
    for (int line = 0; line < COLUMNS * ROWS; line++) {
        int column = (bank + line - corner.x) & (COLUMNS - 1), x = corner.x + column;
        int row = (ROW_STEP * ((bank + line) / COLUMNS - x / COLUMNS) - corner.y) & (ROWS - 1);
        int entry = min(magnitude(SUBPIXELS * (first.x + column) - centre->at.x), RADIUS_X);
        if (AXES == 3) entry += (RADIUS_X + 1) * min(magnitude(SUBPIXELS * (first.y + row) - centre->at.y), RADIUS_Y);
        int reach = half_lengths[entry];
        const Mask outside = ~(Mask)0 << window_stop(along, reach) | ~(~(Mask)0 << window_start(along, reach));
        u32 tally = 0;

        LOCAL const Cell* cell = tile + (corner.z * HELD_Y + corner.y + row) * HELD_X + x;
#pragma unroll
        for (int place = 0; place < LINE; place++) {
            u32 shifted[WORDS];
            load_words(cell + place * STRIDE, shifted);
#pragma unroll
            for (int w = 0; w < WORDS; w++) shifted[w] += shift[w];
            add_pixel(shifted, (u32)(outside >> place / 32 * 32) & 1u << place % 32, place, totals, &tally);
        }
        int found = tally / ONE_PIXEL;
        count += found, columns += found * column, rows += found * row, places += tally % ONE_PIXEL;
        if (SUMMED_LINES < COLUMNS * ROWS && (line + 1) % SUMMED_LINES == 0) widen(totals, wide);
    }
    widen(totals, wide);

    sums->count = count;
    sums->at = vec(first.z * count + places, first.y * count + (AXES == 3 ? rows : places), first.x * count + columns);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) sums->feature[c] = wide[c] - RANGE_STEPS * count;
}

// Features minus `bias` lie in 64..65407. `half_lengths` is MeanShift.half_lengths along the lines.
// With SPILLS, `spilled` starts with a count of 0, which the listed pixels follow.
KERNEL filter_tiled(GLOBAL const int* RESTRICT features, Vec window, Vec start, Vec shape,
                    GLOBAL const i16* RESTRICT half_lengths, GLOBAL int* RESTRICT filtered, int bias,
                    GLOBAL int* spilled) {
    SHARED_LARGE(Cell, tile, PLANES * CELLS);
    SHARED Reach reaches[HALF_LENGTHS];
    SHARED int taken;
    const Vec tiles = vec(1, (shape.y + TILE_Y - 1) / TILE_Y, (shape.x + TILE_X - 1) / TILE_X);
    const Vec place = unravel(GROUP, tiles), halo = vec(HALO_Z, HALO_Y, HALO_X);
    const Vec origin = vec(place.z * TILE_Z, place.y * TILE_Y, place.x * TILE_X);
    const Vec extent = vec(min(TILE_Z, shape.z - origin.z), min(TILE_Y, shape.y - origin.y),
                           min(TILE_X, shape.x - origin.x));

    for (int i = THREAD; i < CELLS; i += THREADS) {
        Vec at = plus(plus(start, minus(origin, halo)), unravel(i, vec(HELD_Z, HELD_Y, HELD_X)));
        int source = contains(window, at) ? ravel(at, window) : -1;
        bool counts = source >= 0 && features[source] != MASKED;
#pragma unroll
        for (int plane = 0; plane < PLANES; plane++) {
            u64 cell = counts ? 0 : HOLE;
#pragma unroll
            for (int c = 4 * plane; c < 4 * plane + 4; c++)
                if (c < CHANNELS && counts)
                    cell |= (u64)(features[(i64)c * volume(window) + source] - bias) << 16 * (c % 4);
            tile[plane * CELLS + i] = (Cell)cell;
        }
    }
    for (int i = THREAD; i < HALF_LENGTHS; i += THREADS) reaches[i] = half_lengths[i] + 1;
    if (THREAD == 0) taken = 0;
    BARRIER();

    Centre centre;
    Vec pixel;
    bool more = true, moving = false;
    while (ANY_LANE(more)) {
        if (more && !moving) {
            int next = ATOMIC_ADD(&taken, 1);
            more = next < volume(extent);
            if (more) {
                pixel = plus(unravel(next, extent), halo);
                u32 words[WORDS];
                load_words(tile + ravel(pixel, vec(HELD_Z, HELD_Y, HELD_X)), words);
#pragma unroll
                for (int c = 0; c < CHANNELS; c++) centre.feature[c] = words[c / 2] >> 16 * (c % 2) & 0xffff;
                centre.at = vec(0, 0, 0), centre.iterations = 0;
                moving = centre.feature[0] != HOLE;
            }
        }
        JOIN_LANES();
        const bool masked = !moving;
        if (moving) {
            Sums sums;
            sum_window(tile, reaches, pixel, &centre, &sums);
            moving = step_centre(&centre, &sums);
        }
        const bool spills = SPILLS && moving && !is_held(plus(pixel, first_cell(&centre)));
        moving = moving && !spills;
        if (more && !moving) {
            int target = ravel(plus(origin, minus(pixel, halo)), shape);
            if (spills) spilled[1 + ATOMIC_ADD(spilled, 1)] = target;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++)
                filtered[(i64)c * volume(shape) + target] = !masked ? centre.feature[c] + bias : c ? 0 : MASKED;
        }
    }
}
