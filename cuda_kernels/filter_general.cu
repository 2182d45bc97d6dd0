// The mean-shift filter for any radius, channel count and feature span: a thread for each pixel, 32-bit features.
// `half_lengths` is MeanShift.half_lengths along x. The output is the box of `shape` at `start` in the window.
// With SPILLS it filters only the pixels in `spilled`, which filter_tiled.cu has listed after their count.

KERNEL filter_general(GLOBAL const int* RESTRICT features, Vec window, Vec start, Vec shape,
                      GLOBAL const i16* RESTRICT half_lengths, GLOBAL int* RESTRICT filtered,
                      GLOBAL const int* RESTRICT spilled) {
    if (ITEM >= (SPILLS ? spilled[0] : volume(shape))) return;
    const int target = SPILLS ? spilled[1 + ITEM] : ITEM;
    const i64 plane = volume(window);
    const Vec pixel = plus(unravel(target, shape), start);
    Centre centre = {{0, 0, 0}, {0}, 0};
    for (int c = 0; c < CHANNELS; c++) centre.feature[c] = features[c * plane + ravel(pixel, window)];

    for (bool moving = centre.feature[0] != MASKED; moving;) {
        Sums sums = {0, {0, 0, 0}, {0}};
        const int z_stop = min(window_stop(centre.at.z, RADIUS_Z), window.z - pixel.z);
        const int y_stop = min(window_stop(centre.at.y, RADIUS_Y), window.y - pixel.y);
        for (int z = max(window_start(centre.at.z, RADIUS_Z), -pixel.z); z < z_stop; z++) {
            for (int y = max(window_start(centre.at.y, RADIUS_Y), -pixel.y); y < y_stop; y++) {
                int line = magnitude(SUBPIXELS * z - centre.at.z) * (RADIUS_Y + 1) +
                           magnitude(SUBPIXELS * y - centre.at.y);
                int reach = half_lengths[line] + 1;
                int x_stop = min(window_stop(centre.at.x, reach), window.x - pixel.x);
                GLOBAL const int* row = features + ravel(plus(pixel, vec(z, y, 0)), window);
                for (int x = max(window_start(centre.at.x, reach), -pixel.x); x < x_stop; x++) {
                    if (row[x] == MASKED) continue;
                    int distance = 0;
                    for (int c = 0; c < CHANNELS; c++) {
                        int difference = min(magnitude(row[c * plane + x] - centre.feature[c]), RANGE_STEPS);
                        distance += difference * difference;
                    }
                    if (distance >= RANGE_STEPS * RANGE_STEPS) continue;
                    sums.count++;
                    sums.at = plus(sums.at, vec(z, y, x));
                    for (int c = 0; c < CHANNELS; c++) sums.feature[c] += row[c * plane + x] - centre.feature[c];
                }
            }
        }
        moving = step_centre(&centre, &sums);
    }
    for (int c = 0; c < CHANNELS; c++) filtered[(i64)c * volume(shape) + target] = centre.feature[c];
}
