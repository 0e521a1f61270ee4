// Sampling, as ../../sampling.py defines it. Each draw works on a copy of its row, padded to whole vectors.
#include <math.h>

#include "kernels.h"
#include "splitmix.h"

#define BOUND 1e30f
#define FORBIDDEN -1e33f
#define LEAST -9999.f
#define NONE -1
#define GREEDY_BLOCK 256
#define SUMMED_AT_ONCE 512  // in float32, which would lose the small weights of a longer sum

typedef struct {  // `Record` of ../../draws.py
    uint64_t seed, place;
    int32_t row, given, top, top_k;
    float temperature, top_p, min_p, repetition_penalty;
    int32_t steered, edits, edits_at, mask_at;
} Record;

typedef struct {
    float *values;
    i64 size;
    float peak;
} Row;

#define EACH_VECTOR(i, row) for (i64 i = 0; i < (row)->size; i += LANES)
#define VECTOR(row, i) (*(vec *)((row)->values + (i)))

INLINE vec bounded(vec x) { return -max_vec(-choose((words)(x > -BOUND), x, splat(-BOUND)), splat(-BOUND)); }

INLINE vec weights(vec x, const Row *row, float temperature) { return exp_vec((x - row->peak) * (1 / temperature)); }

// Returns whether the logits can be scored: a NaN or an infinity leaves nothing to go by.
static int copy(Row *row, const float *raw) {
    vec peak = splat(-BOUND);
    words sound = ~(words){0};
    EACH_VECTOR(i, row) {
        vec x = load(raw, i, row->size, 0);
        if (row->size - i < LANES)
            for (i64 lane = row->size - i; lane < LANES; lane++) x[lane] = -INFINITY;
        sound &= (words)(x < INFINITY);
        peak = max_vec(peak, VECTOR(row, i) = bounded(x));
    }
    for (i64 i = row->size; i % LANES; i++) row->values[i] = -INFINITY;
    row->peak = max_of_lanes(peak)[0];
    return row->peak > -BOUND && !any_above(choose(sound, splat(0), splat(1)), splat(0));
}

static void steer(Row *row, const Record *draw, const int32_t *tables) {
    const int32_t *keys = tables + draw->edits_at;
    const float *amounts = (const float *)keys + draw->edits, penalty = draw->repetition_penalty;
    for (i64 i = 0; i < draw->edits; i++) {
        if ((uint32_t)keys[i] >> 1 >= row->size) continue;
        float *value = row->values + (keys[i] >> 1);
        if (keys[i] & 1) *value = *value > 0 ? *value / penalty : *value * penalty;
        *value += amounts[i];
    }
    words bit;
    for (int lane = 0; lane < LANES; lane++) bit[lane] = 1u << lane;
    vec peak = splat(FORBIDDEN);
    EACH_VECTOR(i, row) {
        vec x = VECTOR(row, i);
        if (draw->mask_at != NONE) {
            const word allowed = (word)tables[draw->mask_at + i / 32] >> i % 32;
            VECTOR(row, i) = x = choose((words)((bit & allowed) != 0) | (words)(x < FORBIDDEN), x, splat(FORBIDDEN));
        }
        peak = max_vec(peak, x);
    }
    row->peak = max_of_lanes(peak)[0];
}

// Of the tokens whose logits reach `floor`.
static double weight_from(const Row *row, float floor, float temperature) {
    double total = 0;
    for (i64 start = 0; start < row->size; start += SUMMED_AT_ONCE) {
        vec sum = splat(0);
        for (i64 i = start; i < MIN(start + SUMMED_AT_ONCE, row->size); i += LANES) {
            const vec x = VECTOR(row, i);
            sum += choose((words)(x >= floor), weights(x, row, temperature), splat(0));
        }
        total += sum_of_lanes(sum)[0];
    }
    return total;
}

INLINE int behind(const Row *row, int32_t a, int32_t b) {
    return row->values[a] < row->values[b] || (row->values[a] == row->values[b] && a > b);
}

static void sink(const Row *row, int32_t *heap, i64 count, i64 at, int32_t token) {
    for (i64 child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && behind(row, heap[child + 1], heap[child]);
        if (!behind(row, heap[child], token)) break;
        heap[at] = heap[child];
    }
    heap[at] = token;
}

// Leaves the `count` likeliest tokens in a heap, with the least of them first.
static void likeliest(const Row *row, int32_t *heap, i64 count) {
    for (i64 at = count - 1; at >= 0; at--) sink(row, heap, count, at, at);
    EACH_VECTOR(i, row) {
        if (!any_above(VECTOR(row, i), splat(row->values[heap[0]]))) continue;
        for (i64 token = MAX(i, count); token < i + LANES; token++)
            if (behind(row, heap[0], token)) sink(row, heap, count, 0, token);
    }
}

