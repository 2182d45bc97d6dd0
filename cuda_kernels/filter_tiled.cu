// The fast mean-shift filter. pipeline/backends/gpu/filter.py says when it applies, and sets its constants.
//
// A group keeps a tile and its halo in shared memory, with 16 bits for a feature. tile.cuh has the layout, and
// window_integers.cuh or window_halves.cuh the cells. A thread takes the tile's next pixel as soon as its own has
// converged, so no lane waits for the slowest. Once none is left to take, the centres that still move are handed to the
// first threads every few steps, which keeps whole warps from running for a few of them.
//
// Where a complete halo would leave no room for a tile, it is cut short (SPILLS). The few pixels whose centres then
// drift out of it are listed, and filter_general.cu filters those.

#define TILE vec(TILE_Z, TILE_Y, TILE_X)
#define HALO vec(HALO_Z, HALO_Y, HALO_X)
#define HELD vec(HELD_Z, HELD_Y, HELD_X)
#define FEW_STEPS 3

typedef struct {
    Vec pixel;
    Centre centre;
} Handover;

// `half_lengths` is MeanShift.half_lengths along the lines.
// With SPILLS, `spilled` starts with a count of 0, which the listed pixels follow. Each thread has one of `handovers`.
KERNEL filter_tiled(GLOBAL const int* RESTRICT features, Vec window, Vec start, Vec shape,
                    GLOBAL const i16* RESTRICT half_lengths, GLOBAL int* RESTRICT filtered, int bias,
                    GLOBAL int* spilled, GLOBAL Handover* handovers) {
    SHARED_LARGE(Cell, tile, PLANES * CELLS);
    SHARED Reach reaches[REACHES];
    SHARED int taken, handed;
    const Vec tiles = vec(1, (shape.y + TILE_Y - 1) / TILE_Y, (shape.x + TILE_X - 1) / TILE_X);
    const Vec place = unravel(GROUP, tiles), origin = vec(place.z * TILE_Z, place.y * TILE_Y, place.x * TILE_X);
    const Vec corner = minus(origin, HALO);

    for (int i = THREAD; i < CELLS; i += THREADS) {
        const Vec first = plus(plus(start, corner), unravel(CELL_X * i, HELD));
        int sources[CELL_X];
#pragma unroll
        for (int x = 0; x < CELL_X; x++) {
            const Vec at = plus(first, vec(0, 0, x));
            sources[x] = contains(window, at) && features[ravel(at, window)] != MASKED ? ravel(at, window) : -1;
        }
        fill_cell(tile + i, features, volume(window), sources, bias);
    }
    for (int i = THREAD; i < REACHES; i += THREADS) reaches[i] = half_lengths[half_length_for(i)] + 1;
    if (THREAD == 0) taken = 0;
    BARRIER();

    Centre centre;
    Vec pixel;
    bool moving = false;
    for (int round = 0, left = 1; left; round++) {
        for (int step = 0; ANY_LANE(round ? moving && step < FEW_STEPS : *(volatile LOCAL int*)&taken < volume(TILE));
             step++) {
            bool busy = moving;
            if (!busy && !round) {
                const int next = ATOMIC_ADD(&taken, 1);
                pixel = plus(unravel(next, TILE), HALO);
                busy = next < volume(TILE) && contains(shape, plus(corner, pixel));
                moving = busy && read_pixel(tile, ravel(pixel, HELD), centre.feature);
                centre.at = vec(0, 0, 0), centre.iterations = 0;
            }
            JOIN_LANES();
            const bool masked = !moving;
            if (moving) {
                Sums sums;
                sum_window(tile, reaches, pixel, &centre, &sums);
                moving = step_centre(&centre, &sums);
            }
            const bool spills = SPILLS && moving && !is_held(plus(pixel, window_offset(pixel, &centre)));
            moving = moving && !spills;
            if (busy && !moving) {
                const int target = ravel(plus(corner, pixel), shape);
                if (spills) spilled[1 + ATOMIC_ADD(spilled, 1)] = target;
#pragma unroll
                for (int c = 0; c < CHANNELS; c++)
                    filtered[(i64)c * volume(shape) + target] = !masked ? centre.feature[c] + bias : c ? 0 : MASKED;
            }
        }

        MEMORY_BARRIER();
        if (THREAD == 0) handed = 0;
        BARRIER();
        if (moving) {
            const Handover own = {pixel, centre};
            handovers[GROUP * THREADS + ATOMIC_ADD(&handed, 1)] = own;
        }
        MEMORY_BARRIER();
        left = handed, moving = THREAD < left;
        if (moving) pixel = handovers[ITEM].pixel, centre = handovers[ITEM].centre;
    }
}
