// The region rule, in rounds like those of Boruvka's algorithm. docs/algorithm.md explains why they give the same links
// as Kruskal's algorithm, which goes through the edges in sorted order.
// Constants: CHANNELS, AXES (2 or 3), TILE_* (of links_local.cu, which runs before the rounds here), and
// IN_DOUBT and HEAVY_COUNT, which index the `state` that the host reads.
//
// A region is named by one of its pixels, which indexes `nodes`. An edge's number is its index in `links`.
//
// Each group owns a tile of the extended box, and the stretch of `edges` that lists the tile's remaining edges;
// `counts` has their number. Scattered reads of nodes limit a round's speed, so a node is one 16-byte read, and a
// group's nodes lie close together.

#define NO_KEY (~(u64)0)
#define HEAVY ((u64)1 << 31)
#define IN_SEVERAL_TILES (-2)  // in place of a `next` of -1, for a small region that lies in more than one tile

typedef struct ALIGNED(16) {
    u64 best;  // the key of the lowest edge offered in this round
    int mass;  // 2 * size, plus 1 on the rim; 0 once it is part of `next`. From 2 * min_size it only says "settled".
    int next;  // the region across its lowest edge, or -1 at the end of a chain
} Node;

typedef struct ALIGNED(16) {
    u64 key;  // weight << 32 | number
    int a, b;
} Edge;

typedef struct {
    u64 weight;
    u64 slot;  // in `edges`
} HeavyEdge;

FUNCTION int stride(Vec shape, int axis) {
    return axis == AXES - 1 ? 1 : axis == AXES - 2 ? shape.x : shape.x * shape.y;
}

// The next pixel along an axis, or -1.
FUNCTION int neighbour(int pixel, Vec at, Vec shape, int axis) {
    int left = axis == AXES - 1 ? shape.x - at.x : axis == AXES - 2 ? shape.y - at.y : shape.z - at.z;
    return left > 1 ? pixel + stride(shape, axis) : -1;
}

FUNCTION u64 weigh(GLOBAL const int* filtered, i64 plane, int p, int q) {
    u64 weight = 0;
    for (int c = 0; c < CHANNELS; c++) {
        i64 difference = filtered[c * plane + p] - filtered[c * plane + q];
        weight += difference * difference;
    }
    return weight;
}

// `weights` has an entry for each edge's number. It is HEAVY where the weight is that or more, or there is no edge.
KERNEL link_close(GLOBAL const int* RESTRICT filtered, Vec shape, u64 link_weight, GLOBAL u8* RESTRICT links,
                  GLOBAL u32* RESTRICT weights) {
    if (ITEM >= volume(shape)) return;
    const Vec at = unravel(ITEM, shape);
    for (int axis = 0; axis < AXES; axis++) {
        int next = neighbour(ITEM, at, shape, axis);
        bool exists = next >= 0 && filtered[ITEM] != MASKED && filtered[next] != MASKED;
        u64 weight = exists ? weigh(filtered, volume(shape), ITEM, next) : NO_KEY;
        links[ITEM * AXES + axis] = weight < link_weight;
        weights[ITEM * AXES + axis] = (u32)min(weight, HEAVY);
    }
}

FUNCTION bool comes_before(GLOBAL const u32* weights, int other, int edge) {
    return weights[other] < min(weights[edge] + (other < edge), (u32)HEAVY);
}

// Whether an edge sorts last among the four around a square of pixels. The other three then join its ends first.
FUNCTION bool tops_a_square(GLOBAL const u32* weights, Vec shape, int pixel, int axis) {
    const int edge = pixel * AXES + axis;
#pragma unroll
    for (int across = 0; across < AXES; across++) {
        for (int side = -1; side <= 1 && across != axis; side += 2) {
            const int corner = pixel + min(side, 0) * stride(shape, across);
            if (corner >= 0 && comes_before(weights, corner * AXES + across, edge) &&
                comes_before(weights, (corner + stride(shape, axis)) * AXES + across, edge) &&
                comes_before(weights, edge + side * stride(shape, across) * AXES, edge))
                return true;
        }
    }
    return false;
}

