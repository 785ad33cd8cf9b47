/* The backward pass of a recurrent layer. docs/arithmetic.md gives its order.
 *
 * Time is cut into chunks. While some threads walk back through one chunk, collecting the gates'
 * gradients, the chunk before it is turned into gradients of x and of the weights. That work comes
 * in many small tasks, which fill the gaps that the walk leaves.
 */
#include "rnn.h"

enum { CHUNK_ROWS = SUM_BLOCK, STRIP = 4 * PANEL, DX_ROWS = 48, ROWS_TO_WALK = 4 };

/* The steps [first, last), last first, with a row for each sequence that is running. */
typedef struct {
    size_t first, last, rows;
    float *da, *dq;       /* [rows][gate_stride]; the same array except in a GRU */
    float *factors;       /* [depth][factor_stride]: x, ones, the earlier h, ones, all transposed */
    const float **x, **h; /* [rows]: where each row has its input and its earlier state */
} Chunk;

typedef struct {
    const Layer *layer;
    const Gradients *gradients;
    Schedule schedule;
    size_t columns, strips, depth, capacity;
    size_t state_stride, gate_stride, factor_stride, scratch_size;
    float *w, *r;   /* packed */
    float *dh, *dc; /* [rank][state_stride] */
    float *totals;  /* [strip][depth][STRIP]: the sum over chunks of factors times da or dq */
    float *scratch; /* [thread][scratch_size] */
    Chunk walking, walked;
    size_t walkers, tasks_per_thread;
} Pass;

/* Makes `walking` the chunk that ends at step `last`. */
static void plan_chunk(Pass *pass, size_t last)
{
    const Layer *layer = pass->layer;
    const Sequence *ranked = pass->schedule.ranked;
    Chunk *chunk = &pass->walking;
    chunk->rows = 0;
    const size_t steps = MAX(1, CHUNK_ROWS / layer->batch);
    chunk->last = last;
    chunk->first = last ? (last - 1) / steps * steps : 0;
    for (size_t t = last; t-- > chunk->first;) {
        size_t active = active_rows(ranked, layer->batch, t);
        for (size_t i = 0; i < active; i++, chunk->rows++) {
            chunk->x[chunk->rows] = layer->x + position(layer, ranked[i], t) * layer->inputs;
            chunk->h[chunk->rows] =
                t ? layer->y + position(layer, ranked[i], t - 1) * layer->y_width
                  : layer->h0 + ranked[i].row * layer->units;
        }
    }
}

typedef struct {
    Product product;
    size_t shares;
} Shared;

static void multiply_share(void *context, size_t share, int worker)
{
    const Shared *shared = context;
    Product p = shared->product;
    size_t panels = p.columns / PANEL, left = panels * share / shared->shares * PANEL;
    p.columns = panels * (share + 1) / shared->shares * PANEL - left;
    p.packed += left * p.depth;
    p.c += left;
    if (p.start)
        p.start += left;
    isa->multiply(&p);
}

/* Takes one share of the running rows back through the chunk's steps. */
static void walk(const Pass *pass, size_t share, size_t shares)
{
    const Layer *layer = pass->layer;
    const Chunk *chunk = &pass->walking;
    const Sequence *ranked = pass->schedule.ranked;
    const size_t running = active_rows(ranked, layer->batch, chunk->first);
    const size_t top = running * share / shares, stride = pass->state_stride;
    const size_t saved_stride = record_width(layer->mode, layer->units);
    const int threads = pass->schedule.step_threads;
    for (size_t t = chunk->last, row = 0, tally = 0, active; t-- > chunk->first; row += active) {
        active = active_rows(ranked, running, t);
        size_t bottom = MIN(active, running * (share + 1) / shares);
        if (bottom <= top)
            continue;
        for (size_t i = top; i < bottom && !interrupted_after(&tally, saved_stride); i++)
            isa->cell_gradient(&(CellGradient){
                .mode = layer->mode, .units = layer->units,
                .saved = layer->record + (t * layer->batch + i) * saved_stride,
                .dy = pass->gradients->dy + position(layer, ranked[i], t) * layer->y_width,
                .dh = pass->dh + i * stride, .dc = pass->dc + i * stride,
                .da = chunk->da + (row + i) * pass->gate_stride,
                .dq = chunk->dq + (row + i) * pass->gate_stride});
        /* dh = dq R. A GRU adds this to what its cell left there. */
        float *dh = pass->dh + top * stride;
        Product p = {.a = chunk->dq + (row + top) * pass->gate_stride,
                     .a_stride = pass->gate_stride, .packed = pass->r,
                     .start = layer->mode == GRU ? dh : NULL, .start_stride = stride,
                     .c = dh, .c_stride = stride, .rows = bottom - top,
                     .depth = pass->columns, .columns = round_up(layer->units, PANEL)};
        parallel(threads, threads, multiply_share, &(Shared){p, threads});
    }
}

