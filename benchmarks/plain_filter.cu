// The baseline: mean shift as one would first write it. Floats, global memory, a thread for each pixel.
// It has the window, the stopping rule and the limit on drift of the real filter. Constants: CHANNELS, AXES, RADIUS.

extern "C" __global__ void plain_filter(const float* __restrict__ features, int depth, int height, int width,
                                        float* __restrict__ filtered) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, z = blockIdx.z;
    if (x >= width || y >= height) return;
    const long long plane = (long long)depth * height * width;
    const int pixel = (z * height + y) * width + x;
    float cz = 0, cy = 0, cx = 0, centre[CHANNELS];
    for (int c = 0; c < CHANNELS; c++) centre[c] = features[c * plane + pixel];

    for (int iteration = 0; iteration < 100; iteration++) {
        float count = 0, sz = 0, sy = 0, sx = 0, sums[CHANNELS] = {0};
        const int z0 = AXES == 3 ? max((int)ceilf(cz - RADIUS), -z) : 0;
        const int z1 = AXES == 3 ? min((int)floorf(cz + RADIUS), depth - 1 - z) : 0;
        const int y0 = max((int)ceilf(cy - RADIUS), -y), y1 = min((int)floorf(cy + RADIUS), height - 1 - y);
        const int x0 = max((int)ceilf(cx - RADIUS), -x), x1 = min((int)floorf(cx + RADIUS), width - 1 - x);
        for (int k = z0; k <= z1; k++)
            for (int j = y0; j <= y1; j++)
                for (int i = x0; i <= x1; i++) {
                    if ((k - cz) * (k - cz) + (j - cy) * (j - cy) + (i - cx) * (i - cx) >= RADIUS * RADIUS) continue;
                    float value[CHANNELS], distance = 0;
                    for (int c = 0; c < CHANNELS; c++) {
                        value[c] = features[c * plane + pixel + (k * height + j) * width + i];
                        distance += (value[c] - centre[c]) * (value[c] - centre[c]);
                    }
                    if (distance >= 64 * 64) continue;
                    count += 1, sz += k, sy += j, sx += i;
                    for (int c = 0; c < CHANNELS; c++) sums[c] += value[c];
                }
        if (count == 0) break;
        sz /= count, sy /= count, sx /= count;
        if (sz * sz + sy * sy + sx * sx > 4 * RADIUS * RADIUS) break;
        float change = 256 * ((sz - cz) * (sz - cz) + (sy - cy) * (sy - cy) + (sx - cx) * (sx - cx));
        cz = sz, cy = sy, cx = sx;
        for (int c = 0; c < CHANNELS; c++) {
            change += (sums[c] / count - centre[c]) * (sums[c] / count - centre[c]);
            centre[c] = sums[c] / count;
        }
        if (change <= 2) break;
    }
    for (int c = 0; c < CHANNELS; c++) filtered[c * plane + pixel] = centre[c];
}
