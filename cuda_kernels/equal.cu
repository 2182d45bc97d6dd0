// The links between neighbours that have the same number, other than 0. Constants: AXES, and NUMBER (the type).

// `numbers` has the shape `window`, which starts at the core.
KERNEL link_equal(GLOBAL const NUMBER* RESTRICT numbers, Vec window, Vec core, GLOBAL u8* RESTRICT links,
                  GLOBAL u8* RESTRICT kept) {
    if (ITEM >= volume(core)) return;
    const Vec at = unravel(ITEM, core);
    const NUMBER own = numbers[ravel(at, window)];
    kept[ITEM] = own != 0;
#pragma unroll
    for (int axis = 3 - AXES; axis < 3; axis++) {
        const Vec next = plus(at, vec(axis == 0, axis == 1, axis == 2));
        links[ITEM * AXES + axis - (3 - AXES)] = own && contains(window, next) && numbers[ravel(next, window)] == own;
    }
}
