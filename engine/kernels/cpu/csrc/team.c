// Each seat has a run of neighbouring items, and a thread that has finished its own takes from the others.
// So a job needs no thread but the caller, and a helper may come or go between any two items.
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define SPIN_NS 100000        // for the next job, before a helper sleeps
#define CLAIM_NS 100000000    // within a job. It lapses by itself, so a dead worker's cores are not lost
#define ITEMS_A_CLAIM 16
#define LINGER_NS 1000000     // after a job, which covers the Python between two kernels or two steps
#define EXPECTED_BYTES 131072  // for each thread, which is well within its cache

#ifdef __x86_64__
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE()
#endif

typedef struct {
    _Alignas(64) _Atomic uint64_t items;  // the end of its run in the high half, and its next in the low
    pthread_mutex_t lock;
    pthread_cond_t called;
} Seat;

static struct {
    _Alignas(64) Work work;  // a thread reads these two only once it holds an item, when they cannot change
    const void *job;
    _Atomic i64 jobs, threads, expected_count, expected_item_bytes;
    const char *_Atomic expected;
    _Alignas(64) _Atomic i64 done, failed;
    _Alignas(64) atomic_bool awake[MOST_SEATS];
    _Alignas(64) atomic_flag taken;
    i64 helpers;
    Seat seats[MOST_SEATS];
} team;

static struct {
    Claim *claims;
    i64 count, ours;
} board;

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

void join_board(Claim *claims, i64 count, i64 ours) { board.claims = claims, board.count = count, board.ours = ours; }

static void claim(i64 nanoseconds) {
    if (board.count) atomic_store_explicit(&board.claims[board.ours].busy_until, now() + nanoseconds, memory_order_relaxed);
}

// How many of the seats may work now. The busy workers divide them evenly.
static i64 allowed(i64 threads) {
    i64 busy = 1, before = 0;
    for (i64 other = 0, time = 0; other < board.count; other++) {
        const i64 until = other == board.ours ? 0 : board.claims[other].busy_until;
        if (until && until > (time = time ?: now())) busy++, before += other < board.ours;  // the clock is slow
    }
    return threads / busy + (before < threads % busy);
}

void *scratch(i64 bytes) {
    static _Thread_local void *memory;
    static _Thread_local i64 size;
    if (bytes > size) {
        free(memory);
        memory = aligned_alloc(64, CEIL_DIV(bytes, 64) * 64);
        size = memory ? bytes : 0;
    }
    return memory;
}

void expect(const char *memory, i64 count, i64 item_bytes) {
    atomic_store_explicit(&team.expected_count, count, memory_order_relaxed);
    atomic_store_explicit(&team.expected_item_bytes, item_bytes, memory_order_relaxed);
    atomic_store_explicit(&team.expected, memory, memory_order_relaxed);
}

static const char *expected_run(i64 seat) {
    const char *memory = team.expected;
    return memory ? memory + seat * team.expected_count / team.threads * team.expected_item_bytes : NULL;
}

static _Thread_local struct {
    i64 seat, last;
} run_in_hand = {0, -1};

const char *expected_after(i64 item) { return item == run_in_hand.last ? expected_run(run_in_hand.seat) : NULL; }

// One turn of a waiting loop. Memory would stand idle meanwhile, so it fetches the start of this seat's next run.
static void bide(i64 seat) {
    static _Thread_local const char *run;
    static _Thread_local i64 fetched;
    const char *expected = expected_run(seat);
    if (run != expected) run = expected, fetched = 0;
    if (!run || fetched >= EXPECTED_BYTES) return PAUSE();
    for (int line = 0; line < 8; line++, fetched += 64) __builtin_prefetch(run + fetched, 0, 2);
}

static void call_helpers(i64 seats) {
    for (i64 seat = 1; seat < MIN(seats, team.helpers + 1); seat++)
        if (!team.awake[seat]) {
            pthread_mutex_lock(&team.seats[seat].lock);
            team.awake[seat] = 1;
            pthread_mutex_unlock(&team.seats[seat].lock);
            pthread_cond_signal(&team.seats[seat].called);
        }
}

// Returns false if this seat's core has been taken back.
static int take_items(i64 seat) {
    const i64 threads = team.threads;
    i64 done = 0, seats = threads;
    for (i64 turn = 0; turn < threads; turn++) {
        _Atomic uint64_t *run = &team.seats[(seat + turn) % threads].items;
        for (uint64_t items = *run; (uint32_t)items < items >> 32; items = *run) {
            if ((seats = allowed(threads)) <= seat && seat) break;
            if (!seat && done % ITEMS_A_CLAIM == 0) claim(CLAIM_NS);
            if (!seat) call_helpers(seats);
            items = atomic_fetch_add(run, 1);
            if ((uint32_t)items >= items >> 32) break;
            run_in_hand.seat = seat, run_in_hand.last = seats == threads || turn == threads - 1 ? (i64)(items >> 32) - 1 : -1;
            if (team.work(team.job, (uint32_t)items)) team.failed = 1;
            done++;
        }
    }
    run_in_hand.last = -1;
    if (done) team.done += done;
    return seat < seats;
}

static void *help(void *argument) {
    const i64 seat = (intptr_t)argument;
    Seat *ours = &team.seats[seat];
    for (;;) {
        pthread_mutex_lock(&ours->lock);
        while (!team.awake[seat]) pthread_cond_wait(&ours->called, &ours->lock);
        pthread_mutex_unlock(&ours->lock);
        for (i64 seen = 0, since = now(); now() - since < SPIN_NS;) {
            if (seen == team.jobs) {
                bide(seat);
                continue;
            }
            seen = team.jobs;
            if (!take_items(seat)) break;
            since = now();
        }
        team.awake[seat] = 0;
    }
    return NULL;
}

static void forget_helpers(void) { memset(&team, 0, sizeof team); }

// If the system refuses a thread, the others do its share.
static void start_helpers(i64 count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!team.helpers) pthread_atfork(NULL, NULL, forget_helpers);
    for (pthread_t thread; team.helpers < count; team.helpers++) {
        Seat *seat = &team.seats[team.helpers + 1];
        pthread_mutex_init(&seat->lock, NULL);
        pthread_cond_init(&seat->called, NULL);
        if (pthread_create(&thread, NULL, help, (void *)(intptr_t)(team.helpers + 1))) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int spread(i64 threads, i64 count, Work work, const void *job) {
    if (threads == 1 || count <= 1 || atomic_flag_test_and_set(&team.taken)) {
        for (i64 item = 0; item < count; item++)
            if (work(job, item)) return 1;
        return 0;
    }
    threads = MIN(threads, MOST_SEATS);
    if (team.helpers < threads - 1) start_helpers(threads - 1);
    team.work = work, team.job = job;
    atomic_store_explicit(&team.threads, threads, memory_order_relaxed);
    atomic_store_explicit(&team.done, 0, memory_order_relaxed);
    for (i64 seat = 0; seat < threads; seat++) {
        const uint64_t items = (seat + 1) * count / threads << 32 | seat * count / threads;
        atomic_store_explicit(&team.seats[seat].items, items, memory_order_release);
    }
    atomic_store_explicit(&team.jobs, team.jobs + 1, memory_order_release);
    take_items(0);
    for (i64 since = now(); team.done < count;)
        if (now() - since < SPIN_NS) bide(0);
        else sched_yield();  // whoever holds the last item may be waiting for this core
    claim(LINGER_NS);
    const int failed = team.failed && atomic_exchange(&team.failed, 0);
    atomic_flag_clear(&team.taken);
    return failed;
}
