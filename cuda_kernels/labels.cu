// The labelling of a core: its fragments, their run-length encoding and their sums.
// pipeline/algorithms/run_lengths.py and sums.py describe the results.
// Constants: CHANNELS, AXES, NDIM, PIXEL, WORD, LIMB_BITS, VALUE_LIMBS, SQUARE_LIMBS, EXTENDED, FEATURES, STAGED,
// and the columns *_AT and WIDTH.
//
// `parent` is the core's flattened components. Rows are cut into words of WORD pixels. A count of fragments and a
// count of runs are packed in one u64: fragments << 32 | runs.

#define LIMB ((1 << LIMB_BITS) - 1)
#define STACK 16  // one thread sums up to this many full-word runs in consecutive rows, to save atomic operations

#if VALUE_LIMBS == 1
typedef int Scale;
#else
typedef double Scale;
#endif

FUNCTION Vec words_of(Vec core) { return vec(core.z, core.y, (core.x + WORD - 1) / WORD); }

FUNCTION int first_pixel(int word, Vec core) {
    Vec at = unravel(word, words_of(core));
    return ravel(vec(at.z, at.y, at.x * WORD), core);
}

// Mark the pixels that start a run or a fragment. `before` counts both in the group's earlier words.
KERNEL mark_words(GLOBAL const int* RESTRICT parent, Vec core, GLOBAL u32* RESTRICT starts, GLOBAL u32* RESTRICT roots,
                  GLOBAL u64* RESTRICT before, GLOBAL u64* RESTRICT group_totals) {
    SHARED u64 scan[THREADS];
    const bool real = ITEM < volume(words_of(core));
    u32 start_bits = 0, root_bits = 0;
    if (real) {
        const int first = first_pixel(ITEM, core), length = min(WORD, core.x - first % core.x);
        for (int bit = 0, previous = -2; bit < length; bit++) {
            int root = parent[first + bit];
            start_bits |= (u32)(root != previous) << bit;
            root_bits |= (u32)(root == first + bit) << bit;
            previous = root;
        }
        starts[ITEM] = start_bits, roots[ITEM] = root_bits;
    }
    const u64 counts = (u64)POPCOUNT(root_bits) << 32 | POPCOUNT(start_bits);
    scan[THREAD] = counts;
    for (int distance = 1; distance < THREADS; distance *= 2) {
        BARRIER();
        u64 earlier = THREAD >= distance ? scan[THREAD - distance] : 0;
        BARRIER();
        scan[THREAD] += earlier;
    }
    if (real) before[ITEM] = scan[THREAD] - counts;
    if (THREAD == THREADS - 1) group_totals[GROUP] = scan[THREAD];
}

// Give each run its fragment's number and its place (word * WORD + bit), and initialize each fragment's row.
// `sums` starts as zeros.
KERNEL write_runs(GLOBAL const int* RESTRICT parent, Vec core, Vec origin, Vec image, GLOBAL const u32* RESTRICT starts,
                  GLOBAL const u32* RESTRICT roots, GLOBAL const u64* RESTRICT before,
                  GLOBAL const u64* RESTRICT group_before, GLOBAL u32* RESTRICT values, GLOBAL u32* RESTRICT places,
                  GLOBAL i64* RESTRICT firsts, GLOBAL i64* RESTRICT sums) {
    if (ITEM >= volume(core)) return;
    const Vec at = unravel(ITEM, core);
    const int word = ravel(vec(at.z, at.y, at.x / WORD), words_of(core)), bit = at.x % WORD;
    if (!(starts[word] >> bit & 1)) return;
    const int run = (u32)(group_before[word / THREADS] + before[word]) + POPCOUNT(starts[word] & ((1u << bit) - 1));
    const int root = parent[ITEM];
    int fragment = -1;
    if (root >= 0) {
        const Vec first = unravel(root, core);
        const int root_word = ravel(vec(first.z, first.y, first.x / WORD), words_of(core));
        fragment = ((group_before[root_word / THREADS] + before[root_word]) >> 32) +
                   POPCOUNT(roots[root_word] & ((1u << first.x % WORD) - 1));
    }
    values[run] = fragment + 1;
    places[run] = (u32)word * WORD + bit;
    if (root == ITEM) {
        const Vec first = plus(at, origin);
        firsts[fragment] = ((i64)first.z * image.y + first.y) * image.x + first.x;
        for (int a = 0; a < NDIM; a++) sums[(i64)fragment * WIDTH + LOWEST_AT + a] = 0x7fffffff;
    }
}

