/* Reductions over whole arrays, shared out among the threads. */
#include "kernel.h"

enum {
    SPAN = 8192,   /* floats in one task */
    COLUMNS = 256, /* neighbouring results in one task */
    COST = 16,     /* one float's share of the work, in multiply-adds */
};

typedef struct {
    float *x;
    size_t count;
} Floats;

static void canonicalize_task(void *context, size_t index, int worker)
{
    const Floats *all = context;
    isa->canonicalize(all->x + index * SPAN, MIN(SPAN, all->count - index * SPAN));
}

void canonicalize_nans(float *x, size_t count, int threads)
{
    parallel(useful_threads(threads, 4.0 * count), ceil_div(count, SPAN), canonicalize_task,
             &(Floats){x, count});
}

typedef struct {
    Reduction r;
    size_t rows_per_task, strips;
    size_t blocks; /* of each sum, with a total in `partial` for each */
    double *partial;
} Job;

INLINE bool is_cumulative(const Reduction *r) { return r->kind >= REDUCE_cumsum; }

/* Frozen: a running total in float64, rounded for each output. */
static void accumulate(const Reduction *r, const float *x, float *y, size_t columns)
{
    double totals[COLUMNS];
    memset(totals, 0, columns * sizeof(double));
    for (size_t i = 0, tally = 0; i < r->terms && !interrupted_after(&tally, columns); i++) {
        size_t at = (r->kind == REDUCE_cumsum ? i : r->terms - 1 - i) * r->inner;
        for (size_t j = 0; j < columns; j++)
            y[at + j] = (float)(totals[j] += x[at + j]);
    }
}

static void first_peaks(const Reduction *r, const float *x, int64_t *y, size_t columns)
{
    for (size_t j = 0, tally = 0; j < columns; j++) {
        size_t best = 0;
        float peak = x[j];
        for (size_t i = 1; i < r->terms && peak == peak && !interrupted_after(&tally, 1); i++)
            if (!(x[i * r->inner + j] <= peak))
                peak = x[(best = i) * r->inner + j];
        y[j] = best;
    }
}

static void reduce_integers(const Reduction *r, const int64_t *x, int64_t *y, size_t columns)
{
    const bool runs = is_cumulative(r);
    for (size_t j = 0, tally = 0; j < columns; j++) {
        int64_t total = 0, best = 0;
        for (size_t i = 0; i < r->terms && !interrupted_after(&tally, 1); i++) {
            const size_t at = (r->kind == REDUCE_reverse_cumsum ? r->terms - 1 - i : i) * r->inner + j;
            if (runs || r->kind == REDUCE_sum || r->kind == REDUCE_blocked_sum) {
                total = (uint64_t)total + x[at];
            } else if (!i || (r->kind == REDUCE_min ? x[at] < total : x[at] > total)) {
                total = x[at];
                best = i;
            }
            if (runs)
                y[at] = total;
        }
        if (!runs)
            y[j] = r->kind == REDUCE_argmax ? best : total;
    }
}

static void reduce_task(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Reduction *r = &job->r;
    const size_t top = index / job->strips * job->rows_per_task;
    const size_t left = index % job->strips * COLUMNS, columns = MIN(COLUMNS, r->inner - left);
    const bool runs = is_cumulative(r);
    for (size_t row = top; row < MIN(top + job->rows_per_task, r->outer); row++) {
        const size_t at = row * r->terms * r->inner + left, to = runs ? at : row * r->inner + left;
        const float *x = (const float *)r->x + at;
        float *y = (float *)r->y + to;
        double totals[COLUMNS];
        if (r->on_integers) {
            reduce_integers(r, (const int64_t *)r->x + at, (int64_t *)r->y + to, columns);
        } else if (runs) {
            accumulate(r, x, y, columns);
        } else if (r->kind == REDUCE_argmax) {
            first_peaks(r, x, (int64_t *)r->y + to, columns);
        } else if (r->kind == REDUCE_max || r->kind == REDUCE_min) {
            isa->extremes(x, r->terms, r->inner, columns, r->kind == REDUCE_min, y);
        } else {
            isa->sum(x, r->terms, r->inner, columns, totals);
            for (size_t j = 0; j < columns; j++)
                y[j] = (float)totals[j];
        }
    }
}

static void sum_block_task(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Reduction *r = &job->r;
    const size_t top = index / job->strips * job->rows_per_task;
    const size_t left = index % job->strips * COLUMNS;
    for (size_t at = top; at < MIN(top + job->rows_per_task, r->outer * job->blocks); at++) {
        const size_t first = at % job->blocks * SUM_BLOCK;
        isa->sum((const float *)r->x + (at / job->blocks * r->terms + first) * r->inner + left,
                 MIN(SUM_BLOCK, r->terms - first), r->inner, MIN(COLUMNS, r->inner - left),
                 job->partial + at * r->inner + left);
    }
}

/* Each block of SUM_BLOCK terms is summed by itself, and the blocks are added in order. */
static bool sum_in_blocks(Job *job, int threads)
{
    const Reduction *r = &job->r;
    job->blocks = ceil_div(r->terms, SUM_BLOCK);
    job->rows_per_task = ceil_div(SPAN, SUM_BLOCK * r->inner);
    job->partial = allocate_aligned(r->outer * job->blocks * r->inner * sizeof(double));
    if (!job->partial)
        return false;
    parallel(threads, ceil_div(r->outer * job->blocks, job->rows_per_task) * job->strips,
             sum_block_task, job);
    for (size_t row = 0; row < r->outer && !interrupted(); row++) {
        double *totals = job->partial + row * job->blocks * r->inner;
        for (size_t block = 1; block < job->blocks; block++)
            for (size_t j = 0; j < r->inner; j++)
                totals[j] += totals[block * r->inner + j];
        for (size_t j = 0; j < r->inner; j++)
            ((float *)r->y)[row * r->inner + j] = (float)totals[j];
    }
    free_aligned(job->partial);
    return true;
}

bool reduce(const Reduction *r, int threads)
{
    if (!r->outer || !r->inner || (!r->terms && is_cumulative(r)))
        return true;
    Job job = {*r, ceil_div(SPAN, r->terms * r->inner + 1), ceil_div(r->inner, COLUMNS)};
    threads = useful_threads(threads, (double)COST * r->outer * r->terms * r->inner);
    if (r->kind == REDUCE_blocked_sum && !r->on_integers && r->terms > SUM_BLOCK)
        return sum_in_blocks(&job, threads);
    parallel(threads, ceil_div(r->outer, job.rows_per_task) * job.strips, reduce_task, &job);
    return true;
}
