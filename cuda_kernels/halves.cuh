// Arithmetic on two 16-bit floats in a word. Without PTX it is slow, and serves only to test its callers anywhere.

typedef u32 Halves;

#define TWICE(bits) (0x00010001u * (u32)(bits))
#define ONES TWICE(0x3c00)

#ifdef HAS_PTX
FUNCTION Halves halves_of(float low, float high) {
    Halves both;
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(both) : "f"(low), "f"(high));
    return both;
}

FUNCTION float low_half(Halves both) {
    float low;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; }" : "=f"(low) : "r"(both));
    return low;
}

#define HALVES_FUNCTION(name, ptx, portable)               \
    FUNCTION Halves name(Halves a, Halves b, Halves c) {   \
        Halves out;                                        \
        asm(ptx : "=r"(out) : "r"(a), "r"(b), "r"(c));     \
        return out;                                        \
    }
#else
FUNCTION u32 half_of(float value) {
    const float size = fmin(fabs(value), 65504.0f);
    const int exponent = ilogb(fmax(size, 0x1p-14f));
    return (value < 0) << 15 | ((u32)rint(ldexp(size, 10 - exponent)) + ((exponent + 14) << 10));
}

FUNCTION Halves halves_of(float low, float high) { return half_of(low) | half_of(high) << 16; }

FUNCTION float low_half(Halves both) {
    const int exponent = both >> 10 & 31, digits = (both & 1023) + (exponent ? 1024 : 0);
    return ldexp((float)(both & 0x8000 ? -digits : digits), max(exponent, 1) - 25);
}

// Inlined, hundreds of these would be slow to compile.
#define HALVES_FUNCTION(name, ptx, portable)                                                     \
    FUNCTION float name##_once(float a, float b, float c) { return portable; }                   \
    static __attribute__((noinline)) Halves name(Halves a, Halves b, Halves c) {                 \
        return halves_of(name##_once(low_half(a), low_half(b), low_half(c)),                     \
                         name##_once(low_half(a >> 16), low_half(b >> 16), low_half(c >> 16)));  \
    }
#endif

// Each rounds once. A comparison gives 1 or 0, and ignores its third argument.
HALVES_FUNCTION(multiply_add, "fma.rn.f16x2 %0, %1, %2, %3;", a * b + c)
HALVES_FUNCTION(multiply_subtract, "{ .reg .b32 n; neg.f16x2 n, %1; fma.rn.f16x2 %0, n, %2, %3; }", c - a * b)
HALVES_FUNCTION(multiply_subtract_clamped, "{ .reg .b32 n; neg.f16x2 n, %1; fma.rn.sat.f16x2 %0, n, %2, %3; }",
                clamp(c - a * b, 0.0f, 1.0f))
HALVES_FUNCTION(is_less, "set.lt.f16x2.f16x2 %0, %1, %2;", a < b)
HALVES_FUNCTION(is_smaller, "{ .reg .b32 m; abs.f16x2 m, %1; set.lt.f16x2.f16x2 %0, m, %2; }", fabs(a) < b)

// `sum` plus both halves of a word, taken as integers, times a factor under 256.
FUNCTION int add_both(u32 word, u32 factor, int sum) {
#ifdef HAS_PTX
    asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(0x0101 * factor));
    return sum;
#else
    return sum + ((word & 0xffff) + (word >> 16)) * factor;
#endif
}
