// Each cluster's integer sums. pipeline/algorithms/kmeans.py gives the columns of a row.
// Constants: LIMBS, LIMB_BITS, SUMS_AT.

// Threads add into `copies` tables, so that few meet at one address. `weights` is read only if `weighted`.
KERNEL tally_clusters(GLOBAL const int* RESTRICT points, int count, int features, GLOBAL const i64* RESTRICT weights,
                      int weighted, GLOBAL const int* RESTRICT labels, GLOBAL const i64* RESTRICT distances,
                      int clusters, int copies, GLOBAL i64* tables) {
    int p = ITEM;
    if (p >= count || points[p] == MASKED) return;
    GLOBAL i64* row = tables + (i64)(p % copies * clusters + labels[p]) * (SUMS_AT + features);
    i64 weight = weighted ? weights[p] : 1;
    ATOMIC_ADD64(row, weight);
    for (int l = 0; l < LIMBS; l++) {
        i64 limb = distances[p] >> l * LIMB_BITS & ((1 << LIMB_BITS) - 1);
        if (limb) ATOMIC_ADD64(row + 1 + l, weight * limb);
    }
    for (int f = 0; f < features; f++) ATOMIC_ADD64(row + SUMS_AT + f, weight * points[(i64)f * count + p]);
}
