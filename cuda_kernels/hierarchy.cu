// The rounds that merge regions into objects. pipeline/algorithms/hierarchy.py is the same rule on the host.
// Constants: COLUMNS (a size, and a sum for each channel), NEVER, FIRST_RUNG_BITS, MIX_BITS, MIX_0, MIX_1 and their
// inverses UNMIX_0, UNMIX_1.
//
// Arrays of objects are indexed by id, from 1. Edges lie in a hash table: a slot has `high << 32 | low`, or 0, and an
// area. `best` has the complement of each object's least key, so that 0 stands for no edge.

#define MIX_MASK (((u64)1 << MIX_BITS) - 1)
#define NEAR_PROBES 8
#define NEAR_SLOTS 256
#define EACH(item, count) for (i64 item = ITEM; item < (count); item += (i64)GROUPS * THREADS)

FUNCTION u64 mix(u64 value) {
    value = value * MIX_0 & MIX_MASK;
    value = (value ^ value >> MIX_BITS / 2) * MIX_1 & MIX_MASK;
    return value ^ value >> MIX_BITS / 2;
}

FUNCTION u64 unmix(u64 value) {
    value = (value ^ value >> MIX_BITS / 2) * UNMIX_1 & MIX_MASK;
    return (value ^ value >> MIX_BITS / 2) * UNMIX_0 & MIX_MASK;
}

// Add an area to the edge between two objects. The first slots that it tries follow the higher id, so that
// neighbouring threads later read neighbouring objects.
FUNCTION void add_edge(u32 a, u32 b, i64 area, int objects, GLOBAL u64* table, i64 slots) {
    const u64 pair = (u64)max(a, b) << 32 | min(a, b);
    u64 hash = mix(mix(min(a, b)) + max(a, b));
    i64 slot = max(a, b) * (slots - NEAR_SLOTS - NEAR_PROBES) / objects + (i64)(hash % NEAR_SLOTS);
    for (int probe = 1;; probe++) {
        const u64 found = ATOMIC_CAS64(&table[2 * slot], 0, pair);
        if (found == 0 || found == pair) {
            ATOMIC_ADD64(&table[2 * slot + 1], area);
            return;
        }
        slot = probe == NEAR_PROBES ? (i64)(hash % slots) : slot + 1 < slots ? slot + 1 : 0;
    }
}

// Copy the sums of `count` regions, given as (column, region), to the rows from `first` on.
KERNEL put_regions(GLOBAL const i64* RESTRICT columns, int count, int first, GLOBAL i64* RESTRICT sums) {
    if (ITEM >= count) return;
    for (int c = 0; c < COLUMNS; c++) sums[(i64)(first + ITEM) * COLUMNS + c] = columns[(i64)c * count + ITEM];
}

KERNEL put_edges(GLOBAL const i64* RESTRICT lows, GLOBAL const i64* RESTRICT highs, GLOBAL const i64* RESTRICT areas,
                 int count, int objects, GLOBAL u64* table, i64 slots) {
    if (ITEM < count && lows[ITEM]) add_edge(lows[ITEM], highs[ITEM], areas[ITEM], objects, table, slots);
}

// Offer each edge to both its ends. `totals` gets the count of edges, and NEVER minus their lowest rung.
KERNEL offer_edges(GLOBAL const u64* RESTRICT table, i64 slots, GLOBAL const i64* RESTRICT sums, double unit,
                   GLOBAL u64* best, GLOBAL int* totals) {
    int edges = 0, lowest = NEVER;
    EACH(slot, slots) {
        const u64 pair = table[2 * slot];
        if (pair == 0) continue;
        const i64 a = (u32)pair, b = pair >> 32;
        const double size_a = sums[a * COLUMNS], size_b = sums[b * COLUMNS];
        double squares = 0;
        for (int c = 1; c < COLUMNS; c++) {
            const double difference = sums[a * COLUMNS + c] / size_a - sums[b * COLUMNS + c] / size_b;
            squares += MULTIPLY64(difference, difference);
        }
        const double cost = size_a * size_b / (size_a + size_b) * sqrt(squares) / ((i64)table[2 * slot + 1] * unit);
        const int rung = min(max((int)((BITS64(cost) + (((i64)1 << 50) - 1)) >> 50) - FIRST_RUNG_BITS, 0), NEVER - 1);
        const u64 offer = ~((u64)rung << MIX_BITS | (mix(a) ^ mix(b)));
        if (offer > best[a]) ATOMIC_MAX64(&best[a], offer);
        if (offer > best[b]) ATOMIC_MAX64(&best[b], offer);
        edges++, lowest = min(lowest, rung);
    }
    if (edges) ATOMIC_ADD(&totals[0], edges), ATOMIC_MAX(&totals[1], NEVER - lowest);
}

// Give each mover its pick, and any other object 0. Each object's group starts with its own id as its name.
KERNEL find_movers(GLOBAL const u64* RESTRICT best, int objects, int rung, GLOBAL const i64* RESTRICT sums,
                   GLOBAL int* RESTRICT picks, GLOBAL int* RESTRICT names) {
    if (ITEM > objects) return;
    const u64 key = ~best[ITEM];
    int pick = 0;
    if (key >> MIX_BITS <= (u64)rung) {
        pick = unmix((key & MIX_MASK) ^ mix(ITEM));
        const i64 size = sums[(i64)ITEM * COLUMNS], other = sums[(i64)pick * COLUMNS];
        if (other < size || (other == size && mix(pick) < mix(ITEM))) pick = 0;
    }
    picks[ITEM] = pick, names[ITEM] = ITEM;
}

FUNCTION int host_of(int object, GLOBAL const int* picks) {
    return picks[object] && !picks[picks[object]] ? picks[object] : object;
}

KERNEL name_groups(GLOBAL const int* RESTRICT picks, int objects, GLOBAL int* names) {
    if (ITEM <= objects && host_of(ITEM, picks) != ITEM) ATOMIC_MIN(&names[picks[ITEM]], ITEM);
}

// `marks` has each object's rung plus 1, or 0.
KERNEL join_groups(GLOBAL const int* RESTRICT picks, GLOBAL const int* RESTRICT names, int objects, int rung,
                   GLOBAL i64* sums, GLOBAL u32* RESTRICT parents, GLOBAL u8* RESTRICT marks) {
    if (ITEM > objects) return;
    const int name = names[host_of(ITEM, picks)];
    if (name == ITEM) return;
    parents[ITEM] = name, marks[ITEM] = rung + 1;
    for (int c = 0; c < COLUMNS; c++) ATOMIC_ADD64(&sums[(i64)name * COLUMNS + c], sums[(i64)ITEM * COLUMNS + c]);
}

KERNEL rename_edges(GLOBAL const u64* RESTRICT old_table, i64 old_slots, GLOBAL const u32* RESTRICT parents,
                    int objects, GLOBAL u64* table, i64 slots) {
    EACH(slot, old_slots) {
        const u64 pair = old_table[2 * slot];
        if (pair == 0) continue;
        u32 a = (u32)pair, b = pair >> 32;
        a = parents[a] ? parents[a] : a, b = parents[b] ? parents[b] : b;
        if (a != b) add_edge(a, b, old_table[2 * slot + 1], objects, table, slots);
    }
}
