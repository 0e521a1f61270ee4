// Rows of the KV cache in 8-bit floats: a sign, 4 bits of exponent with a bias of 7, and 3 of fraction.
#pragma once
#include "vector.h"

#define FP8_MOST 448.f
#define FP8_LEAST_NORMAL 0x1p-6f
#define FP8_REBIAS ((127 - 7) << 23)
#define FP8_ROUNDER 0x1p14f  // its last place is worth 2^-9, as a subnormal's is

// Rounds to the nearest, ties to even. What is too large becomes the largest.
INLINE void narrow_to_fp8(const char *from, char *to, i64 count, int bf16) {
    for (i64 i = 0; i < count; i += LANES) {
        const words bits = (words)load(from, i, count, bf16);
        vec size = (vec)(bits & 0x7fffffff);
        size = choose((words)(size < splat(FP8_MOST)), size, splat(FP8_MOST));
        const words normal = ((words)size - FP8_REBIAS + 0x7ffff + ((words)size >> 20 & 1)) >> 20;
        const words code = (words)choose((words)(size < splat(FP8_LEAST_NORMAL)), size + FP8_ROUNDER, (vec)normal);
        const bytes codes = __builtin_convertvector((code & 0x7f) | (bits >> 24 & 0x80), bytes);
        memcpy(to + i, &codes, MIN(LANES, count - i));
    }
}

// Of codes that were extended with their signs.
INLINE vec fp8_values(words code) {
    const vec normal = (vec)(((code & 0x7f) << 20) + FP8_REBIAS);
    // A subnormal was just given a leading one that it does not have, and half its worth.
    const vec size = choose((words)(normal < splat(FP8_LEAST_NORMAL)), normal + normal - FP8_LEAST_NORMAL, normal);
    return (vec)((words)size | (code & 0x80000000));
}

// Exact, in bfloat16 too.
INLINE void widen_fp8(const char *from, char *to, i64 count, int bf16) {
    for (i64 i = 0; i < count; i += LANES) {
        bytes codes = {0};
        if (count - i >= LANES) codes = *(const bytes *)(from + i);
        else memcpy(&codes, from + i, count - i);
        store(to, i, count, bf16, fp8_values((words)extend(codes)));
    }
}
