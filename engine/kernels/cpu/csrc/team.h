// The threads that share a kernel's work, and the cores that the workers of one machine lend each other.
#pragma once
#include "vector.h"

#define MOST_SEATS 256

typedef int (*Work)(const void *job, i64 item);  // nonzero if it ran out of memory

// Returns when all `count` items are done. The caller works too, and never waits for a thread to wake.
int spread(i64 threads, i64 count, Work work, const void *job);

// This thread's working memory, aligned to a cache line and good until it asks again. NULL if there is none.
void *scratch(i64 bytes);

// Names the memory that the next product will stream through, as `count` items of so many bytes, or none.
void expect(const char *memory, i64 count, i64 item_bytes);

// For the last item of a thread's run, where its run of that memory begins. Otherwise NULL.
const char *expected_after(i64 item);

// One worker's line on the board that a machine's workers share. See common/host/board.py.
typedef struct {
    _Alignas(64) _Atomic i64 busy_until;  // in nanoseconds of the monotonic clock
} Claim;

// From now on this process has claims[ours], and uses only its share of the cores among those who are busy.
void join_board(Claim *claims, i64 count, i64 ours);
