// Intel's matrix unit. A bfloat16 panel is already laid out as it wants: 16 steps of 16 outputs are one tile.
#pragma once
#include "tile.h"

#define AMX_ROWS 16

#ifdef AMX
// Only the matrix decides, and never the number of rows, since this sums in another order than tile.h.
INLINE int amx_takes(int format, i64 inputs) { return format == BF16 && inputs % 32 == 0; }

// Another library may have used the unit on this thread, so each piece of work sets it up anew.
INLINE void amx_begin(void) {
    static const _Alignas(64) struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("" ::"r"(&shapes) : "memory");  // GCC believes that only its first word is read
    _tile_loadconfig(&shapes);
}

// As `multiply`, for AMX_ROWS rows. Each row's result depends on that row alone, so spare ones may hold anything.
static void amx_multiply(const Tile *t) {
// A tile's number must be a literal.
#define COLUMNS(X) X(0, 5) X(1, 6) X(2, 7) X(3, 5)
#define ZERO(sums, weights) _tile_zero(sums);
#define ADD(sums, weights)                                                                 \
    if (16 * sums < PANEL) {                                                               \
        _tile_loadd(weights, (const word *)t->panel + step * PANEL + 16 * sums, 4 * PANEL); \
        _tile_dpbf16ps(sums, 4, weights);                                                  \
    }
#define STORE(sums, weights) if (16 * sums < PANEL) _tile_stored(sums, t->out + 16 * sums, 4 * t->out_stride);
    COLUMNS(ZERO)
    for (i64 step = 0; step < t->steps; step += 16) {
        for (i64 at = step * t->advance; at < (step + 16) * t->advance; at += MAX(64, t->advance))
            UNROLL for (int stream = 0; stream < PANEL_VECS; stream++) __builtin_prefetch(t->ahead + stream * t->gap + at, 0, 2);
        _tile_loadd(4, t->rows + 4 * step, t->row_bytes);
        COLUMNS(ADD)
    }
    COLUMNS(STORE)
    __asm__ volatile("" ::: "memory");  // GCC does not know that the stores wrote
}
#else
INLINE int amx_takes(int format, i64 inputs) { return 0; }
INLINE void amx_begin(void) {}
INLINE void amx_multiply(const Tile *t) {}
#endif
