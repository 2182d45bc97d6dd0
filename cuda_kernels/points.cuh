// Compare points with references, which are centres or support vectors. Each thread holds POINTS points in registers,
// and all threads read the same reference at once, so one cached load feeds many products.
// Constants: VALUE (the features' type), SUM (their sums' type), INTEGER (0 or 1), QUAD, POINTS, and FEATURES,
// which is 0 where there are too many for registers. POINTS is then 1.

#if INTEGER
#define MULTIPLY_ADD(a, b, sum) ((SUM)(a) * (b) + (sum))
#else
#define MULTIPLY_ADD(a, b, sum) fma(a, b, sum)
#endif

// A reference's row is padded to a multiple of this.
typedef struct ALIGNED(16) { VALUE at[QUAD]; } Quad;

typedef struct {
#if FEATURES
    VALUE at[POINTS][FEATURES];
#else
    GLOBAL const VALUE* first;
    i64 stride;
    int features;
#endif
} HeldPoints;

#define EACH_POINT(b) _Pragma("unroll") for (int b = 0; b < POINTS; b++)

FUNCTION int point_of(int group, int b) { return (group * POINTS + b) * THREADS + THREAD; }

// `points` is (feature, point) if `planar`, else (point, feature). A thread past the end takes the last point.
FUNCTION void load_points(HeldPoints* held, GLOBAL const VALUE* points, int count, int features, int planar,
                          int group) {
    i64 stride = planar ? count : 1;
    EACH_POINT(b) {
        GLOBAL const VALUE* first = points + (i64)min(point_of(group, b), count - 1) * (planar ? 1 : features);
#if FEATURES
#pragma unroll
        for (int f = 0; f < FEATURES; f++) held->at[b][f] = first[f * stride];
#else
        held->first = first, held->stride = stride, held->features = features;
#endif
    }
}

FUNCTION SUM add_term(VALUE a, VALUE b, bool distance, SUM sum) {
    return distance ? MULTIPLY_ADD(a - b, a - b, sum) : MULTIPLY_ADD(a, b, sum);
}

// Each point's squared distance from a reference, or its dot product with it.
FUNCTION void measure(const HeldPoints* held, GLOBAL const Quad* RESTRICT references, int reference, bool distance,
                      SUM* sums) {
    EACH_POINT(b) sums[b] = 0;
#if FEATURES
    GLOBAL const Quad* row = references + (i64)reference * ((FEATURES + QUAD - 1) / QUAD);
#pragma unroll
    for (int q = 0; q < (FEATURES + QUAD - 1) / QUAD; q++) {
        Quad quad = row[q];
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
            if (QUAD * q + i < FEATURES) {
                EACH_POINT(b) sums[b] = add_term(held->at[b][QUAD * q + i], quad.at[i], distance, sums[b]);
            }
        }
    }
#else
    GLOBAL const VALUE* row = (GLOBAL const VALUE*)(references + (i64)reference * ((held->features + QUAD - 1) / QUAD));
    for (int f = 0; f < held->features; f++) {
        sums[0] = add_term(held->first[f * held->stride], row[f], distance, sums[0]);
    }
#endif
}
