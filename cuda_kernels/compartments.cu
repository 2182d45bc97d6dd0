// Add up the values of each cell and its compartments, in the columns of algorithms/growth.py.
// Constants: those of rounding.cuh, STRETCH, and those of the marks and columns.

FUNCTION void add_marked(PIXEL pixel, Scale per_grid, u32 mark, i64* totals) {
    i64 value;
    if (!to_steps(pixel, per_grid, &value, totals + TOO_LARGE_AT)) return;
    const i64 high = value >> LIMB_BITS, low = value & LIMB;
    const i64 middle = ((low * low) >> LIMB_BITS) + 2 * high * low, top = (middle >> LIMB_BITS) + high * high;
    totals[0] += 1, totals[1] += low, totals[2] += high;
    totals[3] += (low * low) & LIMB, totals[4] += middle & LIMB, totals[5] += top & LIMB, totals[6] += top >> LIMB_BITS;
    if (mark & NUCLEUS) totals[NUCLEUS_AT] += 1, totals[NUCLEUS_AT + 1] += low, totals[NUCLEUS_AT + 2] += high;
    if (mark & MEMBRANE) totals[MEMBRANE_AT] += 1, totals[MEMBRANE_AT + 1] += low, totals[MEMBRANE_AT + 2] += high;
}

// A thread takes one channel of STRETCH pixels. `items` counts those threads.
KERNEL sum_compartments(GLOBAL const u32* RESTRICT marks, int pixels, GLOBAL const PIXEL* RESTRICT values, int channels,
                        GLOBAL const Scale* RESTRICT per_grid, i64 items, GLOBAL i64* sums) {
    const i64 item = (i64)GROUP * THREADS + THREAD;
    if (item >= items) return;
    const int channel = (int)(item % channels), first = (int)(item / channels) * STRETCH;
    i64 totals[CELL_WIDTH] = {0};
    u32 cell = 0;
    for (int pixel = first; pixel < min(first + STRETCH, pixels); pixel++) {
        const u32 mark = marks[pixel];
        if (!mark) continue;
        if (cell && mark >> MARK_BITS != cell)
            flush(totals, CELL_WIDTH, sums + ((i64)(cell - 1) * channels + channel) * CELL_WIDTH);
        cell = mark >> MARK_BITS;
        add_marked(values[(i64)pixel * channels + channel], per_grid[channel], mark, totals);
    }
    if (cell) flush(totals, CELL_WIDTH, sums + ((i64)(cell - 1) * channels + channel) * CELL_WIDTH);
}
