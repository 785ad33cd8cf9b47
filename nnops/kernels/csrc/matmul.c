/* Matrix products, cut into blocks of outputs for the threads. */
#include "kernel.h"

enum { COLUMN_UNIT = 4 * PANEL };

typedef struct {
    Product whole;
    bool is_transposed;
    Finish finish;
    size_t down, across; /* how many blocks make up a column, and a row */
} Blocks;

static void multiply_block(void *context, size_t index, int worker)
{
    const Blocks *blocks = context;
    const size_t i = index / blocks->across, j = index % blocks->across;
    Product p = blocks->whole;
    const size_t top = even_cut(p.rows, ROW_UNIT, blocks->down, i);
    const size_t left = even_cut(p.columns, COLUMN_UNIT, blocks->across, j);
    p.a += blocks->is_transposed ? top : top * p.a_stride;
    p.packed += left * p.depth;
    p.c += top * p.c_stride + left;
    p.rows = even_cut(p.rows, ROW_UNIT, blocks->down, i + 1) - top;
    p.columns = even_cut(p.columns, COLUMN_UNIT, blocks->across, j + 1) - left;
    (blocks->is_transposed ? isa->multiply_transposed : isa->multiply)(&p);

    Finish finish = blocks->finish;
    if (finish.bias)
        finish.bias += left;
    isa->finish(&finish, p.c, p.rows, p.columns, p.c_stride);
}

/* With few rows, reading the matrix costs more than multiplying by it. */
static double work_of(size_t rows, size_t depth, size_t columns)
{
    return (double)MAX(rows, 4) * depth * MAX(columns, PANEL);
}

void matmul(Matrix a, const float *packed, float *c, size_t columns, Finish finish, int threads)
{
    const size_t rows = a.rows;
    if (!rows || !columns)
        return;
    threads = useful_threads(threads, work_of(rows, a.columns, columns));
    Blocks blocks = {
        .whole = {.a = a.at, .a_stride = a.stride, .packed = packed, .c = c, .c_stride = columns,
                  .rows = rows, .depth = a.columns, .columns = columns},
        .is_transposed = a.is_transposed,
        .finish = finish,
    };
    size_t wanted = threads == 1 ? 1 : 4 * (size_t)threads;
    size_t across = ceil_div(wanted, ceil_div(rows, a.is_transposed ? 12 : 96));
    size_t width = MIN(1024, round_up(ceil_div(columns, across), COLUMN_UNIT));
    blocks.across = ceil_div(columns, width);
    size_t down = MAX(ceil_div(rows, 96), ceil_div(wanted, blocks.across));
    blocks.down = MIN(ceil_div(rows, ROW_UNIT), round_up(down, blocks.across > 1 ? 1 : threads));
    parallel(threads, blocks.down * blocks.across, multiply_block, &blocks);
}

enum { PARTIAL_FLOATS = 1 << 18, RUN = 4096 };

/* The blocks of a sum are independent, so some are computed side by side, and then added in order. */
typedef struct {
    const DeepProduct *p;
    float *scratch, *partial;
    size_t first, count;
} Round;

static void compute_block(void *context, size_t index, int worker)
{
    const Round *round = context;
    const DeepProduct *p = round->p;
    const size_t first = (round->first + index) * SUM_BLOCK;
    p->block(p->context, first, MIN(SUM_BLOCK, p->depth - first),
             round->scratch + worker * p->scratch_size,
             first ? round->partial + index * p->size : p->c);
}

static void add_blocks(void *context, size_t index, int worker)
{
    const Round *round = context;
    const size_t size = round->p->size, left = index * RUN, skipped = !round->first;
    isa->add_runs(round->partial + skipped * size + left, size, round->p->c + left, 0,
                  round->count - skipped, MIN(RUN, size - left));
}

bool multiply_by_blocks(const DeepProduct *p, int threads)
{
    const size_t blocks = ceil_div(p->depth, SUM_BLOCK);
    if (!blocks || !p->size) {
        clear(p->c, p->size);
        return true;
    }
    threads = (int)MIN((size_t)threads, blocks);
    const size_t at_once = MIN(blocks, round_up(ceil_div(PARTIAL_FLOATS, p->size), threads));
    Round round = {p, allocate_floats(threads * p->scratch_size + at_once * p->size)};
    if (!round.scratch)
        return false;
    round.partial = round.scratch + threads * p->scratch_size;
    for (; round.first < blocks && !interrupted(); round.first += at_once) {
        round.count = MIN(at_once, blocks - round.first);
        parallel(threads, round.count, compute_block, &round);
        parallel(useful_threads(threads, 8.0 * round.count * p->size), ceil_div(p->size, RUN),
                 add_blocks, &round);
    }
    free_aligned(round.scratch);
    return true;
}

typedef struct {
    const Layout *batch;
    Matrix a, b;
    float *c, *packed; /* the second has room for one matrix for each thread */
    int threads;       /* that share one product */
} Batch;

static void multiply_pair(void *context, size_t index, int worker)
{
    const Batch *job = context;
    Matrix a = job->a, b = job->b;
    float *packed = job->packed + worker * packed_size(b.rows, b.columns);
    a.at += row_offset(job->batch, 0, index);
    b.at += row_offset(job->batch, 1, index);
    pack_matrix(b, packed, job->threads);
    matmul(a, packed, job->c + index * a.rows * b.columns, b.columns, (Finish){0}, job->threads);
}

static Matrix rows_of(Matrix m, size_t first, size_t count)
{
    return (Matrix){m.at + first * (m.is_transposed ? 1 : m.stride), count, m.columns, m.stride,
                    m.is_transposed};
}

static Matrix transposed(Matrix m)
{
    return (Matrix){m.at, m.columns, m.rows, m.stride, !m.is_transposed};
}

static void multiply_terms(const void *context, size_t first, size_t count, float *packed, float *c)
{
    const Batch *job = context;
    pack_matrix(rows_of(job->b, first, count), packed, 1);
    matmul(transposed(rows_of(transposed(job->a), first, count)), packed, c, job->b.columns,
           (Finish){0}, 1);
}

bool batched_matmul(Layout *batch, Matrix a, Matrix b, float *c, int threads)
{
    const size_t count = simplify(batch, true);
    if (!count || !a.rows || !b.columns)
        return true;
    threads = useful_threads(threads, count * work_of(a.rows, b.rows, b.columns));
    /* A thread that takes whole blocks of terms reads rows that it has probably just written. */
    const size_t blocks = ceil_div(b.rows, SUM_BLOCK), size = a.rows * b.columns;
    if (count == 1 && size <= PARTIAL_FLOATS && b.rows > SUM_BLOCK &&
        (blocks >= 4 * (size_t)threads || b.rows % (threads * SUM_BLOCK) == 0))
        return multiply_by_blocks(&(DeepProduct){multiply_terms, &(Batch){batch, a, b}, c, b.rows,
                                                 size, packed_size(SUM_BLOCK, b.columns)},
                                  threads);
    const bool are_many = count >= 4 * (size_t)threads || count % threads == 0;
    Batch job = {batch, a, b, c, .threads = are_many ? 1 : threads};
    threads = are_many ? threads : 1;
    job.packed = allocate_floats(threads * packed_size(b.rows, b.columns));
    if (!job.packed)
        return false;
    parallel(threads, count, multiply_pair, &job);
    free_aligned(job.packed);
    return true;
}
