// Grow instances into cells, by the keys and marks of algorithms/growth.py. Each thread writes one pixel of its own.
// Constants: NUMBER_BITS, FAR_KEY, MARK_BITS, NUCLEUS and MEMBRANE.

// The least key along x, for the box of `shape` at `start` in the window.
KERNEL keys_along_x(GLOBAL const u32* RESTRICT instances, Vec window, Vec start, Vec shape, i64 weight, int reach,
                    GLOBAL i64* RESTRICT keys) {
    if (ITEM >= volume(shape)) return;
    const Vec at = plus(start, unravel(ITEM, shape));
    const int pixel = ravel(at, window);
    i64 least = FAR_KEY;
    for (int step = 0; step <= reach; step++) {
        const i64 distance = (step * step * weight) << NUMBER_BITS;
        if (distance > least) break;
        const u32 left = at.x - step >= 0 ? instances[pixel - step] : 0;
        const u32 right = at.x + step < window.x ? instances[pixel + step] : 0;
        if (left && distance + left < least) least = distance + left;
        if (right && distance + right < least) least = distance + right;
    }
    keys[ITEM] = least;
}

// The least key along the axis of the unit vector `axis`, around the place `at` of an array of the shape `held`.
FUNCTION i64 least_along(GLOBAL const i64* RESTRICT keys, Vec held, Vec at, Vec axis, i64 weight, int reach) {
    const int pixel = ravel(at, held), stride = ravel(axis, held);
    const int place = axis.z ? at.z : at.y, length = axis.z ? held.z : held.y;
    i64 least = keys[pixel];
    for (int step = 1; step <= reach; step++) {
        const i64 distance = (step * step * weight) << NUMBER_BITS;
        if (distance > least) break;
        const i64 before = place - step >= 0 ? keys[pixel - step * stride] : FAR_KEY;
        const i64 after = place + step < length ? keys[pixel + step * stride] : FAR_KEY;
        const i64 key = distance + (before < after ? before : after);
        if (key < least) least = key;
    }
    return least;
}

// A pass that another one follows, for the box of `shape` at `start` in `keys`.
KERNEL keys_along(GLOBAL const i64* RESTRICT keys, Vec held, Vec start, Vec shape, Vec axis, i64 weight, int reach,
                  GLOBAL i64* RESTRICT lower) {
    if (ITEM >= volume(shape)) return;
    lower[ITEM] = least_along(keys, held, plus(start, unravel(ITEM, shape)), axis, weight, reach);
}

// The last pass. Where growth is not allowed, only the pixels of an instance belong to a cell.
KERNEL cells_along(GLOBAL const i64* RESTRICT keys, Vec held, Vec start, Vec shape, Vec axis, i64 weight, int reach,
                   i64 limit, GLOBAL const u8* RESTRICT allowed, int is_bounded, GLOBAL u32* RESTRICT cells) {
    if (ITEM >= volume(shape)) return;
    const i64 key = least_along(keys, held, plus(start, unravel(ITEM, shape)), axis, weight, reach);
    const bool is_free = !is_bounded || allowed[ITEM];
    cells[ITEM] = (key >> NUMBER_BITS) <= (is_free ? limit : 0) ? (u32)(key & ((1 << NUMBER_BITS) - 1)) : 0;
}

FUNCTION bool is_other(GLOBAL const u32* RESTRICT cells, Vec shape, Vec at, u32 cell) {
    return !contains(shape, at) || cells[ravel(at, shape)] != cell;
}

// `cells` and `marks` hold the box of `shape` at `start` in the window. The core lies at `inner` in that box.
KERNEL mark_compartments(GLOBAL const u32* RESTRICT cells, Vec shape, GLOBAL const u32* RESTRICT instances, Vec window,
                         Vec start, Vec inner, Vec core, int ndim, GLOBAL u32* RESTRICT marks) {
    if (ITEM >= volume(shape)) return;
    const Vec at = unravel(ITEM, shape);
    const u32 cell = cells[ITEM];
    u32 mark = 0;
    if (cell && contains(core, minus(at, inner))) {
        mark = cell << MARK_BITS;
        if (instances[ravel(plus(start, at), window)]) mark |= NUCLEUS;
        for (int axis = 3 - ndim; axis < 3; axis++) {
            const Vec step = vec(axis == 0, axis == 1, axis == 2);
            if (is_other(cells, shape, plus(at, step), cell) || is_other(cells, shape, minus(at, step), cell))
                mark |= MEMBRANE;
        }
    }
    marks[ITEM] = mark;
}
