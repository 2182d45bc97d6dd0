// The nearest centre of each point, in integers for k-means and in floats for `nearest_centers`. Follows points.cuh.

// The first centre wins a tie.
KERNEL nearest_centre(GLOBAL const VALUE* RESTRICT points, int count, int features, int planar,
                      GLOBAL const Quad* RESTRICT centres, int clusters, GLOBAL int* RESTRICT labels,
                      GLOBAL SUM* RESTRICT distances) {
    HeldPoints held;
    load_points(&held, points, count, features, planar, GROUP);
    SUM least[POINTS], sums[POINTS];
    int nearest[POINTS];
    measure(&held, centres, 0, true, least);
    EACH_POINT(b) nearest[b] = 0;
#pragma unroll 2
    for (int centre = 1; centre < clusters; centre++) {
        measure(&held, centres, centre, true, sums);
        EACH_POINT(b) {
            if (sums[b] < least[b]) least[b] = sums[b], nearest[b] = centre;
        }
    }
    EACH_POINT(b) {
        int p = point_of(GROUP, b);
        if (p < count) labels[p] = nearest[b], distances[p] = least[b];
    }
}