// The first of the largest, in one pass and with no copy. It passes over NaN.
static int32_t greedy(const float *values, i64 size) {
    float peak = -INFINITY;
    i64 winner = 0, start = 0;
    for (; start + GREEDY_BLOCK <= size; start += GREEDY_BLOCK) {
        vec most[4] = {splat(peak), splat(peak), splat(peak), splat(peak)};
        for (int i = 0; i < GREEDY_BLOCK; i += 4 * LANES)
            UNROLL for (int j = 0; j < 4; j++)
                most[j] = max_vec(*(const vec *)(values + start + i + j * LANES), most[j]);
        const vec all = max_vec(max_vec(most[0], most[1]), max_vec(most[2], most[3]));
        if (any_above(all, splat(peak))) winner = start, peak = max_of_lanes(all)[0];
    }
    for (; start < size; start++)
        if (values[start] > peak) winner = start, peak = values[start];
    while (values[winner] != peak && peak > -INFINITY) winner++;
    return winner;
}

static int32_t race(const Row *row, float floor, float temperature, uint64_t start) {
    int32_t winner = 0;
    float fastest = 0;
    EACH_VECTOR(i, row) {
        const vec x = VECTOR(row, i), weight = choose((words)(x >= floor), weights(x, row, temperature), splat(0));
        if (!any_above(weight, splat(fastest * 0x1p-32f))) continue;  // too slow even with the shortest wait
        int32_t bits[LANES];
        uint64_t state = start + (uint64_t)(i + 1) * STEP;
#pragma GCC unroll 1  // or it does not become vector code
        for (int lane = 0; lane < LANES; lane++, state += STEP) bits[lane] = mixed(state) >> 33;
        const vec u = (__builtin_convertvector(*(integers *)bits, vec) + 0.5f) * 0x1p-31f;
        if (!any_above(weight, u * fastest)) continue;  // a wait is longer than its u, so few need a logarithm
        for (int lane = 0; lane < LANES; lane++) {
            const float speed = weight[lane] / -log1pf(-MIN(u[lane], 1 - 0x1p-24f));
            if (speed > fastest) winner = i + lane, fastest = speed;
        }
    }
    return winner;
}

// Top-p needs no threshold. If a winner is outside the nucleus, the likelier tokens race again.
static int32_t sampled(const Row *row, const Record *draw, int32_t *heap) {
    const uint64_t start = mixed(mixed(draw->seed + STEP) + draw->place * STEP);
    const float temperature = draw->temperature;
    float floor = FORBIDDEN;  // the least logit that may be sampled
    if (draw->top_k) {
        likeliest(row, heap, draw->top_k);
        floor = row->values[heap[0]];
    }
    const double budget = draw->top_p < 1 ? draw->top_p * weight_from(row, floor, temperature) : 0;
    floor = MAX(floor, row->peak + temperature * logf(draw->min_p));
    for (;;) {
        const int32_t token = race(row, floor, temperature, start);
        if (draw->top_p >= 1 || row->values[token] == row->peak) return token;
        floor = nextafterf(row->values[token], INFINITY);
        if (weight_from(row, floor, temperature) < budget) return token;
    }
}

INLINE float reported(float logit, float peak, float log_total) { return MAX(logit - peak - log_total, LEAST); }

static void draw_one(const Sample *a, const Record *draw, Row *row, int32_t *heap, int32_t *result) {
    const float *raw = a->logits + draw->row * row->size;
    if (draw->temperature == 0 && draw->top == NONE && draw->given == NONE && !draw->steered) {
        result[0] = greedy(raw, row->size);
        if (fabsf(raw[result[0]]) < BOUND) return;
    }
    const int sound = copy(row, raw);
    const float peak = row->peak;
    const float log_total = draw->top != NONE && sound ? log(weight_from(row, -BOUND, 1)) : INFINITY;
    float *logprobs = (float *)result + 1 + a->widest;
    if (draw->top > 0) likeliest(row, heap, draw->top);
    for (i64 left = draw->top - 1; left >= 0; left--) {
        result[1 + left] = heap[0];
        logprobs[1 + left] = reported(row->values[heap[0]], peak, log_total);
        sink(row, heap, left, 0, heap[left]);
    }
    if (draw->steered) steer(row, draw, (const int32_t *)((const Record *)a->draws + a->count));
    if (draw->given != NONE) result[0] = draw->given;
    else result[0] = draw->temperature > 0 ? sampled(row, draw, heap) : greedy(row->values, row->size);
    if (draw->top != NONE) logprobs[0] = reported(bounded(splat(raw[result[0]]))[0], peak, log_total);
}

static int draw(const void *job, i64 i) {
    const Sample *a = job;
    const i64 padded = CEIL_DIV(a->vocabulary, LANES) * LANES;
    Row row = {scratch(2 * padded * sizeof(float)), a->vocabulary};
    if (!row.values) return 1;
    draw_one(a, (const Record *)a->draws + i, &row, (int32_t *)row.values + padded, a->out + i * 2 * (1 + a->widest));
    return 0;
}

int sample(const Sample *a) { return spread(a->threads, a->count, draw, a); }
