// Codes are widened in registers, and meet their inputs in float32. No input is rounded.
#include "codes.h"

#include "fp8.h"

// An integer is stored with this added, so that it has no sign. FP4's are the values of `fp4_bytes`.
INLINE float usual_zero(int format) { return format == INT4 ? 8 : format == INT8 ? 128 : format == FP4 ? 12 : 0; }

// Twice the value of the code in each byte's low half, plus 12.
INLINE words fp4_bytes(words codes) {
#define FP4_TABLE 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
    codes &= 0x0f0f0f0f;
#if LANES == 16
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_setr_epi8(FP4_TABLE)), (__m512i)codes);
#elif LANES == 8
    return (words)_mm256_shuffle_epi8(_mm256_setr_epi8(FP4_TABLE, FP4_TABLE), (__m256i)codes);
#else
    static const uint8_t table[] = {FP4_TABLE};
    UNROLL for (int i = 0; i < 4 * LANES; i++) ((uint8_t *)&codes)[i] = table[((uint8_t *)&codes)[i]];
    return codes;
#endif
}

// A code is masked where it lies, which saves a shift. So it is too large, and its input is made smaller by this.
INLINE float input_factor(int format, int k) {
    if (format == FP8) return 0x1p60f;  // its code is 2^120 too small, and the factor of its sum makes up the rest
    const int bits = format == INT4 ? 4 : 8, at = (format == FP4 ? k / 2 : k) * bits;
    return at + bits == 32 ? 1 : 1.f / (1 << at);
}

// For FP4, `word` is the `fp4_bytes` of the low halves if k is even, and otherwise of the high ones.
INLINE vec code_of(words word, const int format, int k) {
    if (format == FP8) return (vec)((words)((integers)(word << (24 - 8 * k)) >> 4) & 0x87f00000);
    if (format == FP4) k /= 2;
    const int bits = format == INT4 ? 4 : 8, at = k * bits;
    return __builtin_convertvector((integers)(at + bits == 32 ? word >> at : word & ((1 << bits) - 1) << at), vec);
}

INLINE vec scales_of(const char *group, int v, int type) {
    if (type <= SCALES_BF16) return load(group, v * LANES, PANEL, type);
    if (type == SCALES_F16) {
        const words bits = (words)widen(((const halves *)group)[v]);
        return (vec)((words)((integers)bits >> 3) & 0x8fffe000) * 0x1p112f;
    }
    const words bits = (words)extend(((const bytes *)group)[v]);
    return type == SCALES_FP8 ? fp8_values(bits) : (vec)((bits & 0xff) << 23);
}

INLINE vec zeros_of(const Weight *w, const char *group, int v) {
    const bytes *offsets = (const bytes *)(group + PANEL * scale_bytes(w->scale_type));
    return usual_zero(w->format) + (w->has_zeros ? __builtin_convertvector(extend(offsets[v]), vec) : splat(0));
}

void prepare_row(const Weight *w, i64 matrix, const char *from, int bf16, float *to) {
    const i64 columns = w->groups * w->group;
    if (w->order)
        for (i64 i = 0; i < columns; i++) {
            const int32_t input = w->order[matrix * columns + i];
            ((word *)to)[i] = input < 0 ? 0 : bf16 ? (word)((const uint16_t *)from)[input] << 16 : ((const word *)from)[input];
        }
    else
        for (i64 i = 0; i < columns; i += LANES) store(to, i, columns, 0, load(from, i, w->inputs, bf16));
    float factors[8 + LANES];
    for (int k = 0; k < 8 + LANES; k++) factors[k] = input_factor(w->format, k % codes_in_word(w->format));
    for (i64 g = 0; g < w->groups; g++) {
        float *group = to + g * w->group;
        vec sum = {0};
        for (i64 i = 0; i < w->group; i += LANES) {
            const vec x = load(group, i, w->group, 0);
            sum -= x;
            store(group, i, w->group, 0, x * *(const vec *)(factors + i % 8));
        }
        to[columns + g] = sum_of_lanes(sum)[0];
    }
}

