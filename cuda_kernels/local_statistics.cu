// The mean and the standard deviation of one channel in a box around each pixel, from exact sums.
// `sums` has three planes: the count of pixels that are not masked, their features, and the squares of those.

KERNEL start_sums(GLOBAL const int* RESTRICT features, int count, int channel, GLOBAL i64* RESTRICT sums) {
    int p = ITEM;
    if (p >= count) return;
    bool valid = features[p] != MASKED;
    i64 value = valid ? features[(i64)channel * count + p] : 0;
    sums[p] = valid, sums[count + p] = value, sums[2 * count + p] = value * value;
}

KERNEL sum_along(GLOBAL const i64* RESTRICT sums, int items, int length, int stride, int radius,
                 GLOBAL i64* RESTRICT wider) {
    int p = ITEM;
    if (p >= items) return;
    int at = p / stride % length;
    i64 total = 0;
    for (int step = -min(radius, at); step <= min(radius, length - 1 - at); step++) total += sums[p + step * stride];
    wider[p] = total;
}

// Relative to the pixel's own feature the sums are small, so float32 loses little. A row below 0 is not wanted.
KERNEL write_moments(GLOBAL const int* RESTRICT features, GLOBAL const i64* RESTRICT sums, Vec window, int channel,
                     Vec start, Vec shape, int mean_row, int std_row, GLOBAL float* RESTRICT out) {
    if (ITEM >= volume(shape)) return;
    int count = volume(window), p = ravel(plus(start, unravel(ITEM, shape)), window);
    float mean = 0, variance = 0;
    if (features[p] != MASKED) {
        i64 own = features[(i64)channel * count + p], size = sums[p], total = sums[count + p];
        i64 rest = total - size * own;
        float shift = (float)rest / (float)size;
        mean = (float)own + shift;
        variance = (float)(sums[2 * count + p] - own * (total + rest)) / (float)size - shift * shift;
    }
    if (mean_row >= 0) out[(i64)mean_row * volume(shape) + ITEM] = mean;
    if (std_row >= 0) out[(i64)std_row * volume(shape) + ITEM] = sqrt(fmax(variance, 0.0f));
}
