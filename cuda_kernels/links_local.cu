// The rounds of links.cu within one tile, in shared memory. They find most links, and leave the others to those rounds.
// Constants: TILE_*, and EDGE_ROOM (the most edges of a tile that take part).
//
// A small region takes part if all its pixels are in the tile, and none is on the rim. Any other small region is
// *frozen*: it chooses no edge, and a chain ends before it. So is whatever lies beyond the tile.

#define TILE vec(TILE_Z, TILE_Y, TILE_X)
#define PIXELS (TILE_Z * TILE_Y * TILE_X)
#define BEFORE vec(AXES == 3, 1, 1)  // the edges into a tile start so far before it
#define WITH_BEFORE plus(TILE, BEFORE)
#define NUMBER_BITS 14  // of a key. An edge too heavy for the others comes after all that fit, and is left out.
#define NO_LOCAL_KEY (~0u)

// Nodes are indexed by a region's first pixel in the tile. Two more stand for all settled and all frozen regions.
#define SETTLED PIXELS
#define FROZEN (PIXELS + 1)
#define NOWHERE 0xffff
#define LARGE 0xffff

typedef struct ALIGNED(8) {
    u32 best;
    u16 size;  // LARGE once settled; 0 if it is frozen, or part of `next`
    u16 next;
} LocalNode;

typedef struct ALIGNED(8) {
    u32 key;  // weight << NUMBER_BITS | its number among the edges of WITH_BEFORE
    u16 a, b;
} LocalEdge;

FUNCTION bool is_small(LocalNode node) { return node.size != 0 && node.size != LARGE; }

FUNCTION bool is_merged(LocalNode node) { return node.size == 0 && node.next != NOWHERE; }

// The node of the pixel at a place in the tile. Its `size` is set too, if it takes part.
FUNCTION int local_node(GLOBAL const int* parent, GLOBAL const Node* nodes, Vec shape, Vec origin, Vec place,
                        int min_size, int* size) {
    const Vec at = plus(origin, place);
    const int root = contains(shape, at) ? parent[ravel(at, shape)] : -1;
    if (root < 0) return FROZEN;
    const Node node = nodes[root];
    *size = node.mass >> 1;
    if (*size >= min_size) return SETTLED;
    return node.mass & 1 || node.next == IN_SEVERAL_TILES ? FROZEN : ravel(minus(unravel(root, shape), origin), TILE);
}

