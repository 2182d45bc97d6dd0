// Round values to their grids, for exact sums. Constants: PIXEL (the type), ROUNDED (0 for integers on a grid of 1),
// and LIMB_BITS.

#define LIMB (((i64)1 << LIMB_BITS) - 1)
#if ROUNDED
typedef double Scale;
#else
typedef int Scale;
#endif

// Give a pixel's value in steps of its grid. False for NaN, and for a value past two limbs, which `too_large` counts.
FUNCTION bool to_steps(PIXEL pixel, Scale per_grid, i64* value, i64* too_large) {
#if ROUNDED
    const double steps = floor(MULTIPLY64((double)pixel, per_grid) + 0.5);
    if (!(fabs(steps) <= (double)((i64)1 << (2 * LIMB_BITS - 1)))) {
        *too_large += steps == steps;
        return false;
    }
    *value = (i64)steps;
#else
    *value = pixel;
#endif
    return true;
}

// Add a thread's totals to a row of sums, and clear them.
FUNCTION void flush(i64* totals, int width, GLOBAL i64* row) {
#pragma unroll
    for (int column = 0; column < width; column++) {
        if (totals[column]) ATOMIC_ADD64(row + column, totals[column]);
        totals[column] = 0;
    }
}