// As `write_runs`, where `parent` holds the numbers themselves.
KERNEL write_numbers(GLOBAL const int* RESTRICT parent, Vec core, GLOBAL const u32* RESTRICT starts,
                     GLOBAL const u64* RESTRICT before, GLOBAL const u64* RESTRICT group_before,
                     GLOBAL u32* RESTRICT values, GLOBAL u32* RESTRICT places) {
    if (ITEM >= volume(core)) return;
    const Vec at = unravel(ITEM, core);
    const int word = ravel(vec(at.z, at.y, at.x / WORD), words_of(core)), bit = at.x % WORD;
    if (!(starts[word] >> bit & 1)) return;
    const int run = (u32)(group_before[word / THREADS] + before[word]) + POPCOUNT(starts[word] & ((1u << bit) - 1));
    values[run] = parent[ITEM];
    places[run] = (u32)word * WORD + bit;
}

FUNCTION void add_value(PIXEL pixel, Scale per_grid, i64* limbs) {
#if VALUE_LIMBS == 1
    const i64 value = pixel;
    limbs[0] += value;
    limbs[1] += SQUARE_LIMBS == 1 ? value * value : value * value & LIMB;
    if (SQUARE_LIMBS == 2) limbs[SQUARE_LIMBS] += value * value >> LIMB_BITS;
#else
    const i64 value = (i64)floor(MULTIPLY64((double)pixel, per_grid) + 0.5);
    const i64 high = value >> LIMB_BITS, low = value & LIMB;
    const i64 middle = (low * low >> LIMB_BITS) + 2 * high * low, top = (middle >> LIMB_BITS) + high * high;
    limbs[0] += low, limbs[1] += high;
    limbs[2] += low * low & LIMB, limbs[3] += middle & LIMB, limbs[4] += top & LIMB, limbs[5] += top >> LIMB_BITS;
#endif
}

// The sum of a power, up to 2, of `count` integers from `first` on.
FUNCTION i64 power_sum(i64 first, int count, int power) {
    const int steps = count * (count - 1) / 2;
    if (power < 2) return power ? count * first + steps : count;
    return first * (count * first + 2 * steps) + steps * (2 * count - 1) / 3;
}

FUNCTION void combine(GLOBAL i64* row, int column, i64 value) {
    if (column >= LOWEST_AT && column < HIGHEST_AT) ATOMIC_MIN64(&row[column], value);
    else if (value && column >= HIGHEST_AT) ATOMIC_MAX64(&row[column], value);
    else if (value) ATOMIC_ADD64(&row[column], value);
}

// Atomic operations are fastest when neighbouring threads take neighbouring addresses. So where the runs' own sums fit
// shared memory they are put there first, and then taken row by row.
#if STAGED
#define ROW LOCAL i64*
#define PUT(row, column, value) row[column] = (value)
#else
#define ROW GLOBAL i64*
#define PUT combine
#endif

