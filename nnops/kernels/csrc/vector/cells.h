/* One time step of a recurrent layer, forwards and backwards.
 *
 * The states and the record are padded to whole groups of PANEL units, so the forward step needs
 * no partial vectors. Lanes past the last unit hold values that nothing reads.
 */
#include "../rnn.h"
#include "equations.h"

/* Where unit j's first gate lies in a row of `a` or `q`, and how far apart its gates are. */
INLINE size_t gate_column(size_t j, int gates) { return j / PANEL * PANEL * gates + j % PANEL; }
INLINE size_t gate_spacing(size_t j, size_t units) { return MIN(PANEL, units - j / PANEL * PANEL); }

#define A(gate) load(a + gate_column(j, gates) + (gate) * gate_spacing(j, units))
#define Q(gate) load(q + gate_column(j, gates) + (gate) * gate_spacing(j, units))
#define SLOT(slot) (saved + gate_column(j, saved_slots(mode)) + (slot) * PANEL)
#define EACH_UNIT for (size_t j = 0; j < units; j += LANES)

/* Each pass has short chains of dependent operations, which lets the CPU overlap many units. */
INLINE void step(const Mode mode, const Cell *cell)
{
    const int gates = gate_count(mode);
    const size_t units = cell->units;
    for (size_t row = 0; row < cell->rows; row++) {
        const float *a = cell->a + row * cell->gate_stride, *q = cell->q + row * cell->gate_stride;
        const float *h_before = cell->h_before + row * cell->state_stride;
        float *h = cell->h + row * cell->state_stride, *c = cell->c + row * cell->state_stride;
        float *saved = cell->saved ? cell->saved + row * cell->saved_stride : NULL;
        if (mode == LSTM) {
            EACH_UNIT {
                vec i = vec_sigmoid(A(0) + Q(0)), f = vec_sigmoid(A(1) + Q(1));
                vec g = vec_tanh(A(2) + Q(2)), c_before = load(c + j);
                store(c + j, lstm_memory(i, f, g, c_before));
                if (saved) {
                    store(SLOT(0), i);
                    store(SLOT(1), f);
                    store(SLOT(2), g);
                    store(SLOT(4), c_before);
                }
            }
            EACH_UNIT {
                vec o = vec_sigmoid(A(3) + Q(3));
                store(h + j, lstm_output(o, load(c + j)));
                if (saved)
                    store(SLOT(3), o);
            }
        } else if (mode == GRU) {
            EACH_UNIT {
                vec r = vec_sigmoid(A(0) + Q(0));
                store(h + j, gru_reset(r, A(2), Q(2)));
                if (saved) {
                    store(SLOT(0), r);
                    store(SLOT(3), Q(2));
                }
            }
            EACH_UNIT {
                vec z = vec_sigmoid(A(1) + Q(1)), n = vec_tanh(load(h + j));
                store(h + j, gru_output(z, n, load(h_before + j)));
                if (saved) {
                    store(SLOT(1), z);
                    store(SLOT(2), n);
                    store(SLOT(4), load(h_before + j));
                }
            }
        } else {
            EACH_UNIT {
                vec next = mode == RNN_TANH ? vec_tanh(A(0) + Q(0)) : vec_relu(A(0) + Q(0));
                store(h + j, next);
                if (saved)
                    store(SLOT(0), next);
            }
        }
    }
}

INLINE void step_gradient(const Mode mode, const CellGradient *cell)
{
    const size_t units = cell->units;
    const float *saved = cell->saved, *dy = cell->dy;
    float *da = cell->da, *dq = cell->dq, *dc = cell->dc, *dh = cell->dh;
    EACH_UNIT {
        vec slots[5], by_a[4], by_q[4], carried = mode == LSTM ? load(dc + j) : splat(0);
        UNROLL for (int slot = 0; slot < saved_slots(mode); slot++)
            slots[slot] = load(SLOT(slot));
        differentiate(mode, slots, load(dh + j) + load_first(dy + j, units - j), &carried, by_a, by_q);
        UNROLL for (int gate = 0; gate < gate_count(mode); gate++) {
            store_first(da + gate * units + j, by_a[gate], units - j);
            if (mode == GRU)
                store_first(dq + gate * units + j, by_q[gate], units - j);
        }
        if (mode == LSTM || mode == GRU)
            store((mode == LSTM ? dc : dh) + j, carried);
    }
}

#undef A
#undef Q
#undef SLOT
#undef EACH_UNIT

#define FOR_ITS_MODE(function, cell)                \
    switch (cell->mode) {                           \
    case RNN_RELU: function(RNN_RELU, cell); break; \
    case RNN_TANH: function(RNN_TANH, cell); break; \
    case LSTM: function(LSTM, cell); break;         \
    case GRU: function(GRU, cell); break;           \
    }

static void cell(const Cell *cell) { FOR_ITS_MODE(step, cell) }
static void cell_gradient(const CellGradient *cell) { FOR_ITS_MODE(step_gradient, cell) }
