/* Looking entries up by index, and adding into them. The indices have been checked. */
#include "kernel.h"

enum { SPAN_BYTES = 1 << 15, STRIP = 256 };

static void take_task(void *context, size_t index, int worker)
{
    const Lookup *l = context;
    const size_t each = ceil_div(SPAN_BYTES, l->width), first = index * each;
    size_t outer = first / l->count, i = first % l->count;
    for (size_t at = first; at < MIN(first + each, l->outer * l->count); at++) {
        char *to = (char *)l->chosen + at * l->width;
        const char *from = (const char *)l->table + (outer * l->size + l->indices[i]) * l->width;
        l->width == 4 ? memcpy(to, from, 4) : memcpy(to, from, l->width);
        if (++i == l->count) {
            i = 0;
            outer++;
        }
    }
}

void take(const Lookup *l, int threads)
{
    if (!l->outer || !l->count || !l->width)
        return;
    parallel(useful_threads(threads, 2.0 * l->outer * l->count * MAX(l->width, 16)),
             ceil_div(l->outer * l->count, ceil_div(SPAN_BYTES, l->width)), take_task, (void *)l);
}

/* An entry gets its updates in the order of the indices. */
static void scatter_task(void *context, size_t index, int worker)
{
    const Lookup *l = context;
    const size_t width = l->width / sizeof(float), strips = ceil_div(width, STRIP);
    const size_t outer = index / strips, left = index % strips * STRIP;
    const size_t columns = MIN(STRIP, width - left);
    for (size_t i = 0, tally = 0; i < l->count && !interrupted_after(&tally, columns); i++) {
        float *to = (float *)l->table + (outer * l->size + l->indices[i]) * width + left;
        const float *from = (const float *)l->chosen + (outer * l->count + i) * width + left;
        for (size_t j = 0; j < columns; j++)
            to[j] += from[j];
    }
}

void scatter_add(const Lookup *l, int threads)
{
    if (l->count)
        parallel(useful_threads(threads, 2.0 * l->outer * l->count * l->width),
                 l->outer * ceil_div(l->width / sizeof(float), STRIP), scatter_task, (void *)l);
}

void scatter_add_integers(const Lookup *l)
{
    const size_t width = l->width / sizeof(uint64_t), count = width ? l->outer * l->count : 0;
    for (size_t at = 0, tally = 0; at < count && !interrupted_after(&tally, width); at++) {
        const size_t entry = at / l->count * l->size + l->indices[at % l->count];
        for (size_t j = 0; j < width; j++)
            ((uint64_t *)l->table)[entry * width + j] += ((uint64_t *)l->chosen)[at * width + j];
    }
}
