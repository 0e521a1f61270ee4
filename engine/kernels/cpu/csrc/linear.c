// out = x times a packed weight, for one row or thousands. Each row may have its own matrix of a stack.
#include <stdlib.h>

#include "amx.h"
#include "kernels.h"

#define MOST_AHEAD (160 << 10)  // a larger panel might leave the cache again before its turn
#define STREAM_AHEAD 4096        // so a row or two prefetch only this far in front of their own reads
#define BLOCK_BYTES (LANES * 24 << 10)  // of rows that meet every panel in turn, and so must stay in the L2 cache
#define ABREAST 3  // panels, for a lone row
#define LEAST_BLOCK_ROWS 48     // with fewer, reading the weight again for each block would cost more

// Some rows that share a matrix. `first` counts in the sorted order.
typedef struct {
    i64 matrix, first, rows;
} Block;

INLINE int narrow_rows(const Linear *a) { return rows_are_bf16(a->format) || amx_takes(a->format, a->inputs); }

// Sorts the rows by matrix into `order`, and returns how many blocks they make. `ends` starts as zeros.
static i64 plan(const Linear *a, i64 most_rows, i64 *ends, i64 *order, Block *blocks) {
    for (i64 r = 0; r < a->rows; r++) ends[a->chosen ? a->chosen[r] : r % a->matrices]++;
    i64 count = 0;
    for (i64 matrix = 0, first = 0; matrix < a->matrices; matrix++) {
        const i64 rows = ends[matrix], parts = CEIL_DIV(rows, most_rows);
        const i64 each = parts ? CEIL_DIV(rows, parts * TILE_ROWS) * TILE_ROWS : 0;
        for (i64 done = 0; done < rows; done += each) blocks[count++] = (Block){matrix, first + done, MIN(each, rows - done)};
        ends[matrix] = first;
        first += rows;
    }
    for (i64 r = 0; r < a->rows; r++) order[ends[a->chosen ? a->chosen[r] : r % a->matrices]++] = r;
    return count;
}

typedef struct {
    Linear a;
    char *x;  // the rows in the sorted order, as the tiles take them
    i64 row_bytes, panels;
    const i64 *order;
    const Block *blocks;
} Job;

static int copy_row(const void *any, i64 r) {
    const Job job = *(const Job *)any;
    const Linear *a = &job.a;
    const char *from = a->x + job.order[r] / a->fan * a->inputs * item_size(a->bf16);
    for (i64 i = 0; i < a->inputs; i += LANES)
        store(job.x + r * job.row_bytes, i, a->inputs, narrow_rows(a), load(from, i, a->inputs, a->bf16));
    return 0;
}

INLINE void store_row(char *to, const float *sums, const float *scales, i64 columns, int bf16) {
    UNROLL for (int i = 0; i < PANEL; i += LANES) {
        const vec sum = *(const vec *)(sums + i);
        store(to, i, columns, bf16, scales ? sum * *(const vec *)(scales + i) : sum);
    }
}

// One block of rows times one panel.
static int multiply_block(const void *any, i64 item) {
    const Job job = *(const Job *)any;
    const Linear *a = &job.a;
    const Block block = job.blocks[item / job.panels];
    const i64 p = item % job.panels, row_bytes = job.row_bytes;
    const i64 steps = a->inputs >> (a->format == BF16), step = step_bytes(a->format);
    const int amx = amx_takes(a->format, a->inputs);
    const i64 index = block.matrix * job.panels + p, tiles = CEIL_DIV(block.rows, amx ? AMX_ROWS : TILE_ROWS);
    if (amx) amx_begin();
    const char *panel = a->panels + index * steps * step;
    // A panel's tiles fetch the next panel between them, so memory and arithmetic overlap.
    const char *next = expected_after(item) ?: panel + steps * step;
    float sums[AMX_ROWS][PANEL] __attribute__((aligned(64)));
    Tile t = {.rows = job.x + block.first * row_bytes, .row_bytes = row_bytes, .panel = panel, .steps = steps,
              .out = sums[0], .out_stride = PANEL,
              .ahead = next, .advance = CEIL_DIV(step, PANEL_VECS * tiles), .gap = steps * step / PANEL_VECS};
    if (block.rows <= 2 && steps * step > MOST_AHEAD) t.ahead = panel + STREAM_AHEAD, t.advance = step, t.gap = step / PANEL_VECS;
    const i64 least = block.rows / tiles, taller = block.rows % tiles, share = t.gap / tiles;
    const i64 columns = MIN(PANEL, a->outputs - p * PANEL), size = item_size(a->out_bf16), *order = job.order + block.first;
    const float *scales = a->scales ? a->scales + index * PANEL : NULL;
    char *out = a->out + p * PANEL * size;
    for (i64 tile = 0; tile < tiles; tile++) {
        const i64 rows = least + (tile < taller);
        for (i64 r = 0; r < rows; r++) __builtin_prefetch(out + order[r] * a->outputs * size, 1);
        if (amx) amx_multiply(&t);
        else multiply(&t, rows, a->format);
        for (i64 r = 0; r < rows; r++) {
            char *to = out + order[r] * a->outputs * size;
            if (a->out_bf16 && columns == PANEL && !scales) store_row(to, sums[r], NULL, PANEL, 1);  // the usual case
            else store_row(to, sums[r], scales, columns, a->out_bf16);
        }
        order += rows, t.rows += rows * row_bytes, t.ahead += share;
    }
    return 0;
}