// Vectors past PANEL_VECS are those of the next panel. `t->advance` is for each step, as in tile.h.
INLINE void multiply_coded_columns(const Tile *tile, const Weight *weight, const int rows, const int first, const int vecs, const int format) {
    const Tile t = *tile;
    Weight w = *weight;
    w.format = format;
    const int codes = codes_in_word(format);
    const i64 steps = w.group / codes, head = head_bytes(&w), apart = panel_bytes(&w);
    const float *x = (const float *)t.rows, *negated_sums = x + w.groups * w.group;
    const i64 row_items = t.row_bytes / 4;
    const char *group = t.panel, *ahead = t.ahead + first * t.gap;
#define GROUP(v) (group + (v) / PANEL_VECS * apart)
#define WORD(v) ((const words *)(GROUP(v) + head))[step * PANEL_VECS + first + (v) % PANEL_VECS]
#define OUT(r, v) ((vec *)(t.out + (r) * t.out_stride))[first + (v)]
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++) OUT(r, v) = splat(0);
    for (i64 g = 0; g < w.groups; g++, group += head + steps * 4 * PANEL) {
        vec sums[TILE_ROWS][2 * PANEL_VECS];
        UNROLL for (int v = 0; v < vecs; v++) {
            const vec zeros = zeros_of(&w, GROUP(v), first + v % PANEL_VECS);
            UNROLL for (int r = 0; r < rows; r++) sums[r][v] = zeros * negated_sums[r * row_items + g];
        }
        for (i64 step = 0; step < steps; step++, x += codes, ahead += t.advance) {
            UNROLL for (int stream = 0; stream < MIN(vecs, PANEL_VECS); stream++) __builtin_prefetch(ahead + stream * t.gap, 0, 2);
            words halves[2][2 * PANEL_VECS];
            UNROLL for (int v = 0; v < (format == FP4) * vecs; v++) halves[0][v] = fp4_bytes(WORD(v)), halves[1][v] = fp4_bytes(WORD(v) >> 4);
            UNROLL for (int k = 0; k < codes; k++) {
                __asm__ volatile("" ::: "memory");  // or the compiler keeps the words in registers, and spills sums
                vec weights[2 * PANEL_VECS];
                UNROLL for (int v = 0; v < vecs; v++) weights[v] = code_of(format == FP4 ? halves[k % 2][v] : WORD(v), format, k);
                UNROLL for (int r = 0; r < rows; r++) {
                    const vec input = splat(x[r * row_items + k]);
                    UNROLL for (int v = 0; v < vecs; v++) sums[r][v] = fma_vec(input, weights[v], sums[r][v]);
                }
            }
        }
        UNROLL for (int v = 0; v < vecs; v++) {
            const vec scales = scales_of(GROUP(v), first + v % PANEL_VECS, w.scale_type);
            UNROLL for (int r = 0; r < rows; r++) OUT(r, v) = fma_vec(sums[r][v], scales, OUT(r, v));
        }
    }
#undef GROUP
#undef WORD
#undef OUT
}

INLINE void multiply_coded_rows(const Tile *t, const Weight *w, const int rows, const int format) {
    if (rows == TWO_PANELS) return multiply_coded_columns(t, w, 1, 0, 2 * PANEL_VECS, format);
    const int vecs = REGISTERS >= 32 || rows <= 2 ? PANEL_VECS : PANEL_VECS / 2;
    _Pragma("GCC unroll 1") for (int first = 0; first < PANEL_VECS; first += vecs) multiply_coded_columns(t, w, rows, first, vecs, format);
}

// A function for each count of rows and each format keeps the sums in registers.
#define EACH_COUNT(X, format) X(0, format) X(1, format) X(2, format) X(3, format) X(4, format) X(5, format) X(6, format)
#define EACH_COPY(X) EACH_COUNT(X, INT8) EACH_COUNT(X, FP8) EACH_COUNT(X, INT4) EACH_COUNT(X, FP4)
#define DEFINE(rows, format) \
    static void format##_by_##rows(const Tile *t, const Weight *w) { multiply_coded_rows(t, w, rows, format); }
#define LIST(rows, format) [format][rows] = format##_by_##rows,
EACH_COPY(DEFINE)

void multiply_coded(const Tile *t, const Weight *w, int rows) {
    static void (*const copies[][TILE_ROWS + 1])(const Tile *, const Weight *) = {EACH_COPY(LIST)};
    copies[w->format][rows](t, w);
}

void decode_row(const Weight *w, const char *panel, i64 output, char *to, int bf16) {
    const int codes = codes_in_word(w->format), v = output % PANEL / LANES, lane = output % LANES;
    for (i64 g = 0; g < w->groups; g++, panel += group_bytes(w)) {
        const vec scale = scales_of(panel, v, w->scale_type) * (w->factors ? w->factors[output] : 1), zero = zeros_of(w, panel, v);
        for (i64 i = 0; i < w->group; i++) {
            const i64 column = g * w->group + i, input = w->order ? w->order[column] : column, k = i % codes;
            const words word = ((const words *)(panel + head_bytes(w)))[i / codes * PANEL_VECS + v];
            const vec code = code_of(w->format == FP4 ? fp4_bytes(word >> k % 2 * 4) : word, w->format, k);
            const vec weight = (code * input_factor(w->format, k) - zero) * scale;
            if (input >= 0 && input < w->inputs) store(to, input, input + 1, bf16, splat(weight[lane]));
        }
    }
}
