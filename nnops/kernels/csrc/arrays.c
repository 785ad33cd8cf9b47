/* Elementwise functions and reductions over whole arrays, shared out among the threads. */
#include "kernel.h"

enum {
    SPAN = 8192,   /* floats in one task */
    COLUMNS = 256, /* neighbouring sums in one task */
    COST = 16,     /* one float's share of the work, in multiply-adds */
};

typedef struct {
    const float *x, *exponent;
    float *y;
    size_t count;
    Function function;
} Mapping;

static void map_task(void *context, size_t index, int worker)
{
    const Mapping *m = context;
    size_t first = index * SPAN, count = MIN(SPAN, m->count - first);
    if (m->exponent)
        isa->power(m->x + first, m->exponent + first, m->y + first, count);
    else
        isa->map(m->function, m->x + first, m->y + first, count);
}

static void run_mapping(Mapping m, int threads)
{
    threads = useful_threads(threads, (double)COST * m.count);
    parallel(threads, ceil_div(m.count, SPAN), map_task, &m);
}

void map(Function function, const float *x, float *y, size_t count, int threads)
{
    run_mapping((Mapping){.x = x, .y = y, .count = count, .function = function}, threads);
}

void power(const float *x, const float *exponent, float *y, size_t count, int threads)
{
    run_mapping((Mapping){.x = x, .exponent = exponent, .y = y, .count = count}, threads);
}

static void canonicalize_task(void *context, size_t index, int worker)
{
    const Mapping *m = context;
    isa->canonicalize(m->y + index * SPAN, MIN(SPAN, m->count - index * SPAN));
}

void canonicalize_nans(float *x, size_t count, int threads)
{
    parallel(useful_threads(threads, 4.0 * count), ceil_div(count, SPAN), canonicalize_task,
             &(Mapping){.y = x, .count = count});
}

typedef enum { SUM, CUMSUM, SOFTMAX, LOG_SOFTMAX } Kind;

typedef struct {
    Kind kind;
    const float *x;
    float *y;
    size_t outer, terms, inner, rows_per_task, strips;
} Reduction;

/* Frozen: a running total in float64, rounded for each output. */
static void accumulate(const float *x, size_t terms, size_t stride, size_t columns, float *y)
{
    double totals[COLUMNS];
    memset(totals, 0, columns * sizeof(double));
    for (size_t i = 0, tally = 0; i < terms && !interrupted_after(&tally, columns); i++)
        for (size_t j = 0; j < columns; j++)
            y[i * stride + j] = (float)(totals[j] += x[i * stride + j]);
}

static void reduce_task(void *context, size_t index, int worker)
{
    const Reduction *r = context;
    size_t top = index / r->strips * r->rows_per_task, left = index % r->strips * COLUMNS;
    size_t columns = MIN(COLUMNS, r->inner - left);
    for (size_t row = top; row < MIN(top + r->rows_per_task, r->outer); row++) {
        size_t at = row * r->terms * r->inner + left;
        if (r->kind == SUM)
            isa->sum(r->x + at, r->terms, r->inner, columns, r->y + row * r->inner + left);
        else if (r->kind == CUMSUM)
            accumulate(r->x + at, r->terms, r->inner, columns, r->y + at);
        else
            isa->softmax(r->x + at, r->y + at, r->terms, r->kind == LOG_SOFTMAX);
    }
}

static void reduce(Kind kind, const float *x, float *y, size_t outer, size_t terms, size_t inner,
                   int threads)
{
    if (!terms && kind != SUM) /* an empty array may have any number of rows */
        return;
    Reduction r = {kind, x, y, outer, terms, inner, ceil_div(SPAN, terms * inner + 1),
                   ceil_div(inner, COLUMNS)};
    threads = useful_threads(threads, (double)COST * outer * terms * inner);
    parallel(threads, ceil_div(outer, r.rows_per_task) * r.strips, reduce_task, &r);
}

void sum(const float *x, float *y, size_t outer, size_t terms, size_t inner, int threads)
{
    reduce(SUM, x, y, outer, terms, inner, threads);
}

void cumsum(const float *x, float *y, size_t outer, size_t terms, size_t inner, int threads)
{
    reduce(CUMSUM, x, y, outer, terms, inner, threads);
}

void softmax(const float *x, float *y, size_t outer, size_t terms, bool logarithm, int threads)
{
    reduce(logarithm ? LOG_SOFTMAX : SOFTMAX, x, y, outer, terms, 1, threads);
}
