/* The forward pass of a recurrent layer. Its scratch memory does not depend on the length.
 *
 * The rows are cut into parts that go through time without waiting for each other. Cores seldom
 * run equally fast, so once one has nothing left, the others pause and what remains is cut again.
 *
 * Frozen: a = bW + x W and q = bR + h R are two separate products, each starting from its bias.
 */
#include "rnn.h"

enum {
    ROWS_PER_PART = 64,
    ROWS_TO_SPLIT = 8,       /* a part is cut again only if it has this many rows ... */
    WORK_TO_SPLIT = 4 << 20, /* ... and this many multiply-adds left */
    STRIP_UNITS = 4 * PANEL, /* their gates are still in cache when the cell reads them */
    ENOUGH_ROWS = 12,        /* with fewer, x W is computed for several steps at once ... */
    ROWS_AHEAD = 24,         /* ... to make this many rows */
};

typedef struct {
    Mode mode;
    size_t inputs, units;
    const Weights *weights;
    float *packed;
} Packing;

static void pack_panel(void *context, size_t panel, int worker)
{
    const Packing *p = context;
    size_t gates = gate_count(p->mode), columns = gates * p->units;
    size_t first_unit = panel / gates * PANEL, spacing = MIN(PANEL, p->units - first_unit);
    size_t count = MIN(PANEL, columns - panel * PANEL);
    const float *sources[] = {p->weights->w, p->weights->r, p->weights->w_bias, p->weights->r_bias};
    size_t depths[] = {p->inputs, p->units, 1, 1};
    float *matrix = p->packed;
    for (int m = 0; m < 4; m++) {
        const float *rows[PANEL];
        for (size_t i = 0; i < count; i++) {
            size_t in_group = panel % gates * PANEL + i;
            size_t row = in_group / spacing * p->units + first_unit + in_group % spacing;
            rows[i] = sources[m] + row * depths[m];
        }
        float *to = matrix + panel * PANEL * depths[m];
        if (count < PANEL)
            clear(to, PANEL * depths[m]);
        transpose(rows, count, depths[m], to, PANEL);
        matrix += packed_size(depths[m], columns);
    }
}

void pack_rnn(Mode mode, size_t inputs, size_t units, const Weights *weights, float *packed,
              int threads)
{
    Packing packing = {mode, inputs, units, weights, packed};
    threads = useful_threads(threads, 4.0 * packed_rnn_size(mode, inputs, units));
    parallel(threads, ceil_div(gate_count(mode) * units, PANEL), pack_panel, &packing);
}

/* Some consecutive ranks, and how far they have come. */
typedef struct {
    size_t first_rank, rows;
    atomic_size_t step;
    char padding[64]; /* each `step` has a cache line to itself */
} Part;

typedef struct {
    const Layer *layer;
    const float *w, *r, *w_bias, *r_bias;
    float *h, *c;
    Schedule schedule;
    Part *parts;
    size_t part_count;
    atomic_size_t started;
    atomic_bool pause, out_of_memory;
} Pass;

/* What a part needs to compute any strip of its current step. */
typedef struct {
    const Pass *pass;
    Cell cell;
    size_t strip_units;
    bool strips_share_scratch;
    float *x, *a, *q;
    size_t x_stride;
    size_t new_rows; /* rows of `x` that are still to be multiplied */
    size_t a_row;    /* where this step's rows begin in `a` */
} Step;

static void compute_strip(void *context, size_t strip, int worker)
{
    const Step *step = context;
    const Pass *pass = step->pass;
    const Layer *layer = pass->layer;
    Cell cell = step->cell;
    size_t unit = strip * step->strip_units, left = unit * gate_count(layer->mode);
    size_t at = step->strips_share_scratch ? 0 : left;
    cell.units = MIN(step->strip_units, layer->units - unit);
    size_t columns = round_up(cell.units * gate_count(layer->mode), PANEL);
    if (step->new_rows)
        isa->multiply(&(Product){.a = step->x, .a_stride = step->x_stride,
                                 .packed = pass->w + left * layer->inputs,
                                 .start = pass->w_bias + left,
                                 .c = step->a + at, .c_stride = cell.gate_stride,
                                 .rows = step->new_rows, .depth = layer->inputs,
                                 .columns = columns});
    isa->multiply(&(Product){.a = cell.h_before, .a_stride = cell.state_stride,
                             .packed = pass->r + left * layer->units, .start = pass->r_bias + left,
                             .c = step->q + at, .c_stride = cell.gate_stride,
                             .rows = cell.rows, .depth = layer->units, .columns = columns});
    cell.a = step->a + step->a_row * cell.gate_stride + at;
    cell.q = step->q + at;
    cell.h += unit;
    cell.h_before += unit;
    cell.c += unit;
    if (cell.saved)
        cell.saved += unit * saved_slots(layer->mode);
    isa->cell(&cell);
}

