/* One direction of one recurrent layer, forwards and backwards.
 *
 * For the forward pass, units come in groups of PANEL (the last may be narrower) and a group's
 * gates lie side by side. So a strip of columns holds all that its units need, with no padding.
 *
 * For training, the forward pass keeps a record [step][rank][group][slot][PANEL], where a row's
 * rank is its place in order of falling length. The slots are i, f, g, o and the earlier c for an
 * LSTM; r, z, n, q_n and the earlier h for a GRU; and h for a plain RNN.
 */
#ifndef NNOPS_RNN_H
#define NNOPS_RNN_H

#include "kernel.h"

typedef struct {
    Mode mode;
    size_t batch, steps, inputs, units;
    bool reverse;
    size_t y_width;         /* floats in a step of y, which may hold another direction too */
    const int64_t *lengths; /* [batch], each within 0..steps, or NULL */
    const float *x;         /* [batch, steps, inputs] */
    const float *h0;        /* [batch, units] */
    float *y;               /* [batch, steps, y_width], from this direction's first column */
    float *record;          /* NULL in inference */
} Layer;

/* In cuDNN's layout: [gates * units, inputs], [gates * units, units] and two [gates * units]. */
typedef struct {
    float *w, *r, *w_bias, *r_bias;
} Weights;

typedef struct {
    const float *dy; /* laid out as y is */
    float *dh, *dc;  /* [batch, units]: given for the final states, replaced for the initial ones */
    float *dx;       /* added to, or NULL if it is not wanted */
    Weights weights;
} Gradients;

INLINE int gate_count(Mode mode) { return mode == LSTM ? 4 : mode == GRU ? 3 : 1; }
INLINE int saved_slots(Mode mode) { return mode == LSTM || mode == GRU ? 5 : 1; }

INLINE size_t record_width(Mode mode, size_t units)
{
    return saved_slots(mode) * round_up(units, PANEL);
}

/* W, R and the two biases, each as a packed matrix. */
INLINE size_t packed_rnn_size(Mode mode, size_t inputs, size_t units)
{
    return packed_size(inputs + units + 2, gate_count(mode) * units);
}

void pack_rnn(Mode, size_t inputs, size_t units, const Weights *, float *packed, int threads);

/* `c` holds the initial cell state and receives the final one. Only an LSTM uses it. */
bool rnn_forward(const Layer *, const float *packed, float *h, float *c, int threads);
bool rnn_backward(const Layer *, const Weights *, const Gradients *, int threads);

/* ---- rnn_schedule.c ---- */

typedef struct {
    size_t row, length;
} Sequence;

/* Threads usually take different rows, which need not wait for each other. If the batch is too
 * small for that, `step_threads` is above 1, and they share the units of each step instead. */
typedef struct {
    Sequence *ranked; /* release it with free() */
    int threads, step_threads;
} Schedule;

bool make_schedule(Schedule *, const Layer *, int threads);

/* How many of `count` ranked rows are longer than `step`. */
size_t active_rows(const Sequence *ranked, size_t count, size_t step);

/* The multiply-adds in one step of one row. */
INLINE double step_work(const Layer *layer)
{
    return (double)gate_count(layer->mode) * layer->units * (layer->inputs + layer->units);
}

/* Where a sequence's step lies among the batch * steps positions of x and y. */
INLINE size_t position(const Layer *layer, Sequence sequence, size_t step)
{
    return sequence.row * layer->steps + (layer->reverse ? sequence.length - 1 - step : step);
}

#endif
