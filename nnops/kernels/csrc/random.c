/* Uniform numbers, drawn by several threads. */
#include "kernel.h"

enum { SPAN = 4096, COST = 100 };

typedef struct {
    const uint64_t *key;
    float *y;
    size_t count;
} Draw;

static void draw_task(void *context, size_t index, int worker)
{
    const Draw *draw = context;
    const size_t last = MIN((index + 1) * SPAN, draw->count);
    for (size_t at = index * SPAN; at < last; at += PHILOX_WORDS)
        philox_uniform(draw->key, draw->y, at, last);
}

void draw_uniform(const uint64_t *key, float *y, size_t count, int threads)
{
    parallel(useful_threads(threads, (double)COST * count), ceil_div(count, SPAN), draw_task,
             &(Draw){key, y, count});
}
