// One core's fastest reading and multiplying. limits.py compiles this for the processor that it runs on.

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// SUMS independent chains hide a multiply-add's latency, and still fit in the registers.
#if defined(__AVX512F__)
enum { WIDTH = 64, SUMS = 24 };
#elif defined(__AVX__)
enum { WIDTH = 32, SUMS = 12 };
#elif defined(__aarch64__)
enum { WIDTH = 16, SUMS = 24 };
#else
enum { WIDTH = 16, SUMS = 12 };
#endif
enum { LINE = 64, AHEAD = 1024 };

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef uint64_t Words __attribute__((vector_size(WIDTH)));

// The compiler cannot know this value, nor drop what is stored in the sinks.
static volatile float unknown = 0.5f;
static _Thread_local volatile Floats float_sink;
static _Thread_local volatile Words word_sink;

// Reads `streams` parts side by side, since a core's prefetchers may follow several faster than one.
double read_memory(const char *memory, size_t size, size_t streams, int prefetch) {
    size_t part = size / streams / LINE * LINE - LINE;  // a line short, so that the parts use other cache sets
    Words sum = {0};
    for (size_t offset = 0; offset < part; offset += LINE)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = memory + stream * part + offset;
            if (prefetch) __builtin_prefetch(line + AHEAD);
            for (int at = 0; at < LINE; at += WIDTH) sum ^= *(const Words *)(line + at);
        }
    word_sink = sum;
    return (double)part * streams;
}

// The others return the floating-point operations that they did.
double float32(size_t turns) {
    Floats sums[SUMS], factor = (Floats){0} + unknown;
    for (int each = 0; each < SUMS; each++) sums[each] = (Floats){0} + unknown;
    for (size_t turn = 0; turn < turns; turn++)
#pragma GCC unroll 24
        for (int each = 0; each < SUMS; each++) sums[each] = sums[each] * factor + factor;
    for (int each = 0; each < SUMS; each++) float_sink = sums[each];
    return 2.0 * WIDTH / sizeof(float) * SUMS * turns;
}

#if defined(__AVX512BF16__)
double bfloat16(size_t turns) {
    __m512 sums[SUMS];
    __m512bh factor = _mm512_cvtne2ps_pbh(_mm512_set1_ps(unknown), _mm512_set1_ps(unknown));
    for (int each = 0; each < SUMS; each++) sums[each] = _mm512_set1_ps(unknown);
    for (size_t turn = 0; turn < turns; turn++)
#pragma GCC unroll 24
        for (int each = 0; each < SUMS; each++) sums[each] = _mm512_dpbf16_ps(sums[each], factor, factor);
    for (int each = 0; each < SUMS; each++) float_sink = sums[each];
    return 2.0 * 32 * SUMS * turns;
}
#endif

#if defined(__AMX_BF16__)
double amx_bfloat16(size_t turns) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18, ROWS = 16 };
    if (syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)) return 0;  // no server can use it
    _Alignas(LINE) struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) shapes.row_bytes[tile] = LINE, shapes.rows[tile] = ROWS;
    __asm__ volatile("" : : "r"(&shapes) : "memory");  // GCC believes that the next line reads only 8 bytes
    _tile_loadconfig(&shapes);
    for (size_t turn = 0; turn < turns; turn++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_release();
    return 2.0 * ROWS * ROWS * 32 * 4 * turns;
}
#endif
