// The kernels that treat each token's row alone.
#include <math.h>

#include "kernels.h"

#define WORTH_THREADS 4096  // items; below it, handing work over costs more than it saves

#define EACH_ROW(work, a) spread((a)->rows * (a)->width > WORTH_THREADS ? (a)->threads : 1, (a)->rows, work, a)

INLINE void normalise(const char *row, const char *weight, char *out, i64 width, float epsilon, int bf16) {
    vec squares = splat(0);
    for (i64 i = 0; i < width; i += LANES) {
        const vec item = load(row, i, width, bf16);
        squares = fma_vec(item, item, squares);
    }
    const float scale = 1 / sqrtf(sum_of_lanes(squares)[0] / width + epsilon);
    for (i64 i = 0; i < width; i += LANES)
        store(out, i, width, bf16, load(row, i, width, bf16) * scale * load(weight, i, width, bf16));
}

static int add_norm_row(const void *job, i64 row) {
    const AddNorm a = *(const AddNorm *)job;
    const i64 width = a.width, offset = row * width * item_size(a.bf16);
    char *residual = a.residual + offset;
    for (i64 i = 0; a.x && i < width; i += LANES)
        store(residual, i, width, a.bf16, load(residual, i, width, a.bf16) + load(a.x + offset, i, width, a.bf16));
    normalise(residual, a.weight, a.out + offset, width, a.epsilon, a.bf16);
    return 0;
}

static int norm_heads_row(const void *job, i64 row) {
    const NormHeads a = *(const NormHeads *)job;
    const i64 item = item_size(a.bf16);
    for (i64 at = 0; at < a.heads * a.dim; at += a.dim) {
        char *head = a.x + (row * a.width + at) * item;
        normalise(head, a.weight + at * item, head, a.dim, a.epsilon, a.bf16);
    }
    return 0;
}

static int silu_mul_row(const void *job, i64 row) {
    const SiluMul a = *(const SiluMul *)job;
    const i64 width = a.width, row_bytes = width * item_size(a.bf16);
    const char *gates = a.gate_up + 2 * row * row_bytes, *ups = gates + row_bytes;
    for (i64 i = 0; i < width; i += LANES) {
        vec gate = load(gates, i, width, a.bf16);
        vec decay = exp_vec(-max_vec(gate, -gate));  // of -|gate|, which cannot overflow
        vec sigmoid = choose((words)(gate < splat(0)), decay, splat(1)) / (1 + decay);
        store(a.out + row * row_bytes, i, width, a.bf16, gate * sigmoid * load(ups, i, width, a.bf16));
    }
    return 0;
}

static int mix_row(const void *job, i64 row) {
    const Mix a = *(const Mix *)job;
    const i64 width = a.width, row_bytes = width * item_size(a.bf16);
    for (i64 i = 0; i < width; i += LANES) {
        vec sum = splat(0);
        for (i64 part = row * a.count; part < (row + 1) * a.count; part++)
            sum = fma_vec(splat(a.shares[part]), load(a.parts + part * row_bytes, i, width, a.bf16), sum);
        store(a.out + row * row_bytes, i, width, a.bf16, sum);
    }
    return 0;
}

int add_norm(const AddNorm *a) { return EACH_ROW(add_norm_row, a); }
int norm_heads(const NormHeads *a) { return EACH_ROW(norm_heads_row, a); }
int silu_mul(const SiluMul *a) { return EACH_ROW(silu_mul_row, a); }
int mix(const Mix *a) { return EACH_ROW(mix_row, a); }

int rotation(const Rotation *a) {
    for (i64 row = 0; row < a->rows; row++)
        for (i64 pair = 0; pair < a->pairs; pair++) {
            const float angle = (float)a->positions[row] * a->frequencies[pair], magnitude = a->magnitude;
            float *out = a->out + 2 * row * a->pairs + pair;
            out[0] = cosf(angle) * magnitude, out[a->pairs] = sinf(angle) * magnitude;
        }
    return 0;
}
