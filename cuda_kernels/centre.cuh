// A mean-shift centre and its step, for both filter kernels.
// Constants: CHANNELS, AXES (2 or 3), RADIUS_* (in 1/16 pixel), and the ellipsoid's WEIGHT_* and BOUND.
// From pipeline/algorithms/meanshift.py: RANGE_STEPS, SUBPIXEL_BITS, MAX_ITERATIONS and CONVERGED.

#define SUBPIXELS (1 << SUBPIXEL_BITS)

typedef struct {
    Vec at;  // in 1/16 pixel from the start pixel
    int feature[CHANNELS];
    int iterations;
} Centre;

typedef struct {
    int count;
    Vec at;                 // of integer offsets from the start pixel
    int feature[CHANNELS];  // of differences from the centre
} Sums;

// The first pixel that is strictly within a radius of a position, and the one after the last.
FUNCTION int window_start(int position, int radius) { return ((position - radius) >> SUBPIXEL_BITS) + 1; }

FUNCTION int window_stop(int position, int radius) { return (position + radius + (SUBPIXELS - 1)) >> SUBPIXEL_BITS; }

// total / count, rounded half up. The mean is above -`floor`, which makes the division unsigned.
FUNCTION int mean(int total, int count, int floor) {
    return (int)((u32)(2 * (total + floor * count) + count) / (u32)(2 * count)) - floor;
}

// The mean of integer offsets, in 1/16 pixel, taken from the window's start so that it cannot overflow.
FUNCTION int mean_position(int total, int count, int position, int radius) {
    int start = window_start(position, radius);
    return SUBPIXELS * start + (int)((2u * SUBPIXELS * (u32)(total - start * count) + (u32)count) / (u32)(2 * count));
}

FUNCTION bool drifted(Vec at) {
    if (magnitude(at.z) > 2 * RADIUS_Z || magnitude(at.y) > 2 * RADIUS_Y || magnitude(at.x) > 2 * RADIUS_X) return true;
    u64 distance = (u64)WEIGHT_Z * (at.z * at.z) + (u64)WEIGHT_Y * (at.y * at.y) + (u64)WEIGHT_X * (at.x * at.x);
    return distance > 4 * (u64)BOUND;
}

// Move the centre to the mean of its window. False once it has stopped.
FUNCTION bool step_centre(Centre* centre, const Sums* sums) {
    if (sums->count == 0) return false;
    Vec to = vec(AXES == 3 ? mean_position(sums->at.z, sums->count, centre->at.z, RADIUS_Z) : 0,
                 mean_position(sums->at.y, sums->count, centre->at.y, RADIUS_Y),
                 mean_position(sums->at.x, sums->count, centre->at.x, RADIUS_X));
    if (drifted(to)) return false;
    Vec moved = minus(to, centre->at);
    int change = moved.z * moved.z + moved.y * moved.y + moved.x * moved.x;
    centre->at = to;
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        int shift = mean(sums->feature[c], sums->count, RANGE_STEPS);
        centre->feature[c] += shift;
        change += shift * shift;
    }
    return change > CONVERGED && ++centre->iterations < MAX_ITERATIONS;
}
