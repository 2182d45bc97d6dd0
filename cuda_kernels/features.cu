// The conversion of pixels to integer features. pipeline/algorithms/features.py and luv.py give the formulas.
// Constants: CHANNELS, PIXEL (the pixels' type), LUV (0 or 1), CLAMP.

#if LUV
// `tables` holds the white point (2), the matrix (9), the linear table (256) and the lightness table.
typedef i32 Table;

FUNCTION void convert(GLOBAL const PIXEL* rgb, GLOBAL const Table* tables, i64 gain, int* out) {
    GLOBAL const i32 *white = tables, *matrix = white + 2, *linear = matrix + 9, *lightness = linear + 256;
    i64 r = linear[rgb[0]], g = linear[rgb[1]], b = linear[rgb[2]];
    i64 x = (matrix[0] * r + matrix[1] * g + matrix[2] * b) >> 12;
    i64 y = (matrix[3] * r + matrix[4] * g + matrix[5] * b) >> 12;
    i64 z = (matrix[6] * r + matrix[7] * g + matrix[8] * b) >> 12;
    i64 below = lightness[y >> 12], above = lightness[(y >> 12) + 1];
    i64 light = below + ((above - below) * (y & 4095) >> 12);
    u64 total = max(x + 15 * y + 3 * z, (i64)1);
    i64 u = 13 * light * ((i64)((u64)(4 * x << 24) / total) - white[0]) >> 24;
    i64 v = 13 * light * ((i64)((u64)(9 * y << 24) / total) - white[1]) >> 24;
    out[0] = (light * gain + ((i64)1 << 35)) >> 36;
    out[1] = (u * gain + ((i64)1 << 35)) >> 36;
    out[2] = (v * gain + ((i64)1 << 35)) >> 36;
}
#else
// `tables` holds the offsets, then the gains.
typedef double Table;

FUNCTION void convert(GLOBAL const PIXEL* pixel, GLOBAL const Table* tables, i64 unused, int* out) {
    for (int c = 0; c < CHANNELS; c++) {
        double feature = floor(MULTIPLY64((double)pixel[c] - tables[c], tables[CHANNELS + c]) + 0.5);
        out[c] = (int)fmin(fmax(feature, (double)-CLAMP), (double)CLAMP);
    }
}
#endif

// `bounds` gathers the lowest feature, the highest, and the lowest of channel 0.
// `valid` is read only if `any_masked`.
KERNEL make_features(GLOBAL const PIXEL* RESTRICT pixels, GLOBAL const u8* RESTRICT valid, int any_masked, int count,
                     GLOBAL const Table* RESTRICT tables, i64 gain, GLOBAL int* RESTRICT features, GLOBAL int* bounds) {
    SHARED int group_bounds[3];
    if (THREAD == 0) group_bounds[0] = group_bounds[2] = CLAMP, group_bounds[1] = -CLAMP;
    BARRIER();
    int lowest = CLAMP, highest = -CLAMP, first_lowest = CLAMP;
    for (int p = ITEM; p < count; p += GROUPS * THREADS) {
        int feature[CHANNELS];
        if (any_masked && !valid[p]) {
            for (int c = 0; c < CHANNELS; c++) feature[c] = c ? 0 : MASKED;
        } else {
            convert(pixels + (i64)p * CHANNELS, tables, gain, feature);
            for (int c = 0; c < CHANNELS; c++) lowest = min(lowest, feature[c]), highest = max(highest, feature[c]);
            first_lowest = min(first_lowest, feature[0]);
        }
        for (int c = 0; c < CHANNELS; c++) features[(i64)c * count + p] = feature[c];
    }
    ATOMIC_MIN(&group_bounds[0], lowest);
    ATOMIC_MAX(&group_bounds[1], highest);
    ATOMIC_MIN(&group_bounds[2], first_lowest);
    BARRIER();
    if (THREAD == 0) {
        ATOMIC_MIN(&bounds[0], group_bounds[0]);
        ATOMIC_MAX(&bounds[1], group_bounds[1]);
        ATOMIC_MIN(&bounds[2], group_bounds[2]);
    }
}
