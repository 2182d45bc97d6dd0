// SVM kernel matrices, and prediction that never stores one. Follows points.cuh.
// Constants: FORMULA, which is one of LINEAR, POLY, RBF, SIGMOID and EXPANDED_RBF; for prediction, CLASSES and RAW (the
// features' type before they are standardized).
//
// The expanded rbf takes half the instructions. A point x becomes (x, |x|^2, 1), and the host lengthens the vectors so
// that their dot product with it is the kernel's logarithm to base 2.

#define IS_RBF (FORMULA == RBF)

FUNCTION VALUE bounded(VALUE value, VALUE largest) { return value == value ? fmin(fmax(value, -largest), largest) : 0; }

// `sum` is a squared distance for rbf, and a dot product for the others.
FUNCTION VALUE kernel_value(VALUE sum, VALUE gamma, VALUE coef0, int degree, VALUE largest) {
#if FORMULA == LINEAR
    return bounded(sum, largest);
#elif FORMULA == POLY
    VALUE base = fma(gamma, bounded(sum, largest), coef0), power = 1;
    for (; degree; degree >>= 1, base *= base) {
        if (degree & 1) power *= base;
    }
    return bounded(power, largest);
#elif FORMULA == RBF
    return exp(-gamma * fmin(sum, largest));
#elif FORMULA == SIGMOID
    return tanh(fma(gamma, bounded(sum, largest), coef0));
#else
    return exp2(sum);
#endif
}

#ifndef CLASSES
// A thread holds columns, so that neighbouring threads' stores coalesce. A group writes `slice` rows.
KERNEL kernel_matrix(GLOBAL const Quad* RESTRICT a, int rows, int slice, GLOBAL const VALUE* RESTRICT b, int columns,
                     int features, VALUE gamma, VALUE coef0, int degree, VALUE largest, GLOBAL VALUE* RESTRICT matrix) {
    int across = (columns + POINTS * THREADS - 1) / (POINTS * THREADS);
    int group = GROUP % across, top = GROUP / across * slice;
    HeldPoints held;
    load_points(&held, b, columns, features, 0, group);
    for (int row = top; row < min(top + slice, rows); row++) {
        VALUE sums[POINTS];
        measure(&held, a, row, IS_RBF, sums);
        EACH_POINT(i) {
            int column = point_of(group, i);
            if (column < columns)
                matrix[(i64)row * columns + column] = kernel_value(sums[i], gamma, coef0, degree, largest);
        }
    }
}
#else
#define PAIRS (CLASSES * (CLASSES - 1) / 2)

KERNEL standardize(GLOBAL const RAW* RESTRICT raw, int count, int features, GLOBAL const VALUE* RESTRICT offsets,
                   GLOBAL const VALUE* RESTRICT scales, GLOBAL VALUE* RESTRICT points) {
    if (ITEM >= count) return;
    VALUE square = 0;
    i64 at = ITEM;
    for (int f = 0; f < features; f++, at += count) {
        VALUE value = ((VALUE)raw[at] - offsets[f]) / scales[f];
        points[at] = value, square = fma(value, value, square);
    }
    if (FORMULA == EXPANDED_RBF) points[at] = square, points[at + count] = 1;
}

// The vectors of class c end at `ends[c]`. Each has a coefficient against every other class, in order.
KERNEL predict_classes(GLOBAL const VALUE* RESTRICT points, int count, int features,
                       GLOBAL const Quad* RESTRICT vectors, GLOBAL const int* RESTRICT ends,
                       GLOBAL const VALUE* RESTRICT coefficients, GLOBAL const VALUE* RESTRICT intercepts,
                       VALUE gamma, VALUE coef0, int degree, VALUE largest, GLOBAL u8* RESTRICT classes) {
    HeldPoints held;
    load_points(&held, points, count, features, 1, GROUP);
    VALUE decisions[PAIRS][POINTS];
    for (int pair = 0; pair < PAIRS; pair++) {
        EACH_POINT(b) decisions[pair][b] = intercepts[pair];
    }
    for (int own = 0; own < CLASSES; own++) {
        VALUE against[CLASSES - 1][POINTS];
#pragma unroll
        for (int o = 0; o < CLASSES - 1; o++) {
            EACH_POINT(b) against[o][b] = 0;
        }
        int end = ends[own];
#pragma unroll 2
        for (int v = own ? ends[own - 1] : 0; v < end; v++) {
            VALUE values[POINTS];
            measure(&held, vectors, v, IS_RBF, values);
            EACH_POINT(b) values[b] = kernel_value(values[b], gamma, coef0, degree, largest);
#pragma unroll
            for (int o = 0; o < CLASSES - 1; o++) {
                EACH_POINT(b) against[o][b] = fma(coefficients[v * (CLASSES - 1) + o], values[b], against[o][b]);
            }
        }
#pragma unroll
        for (int o = 0; o < CLASSES - 1; o++) {
            int low = min(own, o), high = max(own, o + (o >= own));
            EACH_POINT(b) decisions[low * (2 * CLASSES - low - 1) / 2 + high - low - 1][b] += against[o][b];
        }
    }
    EACH_POINT(b) {
        int votes[CLASSES], pair = 0, winner = 0;
        for (int c = 0; c < CLASSES; c++) votes[c] = 0;
        for (int low = 0; low < CLASSES; low++) {
            for (int high = low + 1; high < CLASSES; high++) votes[decisions[pair++][b] > 0 ? low : high]++;
        }
        for (int c = 1; c < CLASSES; c++) winner = votes[c] > votes[winner] ? c : winner;
        if (point_of(GROUP, b) < count) classes[point_of(GROUP, b)] = winner;
    }
}
#endif
