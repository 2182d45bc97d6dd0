// Add up the values of one zone by row of its sums, as `Backend.sum_rows` describes it.
// Constants: those of rounding.cuh, LABEL (the type) and STRETCH.

// A thread takes one channel of STRETCH pixels of a column. There are few rows, so the threads spread their atomic
// operations over several copies of the sums. `place` is the zone's box at `start` in the block, and `inside` marks it.
KERNEL sum_rows(GLOBAL const LABEL* RESTRICT labels, GLOBAL const u32* RESTRICT rows,
                GLOBAL const PIXEL* RESTRICT values, int channels, Vec block, GLOBAL const u8* RESTRICT inside,
                Vec start, Vec place, GLOBAL const Scale* RESTRICT per_grid, int height, int copies, int items,
                GLOBAL i64* sums) {
    if (ITEM >= items) return;
    const int channel = ITEM % channels, thread = ITEM / channels;
    const Vec first = unravel(thread, vec(place.z, (place.y + STRETCH - 1) / STRETCH, place.x));
    const int stop = min((first.y + 1) * STRETCH, place.y);
    i64 totals[4] = {0};  // the count, two limbs, and the count of values that are too large for those
    u32 row = 0;
    for (int y = first.y * STRETCH; y <= stop; y++) {
        const Vec at = vec(first.z, y, first.x);
        const int pixel = ravel(plus(start, at), block);
        const u32 next = y < stop && inside[ravel(at, place)] ? rows[labels[pixel]] : 0;
        if (row && (y == stop || (next && next != row)))
            flush(totals, 4, sums + (((i64)(thread % copies) * height + row - 1) * channels + channel) * 4);
        if (!next) continue;
        row = next;
        i64 value;
        if (to_steps(values[(i64)pixel * channels + channel], per_grid[channel], &value, totals + 3))
            totals[0] += 1, totals[1] += value & LIMB, totals[2] += value >> LIMB_BITS;
    }
}