// Put the sums of this thread's run. False if it has none.
FUNCTION bool sum_run(GLOBAL const u32* values, GLOBAL const u32* places, int runs, GLOBAL const u32* starts,
                      GLOBAL const int* parent, Vec core, Vec origin, GLOBAL const int* filtered, Vec extended,
                      Vec in_extended, GLOBAL const PIXEL* pixels, GLOBAL const int* unfiltered, Vec window,
                      Vec in_window, GLOBAL const Scale* per_grid, ROW row) {
    if (ITEM >= runs || values[ITEM] == 0) return false;
    const int word = places[ITEM] / WORD, bit = places[ITEM] % WORD, pixel = first_pixel(word, core) + bit;
    const int row_words = words_of(core).x;
    const Vec at = unravel(pixel, core);
    const u32 later = starts[word] >> bit >> 1;
    const int width = later ? WORD - LEADING_ZEROS(later & -later) : min(WORD - bit, core.x - at.x);
    int height = 1;
    if (starts[word] == 1) {
        if (at.y % STACK && starts[word - row_words] == 1 && parent[pixel - core.x] == parent[pixel]) return false;
        while ((at.y + height) % STACK && at.y + height < core.y && starts[word + height * row_words] == 1 &&
               parent[pixel + height * core.x] == parent[pixel])
            height++;
    }

    const int lowest[3] = {origin.z + at.z, origin.y + at.y, origin.x + at.x};
    const int highest[3] = {lowest[0], lowest[1] + height - 1, lowest[2] + width - 1};
    PUT(row, 0, width * height);
#pragma unroll
    for (int a = 0; a < NDIM; a++) {
        PUT(row, 1 + a, (i64)(lowest[3 - NDIM + a] + highest[3 - NDIM + a]) * width * height / 2);
        PUT(row, LOWEST_AT + a, lowest[3 - NDIM + a]);
        PUT(row, HIGHEST_AT + a, highest[3 - NDIM + a]);
    }
#if EXTENDED
    // A moment is a sum over a box, and so the product of a sum along each axis.
    const int counts[3] = {1, height, width};
    int column = MOMENTS_AT;
#pragma unroll
    for (int a = 3 - NDIM; a < 3; a++) {
#pragma unroll
        for (int b = a; b < 3; b++, column += 2) {
            i64 moment = 1;
#pragma unroll
            for (int axis = 0; axis < 3; axis++)
                moment *= power_sum(lowest[axis], counts[axis], (axis == a) + (axis == b));
            PUT(row, column, moment & LIMB);
            PUT(row, column + 1, moment >> LIMB_BITS);
        }
    }
#endif
    for (int c = 0; c < CHANNELS; c++) {
        GLOBAL const int* features = filtered + (i64)c * volume(extended) + ravel(plus(at, in_extended), extended);
        GLOBAL const PIXEL* samples = pixels + (i64)ravel(plus(at, in_window), window) * CHANNELS + c;
        GLOBAL const int* plain = unfiltered + (i64)c * volume(window) + ravel(plus(at, in_window), window);
        i64 feature = 0, plain_feature = 0, limbs[VALUE_LIMBS + SQUARE_LIMBS] = {0};
        for (int y = 0; y < height; y++) {
            for (int x = 0; x < width; x++) {
                if (FEATURES) feature += features[y * extended.x + x];
                if (FEATURES && EXTENDED) plain_feature += plain[y * window.x + x];
                add_value(samples[(i64)(y * window.x + x) * CHANNELS], per_grid[c], limbs);
            }
        }
        if (FEATURES) PUT(row, FEATURES_AT + c, feature);
        if (FEATURES && EXTENDED) PUT(row, UNFILTERED_AT + c, plain_feature);
#pragma unroll
        for (int l = 0; l < VALUE_LIMBS; l++) PUT(row, VALUES_AT + c * VALUE_LIMBS + l, limbs[l]);
#pragma unroll
        for (int l = 0; l < SQUARE_LIMBS; l++)
            PUT(row, SQUARES_AT + c * SQUARE_LIMBS + l, limbs[VALUE_LIMBS + l]);
    }
    return true;
}

// Add each run's pixels to its fragment's sums, with a thread for each run.
// `in_extended` is where the core starts in `filtered`, and `in_window` where it starts in `pixels` and `unfiltered`.
KERNEL add_runs(GLOBAL const u32* RESTRICT values, GLOBAL const u32* RESTRICT places, int runs,
                GLOBAL const u32* RESTRICT starts, GLOBAL const int* RESTRICT parent, Vec core, Vec origin,
                GLOBAL const int* RESTRICT filtered, Vec extended, Vec in_extended, GLOBAL const PIXEL* RESTRICT pixels,
                GLOBAL const int* RESTRICT unfiltered, Vec window, Vec in_window, GLOBAL const Scale* RESTRICT per_grid,
                GLOBAL i64* sums) {
    const i64 first = ITEM < runs ? ((i64)values[ITEM] - 1) * WIDTH : 0;
#if STAGED
    SHARED i64 staged[THREADS][WIDTH | 1], firsts[THREADS];
    ROW row = staged[THREAD];
    for (int column = 0; column < WIDTH; column++) row[column] = 0;
#else
    ROW row = sums + first;
#endif
    const bool any = sum_run(values, places, runs, starts, parent, core, origin, filtered, extended, in_extended,
                             pixels, unfiltered, window, in_window, per_grid, row);
#if STAGED
    firsts[THREAD] = any ? first : -1;
    BARRIER();
    for (int i = THREAD; i < THREADS * WIDTH; i += THREADS)
        if (firsts[i / WIDTH] >= 0) combine(sums + firsts[i / WIDTH], i % WIDTH, staged[i / WIDTH][i % WIDTH]);
#endif
}

// The links out of the core's last layer along z, then y, then x.
KERNEL copy_crossings(GLOBAL const u8* RESTRICT links, Vec extended, Vec in_extended, Vec core,
                      GLOBAL u8* RESTRICT crossings) {
    int index = ITEM;
    for (int axis = 3 - AXES; axis < 3; axis++) {
        const Vec face = vec(axis == 0 ? 1 : core.z, axis == 1 ? 1 : core.y, axis == 2 ? 1 : core.x);
        if (index < volume(face)) {
            Vec at = plus(plus(in_extended, minus(core, face)), unravel(index, face));
            crossings[ITEM] = links[ravel(at, extended) * AXES + axis - (3 - AXES)];
            return;
        }
        index -= volume(face);
    }
}