KERNEL start_nodes(GLOBAL const int* RESTRICT parent, int count, GLOBAL Node* RESTRICT nodes) {
    const Node node = {NO_KEY, 0, -1};
    if (ITEM < count && parent[ITEM] == ITEM) nodes[ITEM] = node;
}

// Give each region its mass. A pixel outside the box at `inside_start` is on the rim.
KERNEL measure_regions(GLOBAL const int* RESTRICT parent, Vec shape, Vec inside_start, Vec inside_shape, int min_size,
                       GLOBAL Node* nodes) {
    if (ITEM >= volume(shape) || parent[ITEM] < 0) return;
    GLOBAL Node* node = &nodes[parent[ITEM]];
    if (node->mass >= 2 * min_size) return;
    const Vec at = unravel(ITEM, shape), first = unravel(parent[ITEM], shape);
    ATOMIC_ADD(&node->mass, 2);
    if (!contains(inside_shape, minus(at, inside_start))) ATOMIC_OR(&node->mass, 1);
    if ((at.z ^ first.z) >= TILE_Z || (at.y ^ first.y) >= TILE_Y || (at.x ^ first.x) >= TILE_X)
        node->next = IN_SEVERAL_TILES;
}

// List the edges that may yet become links. `tiles` is how many tiles there are along each axis.
KERNEL list_edges(GLOBAL const u32* RESTRICT weights, GLOBAL const int* RESTRICT parent, Vec shape, Vec tile, Vec tiles,
                  GLOBAL Edge* RESTRICT edges, GLOBAL int* RESTRICT counts, int room, GLOBAL const Node* RESTRICT nodes,
                  int min_size, GLOBAL int* state) {
    SHARED int listed;
    if (THREAD == 0) listed = 0;
    BARRIER();
    const Vec place = unravel(GROUP, tiles), origin = vec(place.z * tile.z, place.y * tile.y, place.x * tile.x);
    for (int i = THREAD; i < volume(tile); i += THREADS) {
        const Vec at = plus(origin, unravel(i, tile));
        const int pixel = ravel(at, shape), a = contains(shape, at) ? parent[pixel] : -1;
        for (int axis = 0; axis < AXES && a >= 0; axis++) {
            const int next = neighbour(pixel, at, shape, axis), b = next < 0 ? -1 : parent[next];
            if (b < 0 || a == b || min(nodes[a].mass, nodes[b].mass) >= 2 * min_size) continue;
            if (tops_a_square(weights, shape, pixel, axis)) continue;
            const u64 weight = weights[pixel * AXES + axis];
            const Edge edge = {weight << 32 | (u32)(pixel * AXES + axis), a, b};
            edges[(i64)GROUP * room + ATOMIC_ADD(&listed, 1)] = edge;
            if (weight == HEAVY) ATOMIC_ADD(&state[HEAVY_COUNT], 1);
        }
    }
    BARRIER();
    if (THREAD == 0) counts[GROUP] = listed;
}

// List the weights that are too large for a key. `found` starts as 0.
KERNEL find_heavy_edges(GLOBAL const Edge* edges, GLOBAL const int* counts, int room, GLOBAL const int* filtered,
                        Vec shape, GLOBAL HeavyEdge* heavy, GLOBAL int* found) {
    for (int e = THREAD; e < counts[GROUP]; e += THREADS) {
        const u64 slot = (u64)GROUP * room + e, key = edges[slot].key;
        if (key >> 32 != HEAVY) continue;
        const int pixel = (u32)key / AXES, next = pixel + stride(shape, (u32)key % AXES);
        const HeavyEdge entry = {weigh(filtered, volume(shape), pixel, next), slot};
        heavy[ATOMIC_ADD(found, 1)] = entry;
    }
}

// The host has replaced each heavy weight by its rank among them, which keeps their order and fits a key.
KERNEL rank_heavy_edges(GLOBAL const HeavyEdge* heavy, int count, GLOBAL Edge* edges) {
    if (ITEM < count) edges[heavy[ITEM].slot].key += heavy[ITEM].weight << 32;
}