/* dx += da W, for some rows of the walked chunk. */
static void propagate_input(const Pass *pass, size_t block, float *scratch)
{
    const Chunk *chunk = &pass->walked;
    size_t inputs = pass->layer->inputs, top = block * DX_ROWS;
    Product p = {.a = chunk->da + top * pass->gate_stride, .a_stride = pass->gate_stride,
                 .packed = pass->w, .c = scratch, .c_stride = padded_stride(inputs),
                 .rows = MIN(DX_ROWS, chunk->rows - top), .depth = pass->columns,
                 .columns = round_up(inputs, PANEL)};
    isa->multiply(&p);
    for (size_t i = 0; i < p.rows; i++) {
        float *dx = pass->gradients->dx + (chunk->x[top + i] - pass->layer->x);
        for (size_t j = 0; j < inputs; j++)
            dx[j] += p.c[i * p.c_stride + j];
    }
}

/* totals += [x, 1]' da and [h, 1]' dq, for one strip of the walked chunk's columns. */
static void accumulate_strip(const Pass *pass, size_t strip, float *packed)
{
    const Chunk *chunk = &pass->walked;
    size_t left = strip * STRIP, columns = MIN(STRIP, pass->columns - left);
    size_t split = chunk->da == chunk->dq ? pass->depth : pass->layer->inputs + 1;
    bool is_first = chunk->last == pass->schedule.ranked[0].length;
    for (size_t top = 0; top < pass->depth; top = top ? pass->depth : split) {
        float *totals = pass->totals + (strip * pass->depth + top) * STRIP;
        pack((top ? chunk->dq : chunk->da) + left, pass->gate_stride, chunk->rows, columns, packed);
        isa->multiply(&(Product){.a = chunk->factors + top * pass->factor_stride,
                                 .a_stride = pass->factor_stride, .packed = packed,
                                 .start = is_first ? NULL : totals, .start_stride = STRIP,
                                 .c = totals, .c_stride = STRIP,
                                 .rows = top ? pass->depth - top : split, .depth = chunk->rows,
                                 .columns = round_up(columns, PANEL)});
    }
}

static size_t input_blocks(const Pass *pass)
{
    return pass->gradients->dx ? ceil_div(pass->walked.rows, DX_ROWS) : 0;
}

static size_t walked_strips(const Pass *pass) { return pass->walked.rows ? pass->strips : 0; }

/* Jobs are dealt out in turn, largest first, so that every thread starts with a walk. */
static void run_job(void *context, size_t index, int worker)
{
    const Pass *pass = context;
    const Layer *layer = pass->layer;
    const Chunk *next = &pass->walking;
    size_t each = pass->tasks_per_thread;
    size_t job = index % each * pass->schedule.threads + index / each;
    float *scratch = pass->scratch + worker * pass->scratch_size;
    if (job < pass->walkers)
        walk(pass, job, pass->walkers);
    else if ((job -= pass->walkers) < input_blocks(pass))
        propagate_input(pass, job, scratch);
    else if ((job -= input_blocks(pass)) < walked_strips(pass))
        accumulate_strip(pass, job, scratch);
    else if ((job -= walked_strips(pass)) == 0)
        transpose(next->h, next->rows, layer->units,
                  next->factors + (layer->inputs + 1) * pass->factor_stride, pass->factor_stride);
    else if (job == 1)
        transpose(next->x, next->rows, layer->inputs, next->factors, pass->factor_stride);
}

static void run_chunks(Pass *pass)
{
    const Schedule *schedule = &pass->schedule;
    const size_t threads = schedule->threads;
    plan_chunk(pass, schedule->ranked[0].length);
    while ((pass->walking.rows || pass->walked.rows) && !interrupted()) {
        size_t running = active_rows(schedule->ranked, pass->layer->batch, pass->walking.first);
        pass->walkers = MIN(threads, ceil_div(running, ROWS_TO_WALK));
        if (schedule->step_threads > 1) {
            walk(pass, 0, 1);
            pass->walkers = 0;
        }
        size_t jobs = pass->walkers + input_blocks(pass) + walked_strips(pass) + 2;
        pass->tasks_per_thread = ceil_div(jobs, threads);
        parallel(threads, threads * pass->tasks_per_thread, run_job, pass);

        Chunk done = pass->walked;
        pass->walked = pass->walking;
        pass->walking = done;
        plan_chunk(pass, pass->walked.first);
    }
}

/* Writes one strip of the totals out in cuDNN's layout. */
static void write_strip(void *context, size_t strip, int worker)
{
    const Pass *pass = context;
    const Weights *out = &pass->gradients->weights;
    size_t left = strip * STRIP, columns = MIN(STRIP, pass->columns - left);
    const float *total = pass->totals + strip * pass->depth * STRIP;
    float *targets[] = {out->w, out->w_bias, out->r, out->r_bias};
    size_t depths[] = {pass->layer->inputs, 1, pass->layer->units, 1};
    for (int m = 0; m < 4; m++)
        for (size_t top = 0; top < depths[m]; top += PANEL) {
            const float *rows[PANEL];
            size_t count = MIN(PANEL, depths[m] - top);
            for (size_t i = 0; i < count; i++, total += STRIP)
                rows[i] = total;
            transpose(rows, count, columns, targets[m] + left * depths[m] + top, depths[m]);
        }
}

