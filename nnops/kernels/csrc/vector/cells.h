/* cuDNN's step equations and their derivatives. Frozen: the forward ones.
 *
 * The states and the record are padded to whole groups of PANEL units, so the forward step needs
 * no partial vectors. Lanes past the last unit hold values that nothing reads.
 */
#include "../rnn.h"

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
                store(c + j, fused(f, c_before, i * g));
                if (saved) {
                    store(SLOT(0), i);
                    store(SLOT(1), f);
                    store(SLOT(2), g);
                    store(SLOT(4), c_before);
                }
            }
            EACH_UNIT {
                vec o = vec_sigmoid(A(3) + Q(3));
                store(h + j, o * vec_tanh(load(c + j)));
                if (saved)
                    store(SLOT(3), o);
            }
        } else if (mode == GRU) {
            EACH_UNIT {
                vec r = vec_sigmoid(A(0) + Q(0));
                store(h + j, fused(r, Q(2), A(2)));
                if (saved) {
                    store(SLOT(0), r);
                    store(SLOT(3), Q(2));
                }
            }
            EACH_UNIT {
                vec z = vec_sigmoid(A(1) + Q(1)), n = vec_tanh(load(h + j));
                store(h + j, fused(z, load(h_before + j), (1 - z) * n));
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

/* Gradients decay towards denormals, which are slow. CPUs flush those in different ways, so the
 * code does it, and early enough that the products which follow rarely meet one. */
INLINE vec flushed(vec x)
{
    return (vec)((bits)x & ~(bits)((vec)((bits)x & 0x7fffffffu) < 0x1p-90f));
}

/* Leaves in `dh` the part of the earlier state's gradient that does not pass through R. */
INLINE void step_gradient(const Mode mode, const CellGradient *cell)
{
    const size_t units = cell->units;
    const float *saved = cell->saved, *dy = cell->dy;
    float *da = cell->da, *dq = cell->dq, *dc = cell->dc, *carried = cell->dh;
#define PUT(to, gate, value) store_first((to) + (gate) * units + j, flushed(value), units - j)
    EACH_UNIT {
        vec dh = load(carried + j) + load_first(dy + j, units - j);
        if (mode == LSTM) {
            vec i = load(SLOT(0)), f = load(SLOT(1)), g = load(SLOT(2)), o = load(SLOT(3));
            vec c_before = load(SLOT(4)), squashed = vec_tanh(fused(f, c_before, i * g));
            vec through = fused(dh * o, fused(-squashed, squashed, splat(1)), load(dc + j));
            PUT(da, 0, through * (g * fused(-i, i, i)));
            PUT(da, 1, through * (c_before * fused(-f, f, f)));
            PUT(da, 2, through * (i * fused(-g, g, splat(1))));
            PUT(da, 3, squashed * (dh * fused(-o, o, o)));
            store(dc + j, flushed(through * f));
        } else if (mode == GRU) {
            vec r = load(SLOT(0)), z = load(SLOT(1)), n = load(SLOT(2));
            vec dn = dh * (1 - z) * fused(-n, n, splat(1));
            vec dr = dn * load(SLOT(3)) * fused(-r, r, r);
            vec dz = dh * (load(SLOT(4)) - n) * fused(-z, z, z);
            PUT(da, 0, dr);
            PUT(da, 1, dz);
            PUT(da, 2, dn);
            PUT(dq, 0, dr);
            PUT(dq, 1, dz);
            PUT(dq, 2, dn * r);
            store(carried + j, flushed(dh * z));
        } else if (mode == RNN_TANH) {
            PUT(da, 0, dh * fused(-load(SLOT(0)), load(SLOT(0)), splat(1)));
        } else {
            PUT(da, 0, choose((bits)(load(SLOT(0)) > 0), dh, splat(0)));
        }
    }
#undef PUT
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
