// A page's checksum, as ../checksum.py defines it.
#include "kernels.h"
#include "splitmix.h"

// The compiler makes vector code of this loop.
#define SUM_OF(type) \
    for (i64 i = 0; i < a->words; i++, key += STEP) sum += mixed((uint64_t)((const type *)from)[i] + key)

static int sum_head(const void *job, i64 part) {
    const Checksum *a = job;
    const i64 head = part % a->heads;
    const char *from = a->pool + (a->pages[part / a->heads] * a->heads + head) * a->words * a->word_bytes;
    uint64_t sum = 0, key = (uint64_t)((a->first_head + head) * a->words + 1) * STEP;
    switch (a->word_bytes) {
        case 8: SUM_OF(int64_t); break;
        case 4: SUM_OF(int32_t); break;
        case 2: SUM_OF(int16_t); break;
        default: SUM_OF(int8_t);
    }
    a->out[part] = sum;
    return 0;
}

int checksum(const Checksum *a) { return spread(a->threads, a->count * a->heads, sum_head, a); }
