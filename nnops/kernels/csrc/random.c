/* Uniform numbers from Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011). Frozen. */
#include "kernel.h"

enum { SPAN = 4096, WORDS = 4, ROUNDS = 10, COST = 100 };

typedef struct {
    const uint64_t *key;
    float *y;
    size_t count;
} Draw;

static void draw_task(void *context, size_t index, int worker)
{
    const Draw *draw = context;
    const size_t last = MIN((index + 1) * SPAN, draw->count);
    for (size_t at = index * SPAN; at < last; at += WORDS) {
        uint64_t a = at / WORDS + 1, b = 0, c = 0, d = 0, low = draw->key[0], high = draw->key[1];
        _Pragma("GCC unroll 10") for (int round = 0; round < ROUNDS; round++) {
            const __uint128_t first = (__uint128_t)a * 0xD2E7470EE14C6C93;
            const __uint128_t second = (__uint128_t)c * 0xCA5A826395121157;
            a = (uint64_t)(second >> 64) ^ b ^ low;
            c = (uint64_t)(first >> 64) ^ d ^ high;
            b = (uint64_t)second;
            d = (uint64_t)first;
            low += 0x9E3779B97F4A7C15;
            high += 0xBB67AE8584CAA73B;
        }
        const uint64_t words[WORDS] = {a, b, c, d};
        for (size_t i = 0; i < WORDS; i++)
            if (at + i < last)
                draw->y[at + i] = (float)(int32_t)(words[i] >> 40) * 0x1p-24f;
    }
}

void draw_uniform(const uint64_t *key, float *y, size_t count, int threads)
{
    parallel(useful_threads(threads, (double)COST * count), ceil_div(count, SPAN), draw_task,
             &(Draw){key, y, count});
}
