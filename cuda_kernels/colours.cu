// The histogram of pixels by their codes, which pipeline/algorithms/colours.py defines.
// Constants: BYTES (of a pixel), STRETCH, and WIDE (whether a count has 64 bits).

#if WIDE
typedef u64 Count;
#define ADD_COUNT ATOMIC_ADD64
#else
typedef u32 Count;
#define ADD_COUNT ATOMIC_ADD
#endif

// A thread takes STRETCH pixels, and adds a run of equal ones at once: on glass, all threads would wait for one count.
KERNEL count_colours(GLOBAL const u8* RESTRICT pixels, GLOBAL const u8* RESTRICT valid, int any_masked, int count,
                     GLOBAL Count* histogram) {
    u32 last = 0, run = 0;
    for (i64 p = (i64)ITEM * STRETCH; p < min((i64)(ITEM + 1) * STRETCH, (i64)count); p++) {
        if (any_masked && !valid[p]) continue;
        GLOBAL const u8* pixel = pixels + p * BYTES;
        const u32 code = pixel[0] | pixel[BYTES > 1] << 8 | pixel[BYTES - 1] << 16;
        if (run && code != last) ADD_COUNT(&histogram[last], run), run = 0;
        last = code, run++;
    }
    if (run) ADD_COUNT(&histogram[last], run);
}