/* Copies the inputs of the steps [first, last) into the scratch, and returns how many there are. */
static size_t gather_inputs(const Step *step, const Sequence *ranked, size_t first, size_t last)
{
    const Layer *layer = step->pass->layer;
    size_t count = 0;
    for (size_t t = first; t < last; t++)
        for (size_t i = 0; i < step->cell.rows && t < ranked[i].length; i++)
            memcpy(step->x + count++ * step->x_stride,
                   layer->x + position(layer, ranked[i], t) * layer->inputs,
                   layer->inputs * sizeof(float));
    return count;
}

/* The steps that a part's rows have left, or 0 if cutting it in two would not pay. */
static size_t splittable_steps(const Pass *pass, const Part *part)
{
    const Sequence *ranked = pass->schedule.ranked + part->first_rank;
    size_t step = part->step, rows = active_rows(ranked, part->rows, step + 2), total = 0;
    for (size_t i = 0; i < rows; i++)
        total += ranked[i].length - step;
    return rows >= ROWS_TO_SPLIT && total * step_work(pass->layer) >= WORK_TO_SPLIT ? total : 0;
}

static Part *best_to_split(const Pass *pass)
{
    Part *best = NULL;
    for (size_t i = 0, most = 0, steps; i < pass->part_count; i++)
        if ((steps = splittable_steps(pass, pass->parts + i)) > most) {
            best = pass->parts + i;
            most = steps;
        }
    return best;
}

static void run_part(void *context, size_t index, int worker)
{
    Pass *pass = context;
    Part *part = pass->parts + index;
    const Layer *layer = pass->layer;
    const size_t first_rank = part->first_rank, rows = part->rows, start = part->step;
    const Sequence *ranked = pass->schedule.ranked + first_rank;
    const size_t units = layer->units, state_bytes = units * sizeof(float);
    const size_t steps_ahead = rows < ENOUGH_ROWS ? MIN(ROWS_AHEAD / rows, layer->steps + 1) : 1;
    const int threads = pass->schedule.step_threads;
    pass->started++;

    Step step = {.pass = pass, .x_stride = padded_stride(layer->inputs)};
    step.strips_share_scratch = steps_ahead == 1 && threads == 1;
    step.strip_units = steps_ahead > 1 && threads == 1 ? round_up(units, PANEL) : STRIP_UNITS;
    size_t gate_units = step.strips_share_scratch ? STRIP_UNITS : units;
    size_t gate_stride = padded_stride(gate_count(layer->mode) * gate_units + PANEL);
    size_t stride = padded_stride(units), saved_stride = record_width(layer->mode, units);
    size_t floats = rows * (3 * stride + gate_stride + steps_ahead * (gate_stride + step.x_stride));
    float *scratch = allocate_floats(floats);
    if (!scratch) {
        pass->out_of_memory = true;
        return;
    }
    clear(scratch, floats);
    float *h[2] = {scratch, scratch + rows * stride}, *c = scratch + 2 * rows * stride;
    step.q = c + rows * stride;
    step.a = step.q + rows * gate_stride;
    step.x = step.a + rows * steps_ahead * gate_stride;
    step.cell = (Cell){.mode = layer->mode, .rows = rows, .c = c, .gate_stride = gate_stride,
                       .state_stride = stride, .saved_stride = saved_stride};

    for (size_t i = 0; i < rows; i++) {
        memcpy(h[start % 2] + i * stride, pass->h + ranked[i].row * units, state_bytes);
        if (layer->mode == LSTM)
            memcpy(c + i * stride, pass->c + ranked[i].row * units, state_bytes);
    }
    size_t t = start, tally = 0;
    for (; t < ranked[0].length && (t == start || !pass->pause); t++) {
        if (interrupted_after(&tally, rows * (units + layer->inputs + PANEL)))
            break;
        bool has_inputs = (t - start) % steps_ahead;
        atomic_store_explicit(&part->step, t, memory_order_relaxed);
        step.a_row = has_inputs ? step.a_row + step.cell.rows : 0;
        step.cell.rows = active_rows(ranked, step.cell.rows, t);
        step.new_rows = has_inputs ? 0 : gather_inputs(&step, ranked, t, t + steps_ahead);
        step.cell.h_before = h[t % 2];
        step.cell.h = h[1 - t % 2];
        if (layer->record)
            step.cell.saved = layer->record + (t * layer->batch + first_rank) * saved_stride;
        parallel(threads, ceil_div(units, step.strip_units), compute_strip, &step);
        for (size_t i = 0; i < step.cell.rows; i++)
            memcpy(layer->y + position(layer, ranked[i], t) * layer->y_width,
                   step.cell.h + i * stride, state_bytes);
    }
    for (size_t i = 0; i < rows; i++) {
        size_t row = ranked[i].row, reached = MAX(start, MIN(t, ranked[i].length));
        memcpy(pass->h + row * units, h[reached % 2] + i * stride, state_bytes);
        if (layer->mode == LSTM)
            memcpy(pass->c + row * units, c + i * stride, state_bytes);
        for (size_t pad = ranked[i].length; !start && pad < layer->steps; pad++) {
            if (interrupted_after(&tally, units))
                break;
            memset(layer->y + (row * layer->steps + pad) * layer->y_width, 0, state_bytes);
        }
    }
    free_aligned(scratch);
    part->step = t;
    if (pass->started == pass->part_count && best_to_split(pass))
        pass->pause = true;
}

