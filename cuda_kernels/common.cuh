// Helpers for every program. Grids are one-dimensional, in groups (CUDA's blocks) of THREADS threads.
// Arrays are in z, y, x order. Constants: THREADS, and MASKED (the first feature of a masked pixel).

#define ITEM (GROUP * THREADS + THREAD)

typedef struct { int z, y, x; } Vec;

FUNCTION Vec vec(int z, int y, int x) {
    Vec v = {z, y, x};
    return v;
}

FUNCTION Vec plus(Vec a, Vec b) { return vec(a.z + b.z, a.y + b.y, a.x + b.x); }

FUNCTION Vec minus(Vec a, Vec b) { return vec(a.z - b.z, a.y - b.y, a.x - b.x); }

FUNCTION int volume(Vec shape) { return shape.z * shape.y * shape.x; }

FUNCTION int ravel(Vec at, Vec shape) { return (at.z * shape.y + at.y) * shape.x + at.x; }

FUNCTION Vec unravel(int index, Vec shape) {
    u32 row = (u32)index / (u32)shape.x, plane = row / (u32)shape.y;
    return vec(plane, row - plane * shape.y, index - row * shape.x);
}

FUNCTION bool contains(Vec shape, Vec at) {
    return (u32)at.z < (u32)shape.z && (u32)at.y < (u32)shape.y && (u32)at.x < (u32)shape.x;
}

FUNCTION int magnitude(int value) { return value < 0 ? -value : value; }

// `sum` plus the dot product of four signed bytes with four others.
FUNCTION int dot_bytes(u32 a, u32 b, int sum) {
#ifdef HAS_PTX
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += (i8)(a >> shift) * (i8)(b >> shift);
#endif
    return sum;
}