// A lone row has registers to spare, and memory is quickest when several streams are simply read side by side.
static int multiply_abreast(const void *any, i64 item) {
    const Job *job = any;
    const i64 first = item * ABREAST, steps = job->a.inputs / 2;
    if ((first + ABREAST) * PANEL > job->a.outputs) {
        for (i64 p = first; p < MIN(first + ABREAST, job->panels); p++) multiply_block(job, p);
        return 0;
    }
    const words *panels = (const words *)job->a.panels + first * steps * PANEL_VECS;
    const float *x = (const float *)job->x;
    vec sums[ABREAST][PANEL_VECS] = {0};
    for (i64 step = 0; step < steps; step++)
        UNROLL for (int p = 0; p < ABREAST; p++) UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            const words pair = panels[(p * steps + step) * PANEL_VECS + v];
            sums[p][v] = fma_vec(splat(x[2 * step]), (vec)(pair << 16), sums[p][v]);
            sums[p][v] = fma_vec(splat(x[2 * step + 1]), (vec)(pair & 0xffff0000), sums[p][v]);
        }
    UNROLL for (int p = 0; p < ABREAST; p++) UNROLL for (int v = 0; v < PANEL_VECS; v++)
        store(job->a.out, (first + p) * PANEL + v * LANES, INT32_MAX, job->a.out_bf16, sums[p][v]);
    return 0;
}

int linear(const Linear *a) {
    // An odd number of cache lines, or a tile's rows could all fall into one set of the cache.
    const i64 row_bytes = (CEIL_DIV(a->inputs * item_size(narrow_rows(a)), 64) | 1) * 64;
    const i64 panels = CEIL_DIV(a->outputs, PANEL);
    const i64 x_bytes = (a->rows + (amx_takes(a->format, a->inputs) ? AMX_ROWS : 0)) * row_bytes;
    char *memory = malloc(x_bytes + a->rows * (sizeof(i64) + sizeof(Block)) + a->matrices * sizeof(i64) + 64);
    if (!memory) return 1;
    char *x = memory + -(uintptr_t)memory % 64;
    i64 *order = (i64 *)(x + x_bytes), *ends = memset(order + a->rows, 0, a->matrices * sizeof(i64));
    Block *blocks = (Block *)(ends + a->matrices);
    const i64 count = plan(a, MAX(LEAST_BLOCK_ROWS, BLOCK_BYTES / row_bytes), ends, order, blocks);

    const Job job = {*a, x, row_bytes, panels, order, blocks};
    spread(a->rows > 8 ? a->threads : 1, a->rows, copy_row, &job);
    const int abreast = LANES == 8 && a->rows == 1 && a->matrices == 1 && a->format == BF16 && panels >= 2 * ABREAST * a->threads;
    const int failed = abreast ? spread(a->threads, CEIL_DIV(panels, ABREAST), multiply_abreast, &job)
                               : spread(a->threads, count * panels, multiply_block, &job);
    free(memory);
    return failed;
}

int embed(const Embed *a) {
    for (i64 r = 0; r < a->rows; r++) {
        const i64 token = a->tokens[r];
        const char *panel = a->panels + token / PANEL * panel_bytes(a->format, a->inputs);
        char *out = a->out + r * a->inputs * item_size(a->bf16);
        if (a->format != INT8)
            for (i64 step = 0; step < a->inputs >> a->bf16; step++) ((word *)out)[step] = ((const word *)panel)[step * PANEL + token % PANEL];
        else
            for (i64 i = 0; i < a->inputs; i += LANES) {
                vec items = {0};
                for (i64 lane = 0; lane < MIN(LANES, a->inputs - i); lane++) items[lane] = (int8_t)panel[(i + lane) * PANEL + token % PANEL];
                store(out, i, a->inputs, a->bf16, items * a->scales[token]);
            }
    }
    return 0;
}
