// From the coefficients of JPEG tiles to pixels, with the roundings of libjpeg-turbo's defaults: its accurate integer
// transform, its smooth upsampling of chroma, and its conversion of YCbCr. It follows jpeg_scans.cu in a program.
// Constants: those of that file, and YCBCR (0 or 1).

// Past these, libjpeg-turbo's code for one processor wraps where that for another saturates. Pictures stay below.
#define MOST_TERM 8191
#define MOST_SAMPLE 511

typedef struct ALIGNED(16) { i16 at[64]; } Coefficients;
typedef struct ALIGNED(16) { u32 at[16]; } Samples;

// The inverse DCT of eight values that lie `step` apart, with factors of 13 bits. It drops `shift` bits, and returns
// the highest magnitude.
FUNCTION int transform(int* v, int step, int shift) {
    const int a = v[0], b = v[step], c = v[2 * step], d = v[3 * step];
    const int e = v[4 * step], f = v[5 * step], g = v[6 * step], h = v[7 * step];
    const int sum = (a + e) * 8192 + (1 << (shift - 1)), difference = sum - e * 16384;
    const int outer = 10703 * c + 4433 * g, inner = 4433 * c - 10704 * g;
    const int even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
    const int odd[4] = {11363 * b + 9633 * d + 6437 * f + 2260 * h, 9633 * b - 2259 * d - 11362 * f - 6436 * h,
                        6437 * b - 11362 * d + 2261 * f + 9633 * h, 2260 * b - 6436 * d + 9633 * f - 11363 * h};
    int highest = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        v[i * step] = (even[i] + odd[i]) >> shift, v[(7 - i) * step] = (even[i] - odd[i]) >> shift;
        highest = max(highest, max(magnitude(v[i * step]), magnitude(v[(7 - i) * step])));
    }
    return highest;
}

FUNCTION int to_byte(int value) { return min(max(value, 0), 255); }

// A thread takes a block, of which a tile has `tile_blocks`.
KERNEL transform_blocks(GLOBAL const u8* RESTRICT stored, GLOBAL const Scan* RESTRICT scans,
                        GLOBAL const Coefficients* RESTRICT coefficients, int blocks, int tile_blocks,
                        GLOBAL Samples* RESTRICT samples, GLOBAL u8* refused) {
    if (ITEM >= blocks) return;
    const int zigzag[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
                            41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
                            30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
    const int tile = ITEM / tile_blocks;
    GLOBAL const u8* quantizer = stored + scans[tile].quantizers[component_of(ITEM % UNIT_BLOCKS)];
    const Coefficients own = coefficients[ITEM];
    int v[64], term = 0, sample = 0;
#pragma unroll
    for (int k = 0; k < 64; k++) v[zigzag[k]] = own.at[k] * quantizer[k], term = max(term, magnitude(v[zigzag[k]]));
#pragma unroll
    for (int x = 0; x < 8; x++) term = max(term, transform(v + x, 8, 11));
#pragma unroll
    for (int y = 0; y < 8; y++) sample = max(sample, transform(v + 8 * y, 1, 18));
    if (term > MOST_TERM || sample > MOST_SAMPLE) refused[tile] = 1;
    Samples out;
#pragma unroll
    for (int i = 0; i < 64; i++) out.at[i / 4] = (i % 4 ? out.at[i / 4] : 0) | (u32)to_byte(v[i] + 128) << 8 * (i % 4);
    samples[ITEM] = out;
}

// A sample of the second or third component, at a place in that component's own grid. A tile's edge repeats.
FUNCTION int chroma_at(GLOBAL const u8* samples, Vec tile, int component, int y, int x) {
    const u32 row = min(max(y, 0), tile.y / DOWN - 1), column = min(max(x, 0), tile.x / ACROSS - 1);
    const u32 unit = row / 8 * (tile.x / (8 * ACROSS)) + column / 8;
    return samples[64 * (unit * UNIT_BLOCKS + LUMA_BLOCKS + component - 1) + row % 8 * 8 + column % 8];
}

// That component at a pixel: along each halved axis, three parts of the nearest sample and one of the next nearest.
FUNCTION int upsampled(GLOBAL const u8* samples, Vec tile, int component, int y, int x) {
    const int row = y / DOWN, column = x / ACROSS, beside = column + 2 * (x & 1) - 1, over = row + 2 * (y & 1) - 1;
    if (ACROSS == 1) return chroma_at(samples, tile, component, row, column);
    const int nearer =
        3 * chroma_at(samples, tile, component, row, column) + chroma_at(samples, tile, component, row, beside);
    if (DOWN == 1) return (nearer + 1 + (x & 1)) >> 2;
    const int further =
        3 * chroma_at(samples, tile, component, over, column) + chroma_at(samples, tile, component, over, beside);
    return (3 * nearer + further + 8 - (x & 1)) >> 4;
}

// Fill a window that starts at `start` in a grid of `tiles`.
KERNEL paint_tiles(GLOBAL const u8* RESTRICT samples, Vec tile, Vec tiles, Vec start, Vec shape,
                   GLOBAL u8* RESTRICT pixels) {
    if (ITEM >= volume(shape)) return;
    const Vec at = plus(unravel(ITEM, shape), start), which = vec(at.z, (u32)at.y / tile.y, (u32)at.x / tile.x);
    const u32 y = at.y - which.y * tile.y, x = at.x - which.x * tile.x;
    GLOBAL const u8* own = samples + (i64)ravel(which, tiles) * (volume(tile) / LUMA_BLOCKS * UNIT_BLOCKS);
    GLOBAL u8* pixel = pixels + (i64)ITEM * COMPONENTS;
    const u32 unit = y / (8 * DOWN) * (tile.x / (8 * ACROSS)) + x / (8 * ACROSS);
    const int luma = own[64 * (unit * UNIT_BLOCKS + y / 8 % DOWN * ACROSS + x / 8 % ACROSS) + y % 8 * 8 + x % 8];
#if YCBCR
    const int blue = upsampled(own, tile, 1, y, x) - 128, red = upsampled(own, tile, 2, y, x) - 128;
    pixel[0] = to_byte(luma + ((91881 * red + 32768) >> 16));
    pixel[1] = to_byte(luma + ((32768 - 22554 * blue - 46802 * red) >> 16));
    pixel[2] = to_byte(luma + ((116130 * blue + 32768) >> 16));
#else
    pixel[0] = luma;
    for (int c = 1; c < COMPONENTS; c++) pixel[c] = upsampled(own, tile, c, y, x);
#endif
}
