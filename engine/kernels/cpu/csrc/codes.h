// Panels of weights that stay in 4 or 8 bits, and their product with a few rows.
//
// A panel is a run of groups. A group is [PANEL] scales, then [PANEL] zero points if the matrix has any, and then
// [step][PANEL] words, each with the codes of 8 or 4 inputs. Each result is summed in the order of the inputs
// within a group, and then in the order of the groups, so it does not depend on the rows beside it.
#pragma once
#include "kernels.h"
#include "tile.h"

enum { SCALES_F32, SCALES_BF16, SCALES_F16, SCALES_FP8, SCALES_EXPONENTS };

INLINE int is_coded(int format) { return format > BF16; }

INLINE int codes_in_word(int format) { return format == INT4 || format == FP4 ? 8 : 4; }

INLINE int scale_bytes(int type) { return type == SCALES_F32 ? 4 : type <= SCALES_F16 ? 2 : 1; }

INLINE i64 head_bytes(const Weight *w) { return PANEL * (scale_bytes(w->scale_type) + w->has_zeros); }

INLINE i64 group_bytes(const Weight *w) { return head_bytes(w) + w->group / codes_in_word(w->format) * 4 * PANEL; }

INLINE i64 panel_bytes(const Weight *w) {
    return is_coded(w->format) ? w->groups * group_bytes(w) : (w->inputs >> (w->format == BF16)) * 4 * PANEL;
}

// A row as the product takes it: an input for each column, the negated sum of each group's inputs,
// and each group's unit if they are whole numbers.
INLINE i64 coded_row_items(const Weight *w) { return w->groups * (w->group + 2); }

void prepare_row(const Weight *w, i64 matrix, const char *from, int bf16, float *to);

#define CODED_ROWS (REGISTERS >= 32 ? TILE_ROWS : 4)  // more would leave no registers to widen codes in
#define TWO_PANELS 0  // in place of `rows`: one row times this panel and the next

// As `multiply` in tile.h, for prepared rows. Each result must still be multiplied by its factor.
void multiply_coded(const Tile *t, const Weight *w, int rows, int bf16);

// The weights of one output.
void decode_row(const Weight *w, const char *panel, i64 output, char *to, int bf16);
