// Paint a block of final labels, for pack.cu. Constants: LABEL (the type), and WORD.

// Write the box of `shape` at `start` in a chunk to `at` in `labels`. `table` gives each fragment's label.
KERNEL paint_runs(GLOBAL const u32* RESTRICT starts, GLOBAL const int* RESTRICT first_runs, Vec words,
                  GLOBAL const u32* RESTRICT values, GLOBAL const LABEL* RESTRICT table, Vec start, Vec shape,
                  GLOBAL LABEL* RESTRICT labels, Vec labels_shape, Vec at) {
    if (ITEM >= volume(shape)) return;
    const Vec place = unravel(ITEM, shape), from = plus(start, place);
    const int word = ravel(vec(from.z, from.y, from.x / WORD), words);
    const int run = first_runs[word] + POPCOUNT(starts[word] << (WORD - 1 - from.x % WORD)) - 1;
    labels[ravel(plus(at, place), labels_shape)] = table[values[run]];
}

// The labels of pixels from their nearest centres. `features` has their first channel.
KERNEL paint_clusters(GLOBAL const int* RESTRICT features, GLOBAL const int* RESTRICT nearest, int count,
                      GLOBAL LABEL* RESTRICT labels) {
    if (ITEM < count) labels[ITEM] = features[ITEM] == MASKED ? 0 : nearest[ITEM] + 1;
}
