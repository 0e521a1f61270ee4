// Codes are widened in registers, and meet their inputs in float32 or as 16-bit whole numbers.
#include "codes.h"

#include "fp8.h"

// A product of 16-bit integers takes half the instructions. An input then keeps the bits down to 2^-15 of its
// group's largest, which is all of them for most bfloat16 numbers. The batch has no say in it.
INLINE int takes_whole_numbers(const Weight *w, int bf16) { return LANES > 4 && bf16 && codes_in_word(w->format) == 8 && w->group <= 128; }

// Each lane's sum of the products of its two halves.
INLINE integers dot_of_pairs(words a, words b) {
#if LANES == 16
    return (integers)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    __builtin_unreachable();
#endif
}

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

// The codes of inputs k and k + 4, with `word` as above.
INLINE words pair_of(words word, const int format, int k) {
    typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
    if (format == FP4) return (words)(k / 2 ? (pairs)word >> 8 : (pairs)word & 0xff);
    return (words)(k == 3 ? (pairs)word >> 12 : (pairs)word >> 4 * k & 0xf);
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

INLINE vec zeros_of(const char *group, int v, int format, int scale_type, int given) {
    const bytes *offsets = (const bytes *)(group + PANEL * scale_bytes(scale_type));
    return given ? __builtin_convertvector(extend(offsets[v]), vec) + usual_zero(format) : splat(usual_zero(format));
}

// In place. Each eight inputs become four pairs, as `pair_of` has their codes.
static void make_whole(const Weight *w, float *row) {
    const i64 columns = w->groups * w->group;
    for (i64 g = 0; g < w->groups; g++) {
        float *group = row + g * w->group;
        vec most = splat(0x1p-100f), sum = {0};
        for (i64 i = 0; i < w->group; i += LANES) most = max_vec(most, (vec)((words)load(group, i, w->group, 0) & 0x7fffffff));
        const words exponent = ((words)max_of_lanes(most) >> 23) - 14;
        const vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
        for (i64 i = 0; i < w->group; i += LANES) {
            const vec shifted = fma_vec(load(group, i, w->group, 0), (vec)((254 - exponent) << 23), rounder);
            sum -= shifted - rounder;  // which also passes on what is not a number
            store(group, i, w->group, 0, shifted);
        }
        row[columns + g] = sum_of_lanes(sum)[0];
        row[columns + w->groups + g] = ((vec)(exponent << 23))[0];
    }
    typedef word four __attribute__((vector_size(16), aligned(4)));
    for (i64 i = 0; i < columns / 8; i++) ((four *)row)[i] = (((four *)row)[2 * i] & 0xffff) | ((four *)row)[2 * i + 1] << 16;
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
    if (takes_whole_numbers(w, bf16)) return make_whole(w, to);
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
INLINE void multiply_coded_columns(const Tile *tile, const Weight *weight, const int rows, const int first, const int vecs, const int format,
                                   const int whole) {
    const Tile t = *tile;
    Weight w = *weight;
    w.format = format;
    const int turns = whole ? 4 : codes_in_word(format);
    const i64 steps = w.group / codes_in_word(format), head = head_bytes(&w), apart = panel_bytes(&w);
    const float *x = (const float *)t.rows, *negated_sums = x + w.groups * w.group, *units = negated_sums + w.groups;
    const i64 row_items = t.row_bytes / 4;
    const char *group = t.panel, *ahead = t.ahead + first * t.gap;
#define GROUP(v) (group + (v) / PANEL_VECS * apart)
#define WORD(v) ((const words *)(GROUP(v) + head))[step * PANEL_VECS + first + (v) % PANEL_VECS]
#define OUT(r, v) ((vec *)(t.out + (r) * t.out_stride))[first + (v)]
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++) OUT(r, v) = splat(0);
    for (i64 g = 0; g < w.groups; g++, group += head + steps * 4 * PANEL) {
        vec sums[TILE_ROWS][2 * PANEL_VECS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++) sums[r][v] = splat(0);
        for (i64 step = 0; step < steps; step++, x += turns, ahead += t.advance) {
            UNROLL for (int stream = 0; stream < MIN(vecs, PANEL_VECS); stream++) __builtin_prefetch(ahead + stream * t.gap, 0, 2);
            const word *inputs[TILE_ROWS];
            UNROLL for (int r = 0; r < rows; r++) {
                inputs[r] = (const word *)x + r * row_items;
                if (r) __asm__("" : "+r"(inputs[r]));  // or the compiler keeps an offset for each input of each row
            }
            words halves[2][2 * PANEL_VECS];
            UNROLL for (int v = 0; v < (format == FP4) * vecs; v++) halves[0][v] = fp4_bytes(WORD(v)), halves[1][v] = fp4_bytes(WORD(v) >> 4);
            UNROLL for (int k = 0; k < turns; k++) {
                __asm__ volatile("" ::: "memory");  // or the compiler keeps the words in registers, and spills sums
                vec weights[2 * PANEL_VECS];
                UNROLL for (int v = 0; v < vecs; v++) {
                    const words word = format == FP4 ? halves[k % 2][v] : WORD(v);
                    weights[v] = whole ? (vec)pair_of(word, format, k) : code_of(word, format, k);
                }
                UNROLL for (int r = 0; r < rows; r++) {
                    const words input = (words){0} + inputs[r][k];
                    UNROLL for (int v = 0; v < vecs; v++) {
                        sums[r][v] = whole ? (vec)((integers)sums[r][v] + dot_of_pairs(input, (words)weights[v]))
                                           : fma_vec((vec)input, weights[v], sums[r][v]);
#if LANES > 4
                        __asm__ volatile("" : "+v"(sums[r][v]));  // or the compiler reorders the work, and spills sums
#endif
                    }
                }
            }
        }
        // Each choice is made once for all vectors, since a short group leaves little time for branches.
#define EACH_SUM UNROLL for (int v = 0; v < vecs; v++) UNROLL for (int r = 0; r < rows; r++)
#define LESS_ZEROS(given) \
    EACH_SUM sums[r][v] = fma_vec(zeros_of(GROUP(v), first + v % PANEL_VECS, format, w.scale_type, given), splat(negated_sums[r * row_items + g]), sums[r][v])
#define SCALED(type)                                                                                                   \
    case type:                                                                                                         \
        EACH_SUM OUT(r, v) = fma_vec(whole ? sums[r][v] * units[r * row_items + g] : sums[r][v],                        \
                                     scales_of(GROUP(v), first + v % PANEL_VECS, type), OUT(r, v));                    \
        break;
        if (whole) EACH_SUM sums[r][v] = __builtin_convertvector((integers)sums[r][v], vec);
        if (format != FP8 && format != FP4 && w.has_zeros) LESS_ZEROS(1);
        else if (format != FP8) LESS_ZEROS(0);
        switch (codes_in_word(format) == 4 ? SCALES_F32 : w.scale_type) {
            SCALED(SCALES_F32) SCALED(SCALES_BF16) SCALED(SCALES_F16) SCALED(SCALES_FP8) SCALED(SCALES_EXPONENTS)
        }
        __asm__ volatile("" ::: "memory");  // the totals stay in memory
    }
}

INLINE void multiply_coded_rows(const Tile *t, const Weight *w, const int rows, const int format, const int whole) {
    if (rows > CODED_ROWS || (whole && LANES == 4)) return;  // never asked for
    if (rows == TWO_PANELS) return multiply_coded_columns(t, w, 1, 0, 2 * PANEL_VECS, format, whole);
    const int vecs = REGISTERS >= 32 || rows <= 2 ? PANEL_VECS : PANEL_VECS / 2;
    _Pragma("GCC unroll 1") for (int first = 0; first < PANEL_VECS; first += vecs) multiply_coded_columns(t, w, rows, first, vecs, format, whole);
}

// A function for each count of rows and each format keeps the sums in registers.
#define EACH_COUNT(X, ...) X(0, __VA_ARGS__) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#define EACH_COPY(X) \
    EACH_COUNT(X, INT8, 0) EACH_COUNT(X, FP8, 0) EACH_COUNT(X, INT4, 0) EACH_COUNT(X, FP4, 0) EACH_COUNT(X, INT4, 1) EACH_COUNT(X, FP4, 1)
#define DEFINE(rows, format, whole) \
    static void format##_##whole##_by_##rows(const Tile *t, const Weight *w) { multiply_coded_rows(t, w, rows, format, whole); }
#define LIST(rows, format, whole) [format][whole][rows] = format##_##whole##_by_##rows,
EACH_COPY(DEFINE)

void multiply_coded(const Tile *t, const Weight *w, int rows, int bf16) {
    static void (*const copies[][2][TILE_ROWS + 1])(const Tile *, const Weight *) = {EACH_COPY(LIST)};
    copies[w->format][takes_whole_numbers(w, bf16)][rows](t, w);
}

void decode_row(const Weight *w, const char *panel, i64 output, char *to, int bf16) {
    const int codes = codes_in_word(w->format), v = output % PANEL / LANES, lane = output % LANES;
    for (i64 g = 0; g < w->groups; g++, panel += group_bytes(w)) {
        const vec scale = scales_of(panel, v, w->scale_type) * (w->factors ? w->factors[output] : 1), zero = zeros_of(panel, v, w->format, w->scale_type, w->has_zeros);
        for (i64 i = 0; i < w->group; i++) {
            const i64 column = g * w->group + i, input = w->order ? w->order[column] : column, k = i % codes;
            const words word = ((const words *)(panel + head_bytes(w)))[i / codes * PANEL_VECS + v];
            const vec code = code_of(w->format == FP4 ? fp4_bytes(word >> k % 2 * 4) : word, w->format, k);
            const vec weight = (code * input_factor(w->format, k) - zero) * scale;
            if (input >= 0 && input < w->inputs) store(to, input, input + 1, bf16, splat(weight[lane]));
        }
    }
}
