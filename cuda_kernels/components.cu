// Connected components of the links within a box of the extended box, by lock-free union-find.
// Constants: AXES (2 or 3), and WORD (the most pixels that a thread scans along x).
//
// links[pixel * AXES + axis] is 1 where a pixel links to the next one along an axis; x is the last axis.
// `parent` has an entry for each pixel of the box. It ends as the component's first pixel, or -1 where masked.

FUNCTION bool links_right(GLOBAL const u8* links, int pixel) { return links[pixel * AXES + AXES - 1]; }

FUNCTION int find_root(volatile GLOBAL int* parent, int node) {
    for (int above = parent[node]; above != node;) {
        int next = parent[above];
        if (next != above) parent[node] = next;
        node = above, above = next;
    }
    return node;
}

FUNCTION void join(GLOBAL int* parent, int a, int b) {
    a = find_root(parent, a), b = find_root(parent, b);
    while (a != b) {
        int high = max(a, b), low = min(a, b), seen = ATOMIC_CAS(&parent[high], high, low);
        if (seen == high) break;
        a = find_root(parent, seen), b = low;
    }
}

// Point each pixel at the start of its run along x, looking no further than its word.
KERNEL start_components(GLOBAL const int* RESTRICT filtered, GLOBAL const u8* RESTRICT links, Vec extended, Vec start,
                        Vec shape, GLOBAL int* RESTRICT parent) {
    if (ITEM >= volume(shape)) return;
    const Vec at = unravel(ITEM, shape);
    const int pixel = ravel(plus(at, start), extended);
    int back = 0;
    while (back < at.x % WORD && links_right(links, pixel - back - 1)) back++;
    parent[ITEM] = filtered[pixel] == MASKED ? -1 : ITEM - back;
}

KERNEL join_components(GLOBAL const u8* RESTRICT links, Vec extended, Vec start, Vec shape, GLOBAL int* parent) {
    if (ITEM >= volume(shape)) return;
    const Vec at = unravel(ITEM, shape);
    const int pixel = ravel(plus(at, start), extended);
    const bool from_left = at.x > 0 && links_right(links, pixel - 1);
    if (from_left && at.x % WORD == 0) join(parent, ITEM, ITEM - 1);
    for (int axis = 0; axis < AXES - 1; axis++) {
        const bool along_y = axis == AXES - 2;
        if ((along_y ? at.y : at.z) == 0) continue;
        const int before = pixel - (along_y ? extended.x : extended.x * extended.y);
        if (!links[before * AXES + axis]) continue;
        // Of the links between two runs, the leftmost is enough.
        if (from_left && links_right(links, before - 1) && links[(before - 1) * AXES + axis]) continue;
        join(parent, ITEM, ITEM - (along_y ? shape.x : shape.x * shape.y));
    }
}

KERNEL flatten_components(int count, GLOBAL int* parent) {
    if (ITEM >= count) return;
    int root = parent[ITEM];
    if (root < 0) return;
    while (parent[root] != root) root = parent[root];
    parent[ITEM] = root;
}
