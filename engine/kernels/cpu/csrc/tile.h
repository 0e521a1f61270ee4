// The inner product that the GEMM and attention share: a few rows times one panel.
//
// A panel is [step][PANEL]. A step is one float32 of the summed axis, or two bfloat16.
// Each result is summed in step order, so it does not depend on the rows beside it.
#pragma once
#include "vector.h"

#define PANEL_VECS 4
#define PANEL (PANEL_VECS * LANES)
#define TILE_ROWS 6

enum { F32, BF16, INT8, FP8, INT4, FP4 };  // a panel's format; a `bf16` flag is one of the first two, and codes.h has the rest

// Rows meet a bfloat16 panel as bfloat16 where the processor can multiply those, else as floats.
INLINE int rows_are_bf16(int format) { return format == BF16 && BF16_DOT; }

typedef struct {
    const char *rows;
    i64 row_bytes;
    const void *panel;
    i64 steps;
    float *out;  // [row][out_stride]
    i64 out_stride;
    const vec *keep;    // for each row, a factor on what `out` holds; NULL to start from zero
    // It prefetches PANEL_VECS streams, which memory delivers faster than one. They begin at `ahead`, `gap`
    // apart, and each step moves them on by `advance`.
    const char *ahead;
    i64 advance, gap;
} Tile;

#if LANES == 8
// Some steps of six rows times two vectors of bfloat16. That needs all 16 registers, and a compiler that is left
// to assign them spills a sum on the slightest change, which costs a third of the speed.
#define TALL_STEPS 4
#define ROW(at, left, right) \
    "vbroadcastss " at ", %%ymm15; vfmadd231ps %%ymm13, %%ymm15, %" #left "; vfmadd231ps %%ymm14, %%ymm15, %" #right ";"
#define SIX_ROWS(at)                                                                                \
    ROW(at "(%[top])", 0, 1) ROW(at "(%[top],%[apart])", 2, 3) ROW(at "(%[top],%[apart],2)", 4, 5) \
    ROW(at "(%[low])", 6, 7) ROW(at "(%[low],%[apart])", 8, 9) ROW(at "(%[low],%[apart],2)", 10, 11)
#define TALL_STEP(n)                                                                                                \
    "vmovdqu 128*" #n "(%[column]), %%ymm13; vmovdqu 128*" #n "+32(%[column]), %%ymm14;"                            \
    "vpslld $16, %%ymm13, %%ymm13; vpslld $16, %%ymm14, %%ymm14;" SIX_ROWS("8*" #n)                                 \
    "vpand 128*" #n "(%[column]), %[high], %%ymm13; vpand 128*" #n "+32(%[column]), %[high], %%ymm14;" SIX_ROWS("8*" #n "+4")
#define SUMS(r) "+x"(sums[r][0]), "+x"(sums[r][1])

INLINE void tall_steps(vec sums[TILE_ROWS][PANEL_VECS], const words *column, const char *top, i64 apart) {
    __asm__(TALL_STEP(0) TALL_STEP(1) TALL_STEP(2) TALL_STEP(3)
            : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5)
            : [column] "r"(column), [top] "r"(top), [low] "r"(top + 3 * apart), [apart] "r"(apart),
              [high] "x"((words){0} + 0xffff0000)
            : "xmm13", "xmm14", "xmm15", "memory");
}
#endif

INLINE void multiply_columns(const Tile *t, const int rows, const int first, const int vecs, const int format) {
    const int bf16 = format == BF16;
    vec sums[TILE_ROWS][PANEL_VECS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++)
        sums[r][v] = t->keep ? t->keep[r] * ((vec *)(t->out + r * t->out_stride))[first + v] : splat(0);
    const Tile tile = *t;
    t = &tile;
    const i64 gap = t->gap, advance = t->advance;
    const char *ahead = t->ahead + first * gap;
    i64 step = 0;
#if LANES == 8
    for (; bf16 && rows == TILE_ROWS && step + TALL_STEPS <= t->steps; step += TALL_STEPS) {
        UNROLL for (int twice = 0; twice < TALL_STEPS; twice += 2, ahead += 2 * advance)  // which is at most a line
            UNROLL for (int stream = 0; stream < vecs; stream++) __builtin_prefetch(ahead + stream * gap, 0, 2);
        tall_steps(sums, (const words *)t->panel + step * PANEL_VECS + first, t->rows + 8 * step, t->row_bytes);
    }
#endif
    for (; step < t->steps; step++, ahead += advance) {
        const words *column = (const words *)t->panel + step * PANEL_VECS + first;
        UNROLL for (int stream = 0; stream < vecs; stream++) __builtin_prefetch(ahead + stream * gap, 0, 2);
#if BF16_DOT
        if (bf16) {
            UNROLL for (int r = 0; r < rows; r++) {
                __m512bh pair = (__m512bh)_mm512_set1_epi32(((const int *)(t->rows + r * t->row_bytes))[step]);
                UNROLL for (int v = 0; v < vecs; v++)
                    sums[r][v] = _mm512_dpbf16_ps(sums[r][v], pair, (__m512bh)column[v]);
            }
            continue;
        }
#endif
        UNROLL for (int half = 0; half <= bf16; half++) {
            vec weights[PANEL_VECS];
            UNROLL for (int v = 0; v < vecs; v++)
                weights[v] = (vec)(!bf16 ? column[v] : half ? column[v] & 0xffff0000 : column[v] << 16);
            UNROLL for (int r = 0; r < rows; r++) {
                vec x = splat(((const float *)(t->rows + r * t->row_bytes))[(step << bf16) + half]);
                UNROLL for (int v = 0; v < vecs; v++) sums[r][v] = fma_vec(x, weights[v], sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++)
        ((vec *)(t->out + r * t->out_stride))[first + v] = sums[r][v];
}

INLINE void multiply_rows(const Tile *t, const int rows, const int format) {
    const int vecs = REGISTERS >= 32 || rows <= 2 ? PANEL_VECS : PANEL_VECS / 2;
    for (int first = 0; first < PANEL_VECS; first += vecs) multiply_columns(t, rows, first, vecs, format);
}

// One copy of the loop for each row count and format keeps the sums in registers.
static __attribute__((noinline, unused)) void multiply(const Tile *t, int rows, int format) {
#define ROWS(n) \
    case n: format ? multiply_rows(t, n, BF16) : multiply_rows(t, n, F32); break;
    switch (rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
#undef ROWS
}