/* Parts of about equal work, none empty. */
static void cut_into_parts(Pass *pass, size_t wanted)
{
    const Sequence *ranked = pass->schedule.ranked;
    size_t batch = pass->layer->batch, total = 0;
    for (size_t rank = 0; rank < batch; rank++)
        total += ranked[rank].length + 1;
    for (size_t rank = 0, first = 0, done = 0; rank < batch; rank++) {
        done += ranked[rank].length + 1;
        if (done * wanted >= total * (pass->part_count + 1)) {
            pass->parts[pass->part_count++] = (Part){.first_rank = first, .rows = rank + 1 - first};
            first = rank + 1;
        }
    }
}

/* Drops the rows that have ended, then halves the largest parts until every thread has one. */
static void cut_again(Pass *pass, size_t threads)
{
    size_t count = 0;
    for (Part *part = pass->parts; part < pass->parts + pass->part_count; part++) {
        part->rows = active_rows(pass->schedule.ranked + part->first_rank, part->rows, part->step);
        if (part->rows)
            pass->parts[count++] = *part;
    }
    pass->part_count = count;
    for (Part *part; pass->part_count < threads && (part = best_to_split(pass));) {
        size_t half = part->rows / 2;
        pass->parts[pass->part_count++] = (Part){
            .first_rank = part->first_rank + half, .rows = part->rows - half, .step = part->step};
        part->rows = half;
    }
}

bool rnn_forward(const Layer *layer, const float *packed, float *h, float *c, int threads)
{
    size_t columns = round_up(gate_count(layer->mode) * layer->units, PANEL);
    Pass pass = {.layer = layer, .w = packed, .h = h, .c = c};
    pass.r = pass.w + layer->inputs * columns;
    pass.w_bias = pass.r + layer->units * columns;
    pass.r_bias = pass.w_bias + columns;
    if (!make_schedule(&pass.schedule, layer, threads))
        return false;
    bool share_steps = pass.schedule.step_threads > 1;
    threads = share_steps ? 1 : pass.schedule.threads;
    size_t wanted =
        share_steps ? 1 : round_up(ceil_div(MAX(layer->batch, 1), ROWS_PER_PART), threads);
    pass.parts = malloc(wanted * sizeof(Part));
    pass.out_of_memory = !pass.parts;
    if (pass.parts && layer->batch) {
        memmove(h, layer->h0, layer->batch * layer->units * sizeof(float));
        cut_into_parts(&pass, wanted);
    }
    while (pass.part_count && !pass.out_of_memory && !interrupted()) {
        pass.started = 0;
        pass.pause = false;
        parallel(threads, pass.part_count, run_part, &pass);
        cut_again(&pass, threads);
    }
    free(pass.parts);
    free(pass.schedule.ranked);
    return !pass.out_of_memory;
}
