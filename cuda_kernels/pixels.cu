// What lies between a file and its pixels: interleaving planes, and resampling. Constant: PIXEL (the type).

// `planes` is (channel, pixel), and `pixels` is (pixel, channel).
KERNEL interleave(GLOBAL const PIXEL* RESTRICT planes, int count, int channels, GLOBAL PIXEL* RESTRICT pixels) {
    const i64 item = (i64)GROUP * THREADS + THREAD;
    if (item < (i64)count * channels) pixels[item] = planes[item % channels * count + item / channels];
}

// Along one axis, the span from `low` to `high` in units of which a source pixel has `side`.
typedef struct { int low, high, side; } Span;

FUNCTION Span span_of(int at, int offset, int side, int old_side, int length) {
    const Span span = {offset + at * side, min(offset + (at + 1) * side, length * old_side), old_side};
    return span;
}

FUNCTION int weight_of(Span span, int at) {
    return min(span.high, (at + 1) * span.side) - max(span.low, at * span.side);
}

// The means of sources/placement/resample.py for unsigned integers. The first new pixel starts at `offsets`.
KERNEL resample(GLOBAL const PIXEL* RESTRICT source, Vec window, int channels, Vec offsets, Vec sides, Vec old_sides,
                Vec shape, GLOBAL PIXEL* RESTRICT means) {
    if (ITEM >= volume(shape) * channels) return;
    const Vec at = unravel(ITEM / channels, shape);
    const Span zs = span_of(at.z, offsets.z, sides.z, old_sides.z, window.z);
    const Span ys = span_of(at.y, offsets.y, sides.y, old_sides.y, window.y);
    const Span xs = span_of(at.x, offsets.x, sides.x, old_sides.x, window.x);
    const u64 area = (u64)(zs.high - zs.low) * (ys.high - ys.low) * (xs.high - xs.low);
    u64 total = area / 2;
    for (int z = zs.low / zs.side; z * zs.side < zs.high; z++)
        for (int y = ys.low / ys.side; y * ys.side < ys.high; y++)
            for (int x = xs.low / xs.side; x * xs.side < xs.high; x++)
                total += (u64)weight_of(zs, z) * weight_of(ys, y) * weight_of(xs, x) *
                         source[ravel(vec(z, y, x), window) * channels + ITEM % channels];
    means[ITEM] = total / area;
}
