// The region rule. docs/algorithm.md explains why these rounds give the links of the sorted order.
// Constants: CHANNELS, AXES (2 or 3).
//
// A region is named by its first pixel, and the arrays `sizes`, `on_rim`, `best` and `target` are indexed by that name.
// A size of `min_size` or more only says that the region is settled. An edge's number is its index in `links`.

#define NO_KEY (~(u64)0)
#define HEAVY ((u64)1 << 31)

// `state` is read by the host: whether the halo is in doubt, the count of heavy edges, then each round's edge count.
#define IN_DOUBT 0
#define HEAVY_COUNT 1

typedef struct ALIGNED(16) {
    u64 key;  // weight << 32 | number
    int a, b;
} Edge;

typedef struct {
    u64 weight;
    u64 slot;  // in the list of edges
} HeavyEdge;

FUNCTION int stride(Vec shape, int axis) { return axis == AXES - 1 ? 1 : axis == AXES - 2 ? shape.x : shape.x * shape.y; }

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

// The first of `wanted` slots in a list. All threads of a group call it, and it costs the group one global atomic.
FUNCTION int reserve(LOCAL int* group_slots, GLOBAL int* count, int wanted) {
    if (THREAD == 0) group_slots[0] = 0;
    BARRIER();
    int mine = wanted ? ATOMIC_ADD(&group_slots[0], wanted) : 0;
    BARRIER();
    if (THREAD == 0 && group_slots[0]) group_slots[1] = ATOMIC_ADD(count, group_slots[0]);
    BARRIER();
    return group_slots[1] + mine;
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

// Whether an edge comes last among the four round a square of pixels. Its ends are joined before its turn.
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

// `sizes` and `on_rim` start as zeros.
KERNEL measure_regions(GLOBAL const int* RESTRICT parent, Vec shape, Vec inside_start, Vec inside_shape, int min_size,
                       GLOBAL int* sizes, GLOBAL u8* on_rim, GLOBAL u64* best) {
    if (ITEM >= volume(shape) || parent[ITEM] < 0) return;
    const int region = parent[ITEM];
    if (region == ITEM) best[region] = NO_KEY;
    if (sizes[region] < min_size) ATOMIC_ADD(&sizes[region], 1);
    if (!contains(inside_shape, minus(unravel(ITEM, shape), inside_start))) on_rim[region] = 1;
}

// List the edges that may yet become links. A weight too large for a key is listed in `heavy`.
KERNEL list_edges(GLOBAL const int* RESTRICT filtered, GLOBAL const u32* RESTRICT weights,
                  GLOBAL const int* RESTRICT parent, GLOBAL const int* RESTRICT sizes, Vec shape, int min_size,
                  GLOBAL Edge* RESTRICT edges, GLOBAL HeavyEdge* heavy, GLOBAL int* state, int count_at) {
    SHARED int group_slots[2];
    const int a = ITEM < volume(shape) ? parent[ITEM] : -1;
    const Vec at = unravel(ITEM, shape);
    int nexts[AXES], wanted = 0;
    for (int axis = 0; axis < AXES; axis++) {
        int next = a < 0 ? -1 : neighbour(ITEM, at, shape, axis), b = next < 0 ? -1 : parent[next];
        bool matters = b >= 0 && a != b && min(sizes[a], sizes[b]) < min_size && !tops_a_square(weights, shape, ITEM, axis);
        nexts[axis] = matters ? next : -1;
        wanted += matters;
    }
    int slot = reserve(group_slots, &state[count_at], wanted);
    for (int axis = 0; axis < AXES; axis++) {
        if (nexts[axis] < 0) continue;
        const u64 weight = weights[ITEM * AXES + axis];
        if (weight == HEAVY) {
            HeavyEdge entry = {weigh(filtered, volume(shape), ITEM, nexts[axis]), (u64)slot};
            heavy[ATOMIC_ADD(&state[HEAVY_COUNT], 1)] = entry;
        }
        Edge edge = {weight << 32 | (u32)(ITEM * AXES + axis), a, parent[nexts[axis]]};
        edges[slot++] = edge;
    }
}

// The host has replaced each heavy weight by its rank among them, which keeps their order and fits a key.
KERNEL rank_heavy_edges(GLOBAL const HeavyEdge* heavy, int count, GLOBAL Edge* edges) {
    if (ITEM < count) edges[heavy[ITEM].slot].key += heavy[ITEM].weight << 32;
}

// A round, step 1: keep the edges that still leave a small region, and offer each to its small ends.
KERNEL offer_edges(GLOBAL const Edge* RESTRICT edges, GLOBAL const int* RESTRICT parent, GLOBAL const int* RESTRICT sizes,
                   int min_size, GLOBAL Edge* RESTRICT kept, GLOBAL u64* best, GLOBAL int* state, int count_at) {
    SHARED int group_slots[2];
    const int count = state[count_at - 1];
    for (int first = GROUP * THREADS; first < count; first += GROUPS * THREADS) {
        Edge edge = {0, 0, 0};
        bool matters = false;
        if (first + THREAD < count) {
            edge = edges[first + THREAD];
            edge.a = parent[edge.a], edge.b = parent[edge.b];
            if (edge.a != edge.b) {
                bool small_a = sizes[edge.a] < min_size, small_b = sizes[edge.b] < min_size;
                if (small_a && edge.key < best[edge.a]) ATOMIC_MIN64(&best[edge.a], edge.key);
                if (small_b && edge.key < best[edge.b]) ATOMIC_MIN64(&best[edge.b], edge.key);
                matters = small_a || small_b;
            }
        }
        int slot = reserve(group_slots, &state[count_at], matters);
        if (matters) kept[slot] = edge;
    }
}

// Step 2: each small region's lowest edge is a link. Two regions that chose the same edge become one.
KERNEL choose_edges(GLOBAL const Edge* RESTRICT edges, GLOBAL const u64* RESTRICT best, Vec shape, Vec core_start,
                    Vec core_shape, GLOBAL int* parent, GLOBAL int* sizes, GLOBAL u8* on_rim, GLOBAL int* target,
                    GLOBAL u8* links, GLOBAL int* state, int count_at) {
    for (int e = ITEM; e < state[count_at]; e += GROUPS * THREADS) {
        const Edge edge = edges[e];
        const bool by_a = best[edge.a] == edge.key, by_b = best[edge.b] == edge.key;
        if (!by_a && !by_b) continue;
        const int number = (int)(u32)edge.key;
        const bool from_rim = (by_a && on_rim[edge.a]) || (by_b && on_rim[edge.b]);
        links[number] = 1;
        if (from_rim && contains(core_shape, minus(unravel(number / AXES, shape), core_start))) state[IN_DOUBT] = 1;
        if (by_b) target[edge.b] = edge.a;
        if (by_a) target[edge.a] = by_b ? -1 : edge.b;
        if (by_a && by_b) {
            parent[edge.b] = edge.a;
            sizes[edge.a] += sizes[edge.b];
            sizes[edge.b] = 0;
            on_rim[edge.a] = from_rim;
        }
    }
}

FUNCTION void settle(int region, GLOBAL const int* target, int min_size, GLOBAL int* sizes) {
    int total = sizes[region];
    for (int along = target[region]; along >= 0 && total < min_size;) {
        total += sizes[along];
        if (total < min_size) along = target[along];
    }
    if (total >= min_size) sizes[region] = min_size;
}

// Step 3: a region is settled if its chain of lowest edges holds `min_size` pixels. Meeting a region that another
// thread has just settled only shortens the walk.
KERNEL settle_regions(GLOBAL const Edge* RESTRICT edges, GLOBAL const int* RESTRICT target, int min_size, GLOBAL int* sizes,
                      GLOBAL u64* best, GLOBAL const int* state, int count_at) {
    for (int e = ITEM; e < state[count_at]; e += GROUPS * THREADS) {
        const Edge edge = edges[e];
        const bool by_a = best[edge.a] == edge.key, by_b = best[edge.b] == edge.key;
        if (by_a) best[edge.a] = NO_KEY;
        if (by_b) best[edge.b] = NO_KEY;
        if (by_a || by_b) settle(by_a ? edge.a : edge.b, target, min_size, sizes);
    }
}
