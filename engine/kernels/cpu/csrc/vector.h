// One vector type for every instruction set. The compiler's flags choose its width.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define REGISTERS 16
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

#ifdef __AVX512BF16__
#define BF16_DOT 1
#else
#define BF16_DOT 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef uint32_t word;  // one float32, or two bfloat16
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef word words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1)));

#ifdef __clang__
#define ZIP(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define ZIP(a, b, order) __builtin_shuffle(a, b, (words){order})
#endif

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec choose(words mask, vec yes, vec no) { return (vec)((mask & (words)yes) | (~mask & (words)no)); }

// Spelt out on x86, where a compiler may fuse one copy of a loop and not another.
INLINE vec fma_vec(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE vec max_vec(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose((words)(a > b), a, b);
#endif
}

INLINE int any_above(vec a, vec b) {
#if LANES == 16
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
#elif LANES == 8
    return _mm256_movemask_ps((vec)(a > b)) != 0;
#else
    const words above = (words)(a > b);
    return (above[0] | above[1] | above[2] | above[3]) != 0;
#endif
}

// These two leave the result in every lane.
INLINE vec max_of_lanes(vec x) {
    UNROLL for (int n = 1; n < LANES; n *= 2) x = max_vec(ZIP(x, x, ZIP_LOW), ZIP(x, x, ZIP_HIGH));
    return x;
}

INLINE vec sum_of_lanes(vec x) {
    UNROLL for (int n = 1; n < LANES; n *= 2) x = ZIP(x, x, ZIP_LOW) + ZIP(x, x, ZIP_HIGH);
    return x;
}

INLINE void transpose(words rows[LANES]) {
    UNROLL for (int n = 1; n < LANES; n *= 2) {
        words next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = ZIP(rows[i], rows[i + LANES / 2], ZIP_LOW);
            next[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

// e^x for x <= 0: exactly 1 at 0, and exactly 0 where the result would be subnormal.
INLINE vec exp_vec(vec x) {
    const vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
    vec shifted = fma_vec(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = fma_vec(n, splat(-0x1.7f7d1cp-20f), fma_vec(n, splat(-0x1.62e4p-1f), x));  // x - n ln 2
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fma_vec(series, r, splat(taylor[i]));
    vec power = (vec)(((words)shifted + 127) << 23);
    return choose((words)(x < splat(-87)), splat(0), series * power);
}

INLINE vec widen(halves x) {
#if LANES == 16
    return (vec)((words)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#elif LANES == 8
    return (vec)((words)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
    return (vec)(__builtin_convertvector(x, words) << 16);
#endif
}

INLINE integers extend(bytes x) {
#if LANES == 16
    return (integers)_mm512_cvtepi8_epi32((__m128i)x);
#elif LANES == 8
    return (integers)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)x));
#else
    // Each byte goes to the top of its word, and shifts down with its sign.
    return (integers)(((words){0} + (word)x) * (words){1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
#endif
}

INLINE halves narrow(vec x) {
#if BF16_DOT
    return (halves)_mm512_cvtneps_pbh(x);
#else
    const words bits = (words)x, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;  // ties to even
#if LANES == 8
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)rounded), _mm256_extracti128_si256((__m256i)rounded, 1));
#else
    return __builtin_convertvector(rounded, halves);
#endif
#endif
}

INLINE int item_size(int bf16) { return bf16 ? 2 : 4; }

// The items of `row` from `at` on, as floats. Lanes at or past `end` are zero.
INLINE vec load(const void *row, i64 at, i64 end, int bf16) {
    const char *from = (const char *)row + at * item_size(bf16);
    if (__builtin_expect(end - at >= LANES, 1)) return bf16 ? widen(*(const halves *)from) : *(const vec *)from;
    vec part = {0};
    if (end > at) memcpy(&part, from, (end - at) * item_size(bf16));
    return bf16 ? widen(*(halves *)&part) : part;
}

INLINE void store(void *row, i64 at, i64 end, int bf16, vec x) {
    char *to = (char *)row + at * item_size(bf16);
    if (__builtin_expect(end - at >= LANES, 1)) {
        if (bf16) *(halves *)to = narrow(x);
        else *(vec *)to = x;
    } else if (end > at) {
        vec part = x;
        if (bf16) *(halves *)&part = narrow(x);
        memcpy(to, &part, (end - at) * item_size(bf16));
    }
}