/* Points the pass's arrays into `memory`, if there is any, and returns their total size. */
static size_t lay_out(Pass *pass, float *memory)
{
    const Layer *layer = pass->layer;
    size_t used = 0;
#define TAKE(count) (used += (count), memory ? memory + used - (count) : NULL)
    pass->r = TAKE(packed_size(pass->columns, layer->units));
    pass->w = TAKE(pass->gradients->dx ? packed_size(pass->columns, layer->inputs) : 0);
    pass->dh = TAKE(layer->batch * pass->state_stride);
    pass->dc = TAKE(layer->batch * pass->state_stride);
    pass->totals = TAKE(pass->strips * pass->depth * STRIP);
    pass->scratch = TAKE(pass->schedule.threads * pass->scratch_size);
    for (int i = 0; i < 2; i++) {
        Chunk *chunk = i ? &pass->walked : &pass->walking;
        chunk->da = TAKE(pass->capacity * pass->gate_stride);
        chunk->dq = layer->mode == GRU ? TAKE(pass->capacity * pass->gate_stride) : chunk->da;
        chunk->factors = TAKE(pass->depth * pass->factor_stride);
        for (size_t row = 0; memory && row < pass->capacity; row++) {
            chunk->factors[layer->inputs * pass->factor_stride + row] = 1;
            chunk->factors[(pass->depth - 1) * pass->factor_stride + row] = 1;
        }
    }
#undef TAKE
    return used;
}

/* Between the caller's [row][units] and the pass's [rank][state_stride]. */
static void copy_states(const Pass *pass, bool inwards)
{
    const Layer *layer = pass->layer;
    size_t bytes = layer->units * sizeof(float);
    for (int state = 0; state < (layer->mode == LSTM ? 2 : 1); state++)
        for (size_t rank = 0; rank < layer->batch; rank++) {
            float *given = state ? pass->gradients->dc : pass->gradients->dh;
            float *outside = given + pass->schedule.ranked[rank].row * layer->units;
            float *inside = (state ? pass->dc : pass->dh) + rank * pass->state_stride;
            if (inwards)
                memcpy(memset(inside, 0, pass->state_stride * sizeof(float)), outside, bytes);
            else
                memcpy(outside, inside, bytes);
        }
}

static bool run_pass(Pass *pass, const Weights *weights, int threads)
{
    const Layer *layer = pass->layer;
    float *memory = allocate_floats(lay_out(pass, NULL));
    const float **pointers = malloc(4 * pass->capacity * sizeof(float *));
    bool allocated = memory && pointers;
    if (allocated) {
        lay_out(pass, memory);
        pass->walking.x = pointers;
        pass->walking.h = pointers + pass->capacity;
        pass->walked.x = pointers + 2 * pass->capacity;
        pass->walked.h = pointers + 3 * pass->capacity;
        pack_matrix((Matrix){weights->r, pass->columns, layer->units, layer->units}, pass->r, threads);
        if (pass->gradients->dx)
            pack_matrix((Matrix){weights->w, pass->columns, layer->inputs, layer->inputs}, pass->w,
                        threads);
        copy_states(pass, true);
        run_chunks(pass);
        copy_states(pass, false);
        parallel(useful_threads(threads, 16 * step_work(layer)), pass->strips, write_strip, pass);
    }
    free_aligned(memory);
    free(pointers);
    return allocated;
}

bool rnn_backward(const Layer *layer, const Weights *weights, const Gradients *g, int threads)
{
    size_t columns = gate_count(layer->mode) * layer->units;
    size_t capacity = MAX(layer->batch, MIN(CHUNK_ROWS, layer->batch * layer->steps));
    Pass pass = {
        .layer = layer, .gradients = g, .columns = columns, .strips = ceil_div(columns, STRIP),
        .depth = layer->inputs + layer->units + 2, .capacity = capacity,
        .state_stride = padded_stride(layer->units), .gate_stride = padded_stride(columns),
        .factor_stride = padded_stride(capacity),
        .scratch_size = MAX(capacity * STRIP, DX_ROWS * padded_stride(layer->inputs)),
    };
    if (!make_schedule(&pass.schedule, layer, threads))
        return false;
    bool done = true;
    if (layer->batch && pass.schedule.ranked[0].length) {
        done = run_pass(&pass, weights, threads);
    } else {
        memset(g->weights.w, 0, columns * layer->inputs * sizeof(float));
        memset(g->weights.r, 0, columns * layer->units * sizeof(float));
        memset(g->weights.w_bias, 0, columns * sizeof(float));
        memset(g->weights.r_bias, 0, columns * sizeof(float));
    }
    free(pass.schedule.ranked);
    return done;
}
