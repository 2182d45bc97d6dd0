// Connected components of the links within a box of the extended box, by lock-free union-find.
// Constants: AXES (2 or 3), and TILE_*. A group joins the pixels of a tile in shared memory; then tiles are joined.
//
// links[pixel * AXES + axis] is 1 where a pixel links to the next one along an axis; x is the last axis.
// `parent` has an entry for each pixel of the box. It ends as the component's first pixel, or -1 where masked.

#define TILE vec(TILE_Z, TILE_Y, TILE_X)
#define PIXELS (TILE_Z * TILE_Y * TILE_X)

// OpenCL needs these once for each kind of memory.
#define UNION_FIND(MEMORY, find, join)                                                        \
    FUNCTION int find(volatile MEMORY int* parent, int node) {                                \
        for (int above = parent[node]; above != node;) {                                      \
            int next = parent[above];                                                         \
            if (next != above) parent[node] = next;                                           \
            node = above, above = next;                                                       \
        }                                                                                     \
        return node;                                                                          \
    }                                                                                         \
    FUNCTION void join(MEMORY int* parent, int a, int b) {                                    \
        a = find(parent, a), b = find(parent, b);                                             \
        while (a != b) {                                                                      \
            int high = max(a, b), low = min(a, b), seen = ATOMIC_CAS(&parent[high], high, low); \
            if (seen == high) break;                                                          \
            a = find(parent, seen), b = low;                                                  \
        }                                                                                     \
    }
UNION_FIND(LOCAL, find_in_tile, join_in_tile)
UNION_FIND(GLOBAL, find_in_box, join_in_box)

FUNCTION int step_along(Vec shape, int axis) { return axis == AXES - 2 ? shape.x : shape.x * shape.y; }

FUNCTION int place_along(Vec at, int axis) { return axis == AXES - 2 ? at.y : at.z; }

FUNCTION bool links_right(GLOBAL const u8* links, int pixel) { return links[pixel * AXES + AXES - 1]; }

// Whether a pixel links to the one before it along y or z. Of the links between two runs, the leftmost is enough.
FUNCTION bool needs_join(GLOBAL const u8* links, Vec extended, int pixel, int axis, bool from_left) {
    const int before = pixel - step_along(extended, axis);
    if (!links[before * AXES + axis]) return false;
    return !(from_left && links_right(links, before - 1) && links[(before - 1) * AXES + axis]);
}

KERNEL components_in_tiles(GLOBAL const int* RESTRICT filtered, GLOBAL const u8* RESTRICT links, Vec extended,
                           Vec start, Vec shape, Vec tiles, GLOBAL int* RESTRICT parent) {
    SHARED int above[PIXELS];
    SHARED u8 pending[PIXELS];  // a bit for each axis along which the pixel is yet to be joined
    const Vec which = unravel(GROUP, tiles), origin = vec(which.z * TILE_Z, which.y * TILE_Y, which.x * TILE_X);
    for (int i = THREAD; i < PIXELS; i += THREADS) {
        const Vec place = unravel(i, TILE), at = plus(origin, place);
        const int pixel = ravel(plus(at, start), extended);
        const bool real = contains(shape, at), from_left = real && place.x > 0 && links_right(links, pixel - 1);
        int axes = 0;
#pragma unroll
        for (int axis = 0; axis < AXES - 1; axis++) {
            const bool within_tile = real && place_along(place, axis) > 0;
            axes |= (within_tile && needs_join(links, extended, pixel, axis, from_left)) << axis;
        }
        above[i] = i - from_left, pending[i] = axes;
    }
    for (int length = 1; length < TILE_X; length *= 2) {  // shortens the runs; any value that a race gives is right
        BARRIER();
        for (int i = THREAD; i < PIXELS; i += THREADS) above[i] = above[above[i]];
    }
    BARRIER();
    for (int i = THREAD; i < PIXELS; i += THREADS)
        for (int axis = 0; axis < AXES - 1; axis++)
            if (pending[i] >> axis & 1) join_in_tile(above, i, i - step_along(TILE, axis));
    BARRIER();
    for (int i = THREAD; i < PIXELS; i += THREADS) {
        const Vec at = plus(origin, unravel(i, TILE));
        if (!contains(shape, at)) continue;
        const int root = ravel(plus(origin, unravel(find_in_tile(above, i), TILE)), shape);
        parent[ravel(at, shape)] = filtered[ravel(plus(at, start), extended)] == MASKED ? -1 : root;
    }
}

// A group for each tile, which it joins to those before it.
KERNEL join_tiles(GLOBAL const u8* RESTRICT links, Vec extended, Vec start, Vec shape, Vec tiles, GLOBAL int* parent) {
    const Vec which = unravel(GROUP, tiles), origin = vec(which.z * TILE_Z, which.y * TILE_Y, which.x * TILE_X);
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        const bool along_x = axis == AXES - 1;
        const Vec face = vec(axis == AXES - 3 ? 1 : TILE_Z, axis == AXES - 2 ? 1 : TILE_Y, along_x ? 1 : TILE_X);
        if ((along_x ? origin.x : place_along(origin, axis)) == 0) continue;
        for (int i = THREAD; i < volume(face); i += THREADS) {
            const Vec at = plus(origin, unravel(i, face));
            if (!contains(shape, at)) continue;
            const int pixel = ravel(plus(at, start), extended), own = ravel(at, shape);
            const bool from_left = at.x > 0 && links_right(links, pixel - 1);
            if (along_x ? from_left : needs_join(links, extended, pixel, axis, from_left))
                join_in_box(parent, own, own - (along_x ? 1 : step_along(shape, axis)));
        }
    }
}

KERNEL flatten_components(int count, GLOBAL int* parent) {
    if (ITEM >= count) return;
    int root = parent[ITEM];
    if (root < 0 || parent[root] == root) return;
    while (parent[root] != root) root = parent[root];
    parent[ITEM] = root;
}