// Afterwards `parent` and `nodes` describe the regions as they have grown, and `links` has their links.
KERNEL link_in_tiles(GLOBAL const u32* RESTRICT weights, GLOBAL int* parent, Vec shape, Vec tiles, GLOBAL Node* nodes,
                     int min_size, GLOBAL u8* RESTRICT links) {
    SHARED_LARGE(u64, memory, PIXELS + 2 + EDGE_ROOM + PIXELS / 4);
    LOCAL LocalNode* regions = (LOCAL LocalNode*)memory;
    LOCAL LocalEdge* edges = (LOCAL LocalEdge*)(memory + PIXELS + 2);
    LOCAL u16* owners = (LOCAL u16*)(memory + PIXELS + 2 + EDGE_ROOM);  // each pixel's node, at the start
    SHARED int kept, merged;
    const Vec which = unravel(GROUP, tiles), origin = vec(which.z * TILE_Z, which.y * TILE_Y, which.x * TILE_X);

    for (int i = THREAD; i < PIXELS + 2; i += THREADS) {
        int size = 0;
        if (i < PIXELS) owners[i] = local_node(parent, nodes, shape, origin, unravel(i, TILE), min_size, &size);
        const bool is_root = i < PIXELS && owners[i] == i;
        const LocalNode node = {NO_LOCAL_KEY, (u16)(i == SETTLED ? LARGE : is_root ? size : 0), NOWHERE};
        regions[i] = node;
    }
    if (THREAD == 0) kept = 0;
    BARRIER();

    for (int i = THREAD; i < volume(WITH_BEFORE); i += THREADS) {
        const Vec from = minus(unravel(i, WITH_BEFORE), BEFORE);
        const int pixel = ravel(plus(origin, from), shape);
        const int a = contains(TILE, from) ? owners[ravel(from, TILE)] : FROZEN;
#pragma unroll
        for (int axis = 0; axis < AXES; axis++) {
            const Vec to = plus(from, vec(axis == AXES - 3, axis == AXES - 2, axis == AXES - 1));
            const int b = contains(TILE, to) ? owners[ravel(to, TILE)] : FROZEN;
            if (a == b || min(a, b) >= PIXELS || !contains(shape, plus(origin, from))) continue;
            const u32 weight = weights[pixel * AXES + axis];
            if (weight >= NO_LOCAL_KEY >> NUMBER_BITS || tops_a_square(weights, shape, pixel, axis)) continue;
            const LocalEdge edge = {weight << NUMBER_BITS | (i * AXES + axis), (u16)a, (u16)b};
            const int slot = ATOMIC_ADD(&kept, 1);
            if (slot < EDGE_ROOM) edges[slot] = edge;
            if (slot >= EDGE_ROOM && a < PIXELS) regions[a].size = 0;
            if (slot >= EDGE_ROOM && b < PIXELS) regions[b].size = 0;
        }
    }
    BARRIER();

    int count = min(kept, EDGE_ROOM);
    for (bool more = true; more;) {
        BARRIER();
        if (THREAD == 0) kept = merged = 0;
        for (int first = 0; first < count; first += THREADS) {  // as offer_edges
            LocalEdge edge = {0, 0, 0};
            if (first + THREAD < count) edge = edges[first + THREAD];
            BARRIER();
            if (edge.a != edge.b) {
                LocalNode a = regions[edge.a], b = regions[edge.b];
                if (is_merged(a)) edge.a = a.next, a = regions[edge.a];
                if (is_merged(b)) edge.b = b.next, b = regions[edge.b];
                if (edge.a != edge.b && (is_small(a) || is_small(b))) {
                    if (is_small(a) && edge.key < a.best) ATOMIC_MIN(&regions[edge.a].best, edge.key);
                    if (is_small(b) && edge.key < b.best) ATOMIC_MIN(&regions[edge.b].best, edge.key);
                    edges[ATOMIC_ADD(&kept, 1)] = edge;
                }
            }
        }
        BARRIER();
        count = kept;

        for (int e = THREAD; e < count; e += THREADS) {  // as choose_edges
            const LocalEdge edge = edges[e];
            const LocalNode a = regions[edge.a], b = regions[edge.b];
            const bool by_a = a.best == edge.key, by_b = b.best == edge.key;
            if (by_a == by_b ? !by_a : by_a ? a.next == edge.b : b.next == edge.a) continue;
            const int number = edge.key & ((1 << NUMBER_BITS) - 1);
            const Vec from = minus(unravel(number / AXES, WITH_BEFORE), BEFORE);
            links[ravel(plus(origin, from), shape) * AXES + number % AXES] = 1;
            if (by_b) regions[edge.b].next = edge.a;
            if (by_a) regions[edge.a].next = by_b ? NOWHERE : edge.b;
            if (by_a && by_b) regions[edge.a].size = a.size + b.size, regions[edge.b].size = 0, merged = 1;
        }
        BARRIER();
        more = merged;

        for (int e = THREAD; e < count; e += THREADS) {  // as settle_regions
            const LocalEdge edge = edges[e];
            const bool by_a = regions[edge.a].best == edge.key;
            if (!by_a && regions[edge.b].best != edge.key) continue;
            LOCAL LocalNode* region = &regions[by_a ? edge.a : edge.b];
            LocalNode along = *region;
            const bool grew = along.next == NOWHERE;
            int size = along.size;
            while (size < min_size && along.next != NOWHERE)
                along = regions[along.next], size += along.size == LARGE ? min_size : along.size;
            if (size >= min_size) region->size = LARGE;
            if (size >= min_size || grew) region->best = NO_LOCAL_KEY;
        }
    }
    BARRIER();

    for (int i = THREAD; i < PIXELS; i += THREADS) {
        int node = owners[i];
        if (node >= PIXELS) continue;
        while (is_merged(regions[node])) node = regions[node].next;
        const int root = ravel(plus(origin, unravel(node, TILE)), shape), size = regions[node].size;
        parent[ravel(plus(origin, unravel(i, TILE)), shape)] = root;
        if (node == i && size) nodes[root].mass = 2 * (size == LARGE ? min_size : size);
    }
}