// A round, step 1: keep the edges that still leave a small region, and offer each to its small ends.
// While heavy edges wait for their ranks none is offered, so the rounds do nothing.
KERNEL offer_edges(GLOBAL Edge* edges, GLOBAL int* counts, int room, GLOBAL Node* nodes, int min_size,
                   GLOBAL int* state, int count_at) {
    SHARED int kept;
    const int count = state[HEAVY_COUNT] ? 0 : counts[GROUP];
    edges += (i64)GROUP * room;
    if (THREAD == 0) kept = 0;
    for (int first = 0; first < count; first += THREADS) {
        Edge edge = {0, 0, 0};
        if (first + THREAD < count) edge = edges[first + THREAD];
        MEMORY_BARRIER();  // the list is compacted in place, over edges that have been read
        if (edge.a != edge.b) {
            Node a = nodes[edge.a], b = nodes[edge.b];
            if (a.mass == 0) edge.a = a.next, a = nodes[edge.a];
            if (b.mass == 0) edge.b = b.next, b = nodes[edge.b];
            if (edge.a != edge.b && min(a.mass, b.mass) < 2 * min_size) {
                if (a.mass < 2 * min_size && edge.key < a.best) ATOMIC_MIN64(&nodes[edge.a].best, edge.key);
                if (b.mass < 2 * min_size && edge.key < b.best) ATOMIC_MIN64(&nodes[edge.b].best, edge.key);
                edges[ATOMIC_ADD(&kept, 1)] = edge;
            }
        }
    }
    BARRIER();
    if (THREAD == 0 && count) counts[GROUP] = kept, ATOMIC_ADD(&state[count_at], kept);
}

// Step 2: each small region's lowest edge is a link. Two regions that chose the same edge become one.
KERNEL choose_edges(GLOBAL const Edge* RESTRICT edges, GLOBAL const int* RESTRICT counts, int room, GLOBAL Node* nodes,
                    Vec shape, Vec core_start, Vec core_shape, GLOBAL u8* RESTRICT links, GLOBAL int* state) {
    for (int e = THREAD; e < counts[GROUP]; e += THREADS) {
        const Edge edge = edges[(i64)GROUP * room + e];
        const Node a = nodes[edge.a], b = nodes[edge.b];
        const bool by_a = a.best == edge.key, by_b = b.best == edge.key;
        // A region that is still waiting on the same edge has nothing to add.
        if (by_a == by_b ? !by_a : by_a ? a.next == edge.b : b.next == edge.a) continue;
        const int number = (int)(u32)edge.key, on_rim = ((by_a ? a.mass : 0) | (by_b ? b.mass : 0)) & 1;
        links[number] = 1;
        if (on_rim && contains(core_shape, minus(unravel(number / AXES, shape), core_start))) state[IN_DOUBT] = 1;
        if (by_b) nodes[edge.b].next = edge.a;
        if (by_a) nodes[edge.a].next = by_b ? -1 : edge.b;
        if (by_a && by_b) nodes[edge.a].mass = (a.mass & ~1) + (b.mass & ~1) + on_rim, nodes[edge.b].mass = 0;
    }
}

// Step 3: a region is settled if its chain of lowest edges holds `min_size` pixels. Meeting a region that another
// thread has just settled only shortens the walk. A region that waits keeps its lowest edge; one that grew looks again.
KERNEL settle_regions(GLOBAL const Edge* RESTRICT edges, GLOBAL const int* RESTRICT counts, int room,
                      GLOBAL Node* nodes, int min_size) {
    for (int e = THREAD; e < counts[GROUP]; e += THREADS) {
        const Edge edge = edges[(i64)GROUP * room + e];
        const bool by_a = nodes[edge.a].best == edge.key;
        if (!by_a && nodes[edge.b].best != edge.key) continue;
        GLOBAL Node* region = &nodes[by_a ? edge.a : edge.b];
        Node along = *region;
        const bool grew = along.next < 0;
        int size = along.mass >> 1;
        while (size < min_size && along.next >= 0) along = nodes[along.next], size += along.mass >> 1;
        if (size >= min_size) region->mass = 2 * min_size;
        if (size >= min_size || grew) region->best = NO_KEY;
    }
}
