/* One direction of one recurrent layer, forwards and backwards.
 *
 * Sequences are ranked by falling length. Each step of each sequence is an entry, and the entries
 * are numbered as the weights' gradients add them up: last step first, then by rank. So padding is
 * never computed, and what is not recurrent is a product over the entries.
 */
#pragma once
#include "product.cuh"

struct Sequences {
    int64_t batch, steps, is_reversed;
    int *table;

    /* By rank, the row and its length; by step, how many rows run and how many entries are left. */
    INLINE int &row(int rank) const { return table[rank]; }
    INLINE int &length(int rank) const { return table[batch + rank]; }
    INLINE int &running(int step) const { return table[2 * batch + step]; }
    INLINE int &entries_from(int step) const { return table[2 * batch + steps + 1 + step]; }
    INLINE int &cut(int chain) const { return table[2 * (batch + steps + 1) + chain]; }

    INLINE int64_t entry(int rank, int step) const { return entries_from(step + 1) + rank; }

    /* Where a step lies among the batch * steps positions of x and y. */
    INLINE int64_t position(int row, int length, int step) const
    {
        return row * steps + (is_reversed ? length - 1 - step : step);
    }
};

/* Fills the table. The weights' gradients have `chunks` of `span` steps, each cut into `pieces`. */
struct Rank : Kernel {
    int *table;
    const int64_t *lengths;
    int64_t batch, steps, chunks, span, pieces;

    /* A step goes on after a failed check, so a length may be anything. */
    INLINE int length(int row) const { return lengths ? min(max(lengths[row], 0LL), steps) : steps; }

    INLINE int entries_from(int64_t step) const
    {
        int64_t total = lengths ? 0 : batch * max(steps - step, 0LL);
        for (int row = 0; lengths && row < batch; row++)
            total += max(length(row) - step, 0LL);
        return total;
    }

    INLINE void run() const
    {
        const Sequences s = {batch, steps, false, table};
        EACH_ITEM(row, batch) {
            int rank = lengths ? 0 : row;
            for (int other = 0; lengths && other < batch; other++)
                rank += length(other) > length(row) || (length(other) == length(row) && other < row);
            s.row(rank) = row;
            s.length(rank) = length(row);
        }
        EACH_ITEM(step, steps + 1) {
            s.entries_from(step) = entries_from(step);
            s.running(step) = s.entries_from(step) - entries_from(step + 1);
        }
        EACH_ITEM(chain, chunks * pieces + 1) {
            const int64_t end = (chunks - chain / pieces) * span;
            const int first = entries_from(end) + chain % pieces * SUM_BLOCK;
            s.cut(chain) = min(first, entries_from(max(end - span, 0LL)));
        }
    }
};

/* Between an array over the entries and one over the positions, whose steps are `stride` apart. A
 * warp has one step. With `initial` states, an entry is given the step before it. */
template <bool ADDS_BACK> struct Reorder : Kernel {
    float *to;
    const float *from, *initial;
    int64_t width, stride;
    Sequences s;

    INLINE void run() const
    {
        EACH_GROUP(task, s.batch * s.steps, WARP) {
            int64_t step = task;
            const int rank = peel(step, s.batch), row = s.row(rank), length = s.length(rank);
            if (step >= length)
                continue;
            const int64_t entry = s.entry(rank, step) * width;
            const int64_t place = s.position(row, length, step - !!initial) * stride;
            const float *source = ADDS_BACK ? from + entry : initial && !step ? initial + row * width : from + place;
            _Pragma("unroll 4") for (int i = lane(); i < width; i += WARP)
                if (ADDS_BACK)
                    to[place + i] += __ldg(source + i);
                else
                    to[entry + i] = __ldg(source + i);
        }
    }
};

/* packed[inputs + units + 2, stride] = the transposes of W, R, bW and bR, one below the other. */
struct PackWeights : Kernel {
    float *packed;
    const float *w, *r, *w_bias, *r_bias;
    int64_t inputs, units, columns, stride;

    INLINE float weight(int64_t column, int64_t k) const
    {
        return k < inputs           ? w[column * inputs + k]
               : k < inputs + units ? r[column * units + k - inputs]
                                    : (k == inputs + units ? w_bias : r_bias)[column];
    }

    INLINE void run() const
    {
        __shared__ float tile[WARP][WARP + 1];
        const int64_t depth = inputs + units + 2, across = ceil_div<int64_t>(stride, WARP);
        EACH_GROUP(task, ceil_div<int64_t>(depth, WARP) * across, THREADS) {
            const int64_t top = task / across * WARP, left = task % across * WARP;
            UNROLL for (int i = threadIdx.x / WARP; i < WARP; i += THREADS / WARP)
                tile[i][lane()] = left + i < columns && top + lane() < depth ? weight(left + i, top + lane()) : 0;
            __syncthreads();
            UNROLL for (int i = threadIdx.x / WARP; i < WARP; i += THREADS / WARP)
                if (top + i < depth && left + lane() < stride)
                    packed[(top + i) * stride + left + lane()] = tile[lane()][i];
            __syncthreads();
        }
    }
};

template <Mode MODE> constexpr int GATES = MODE == LSTM ? 4 : MODE == GRU ? 3 : 1;
template <Mode MODE> constexpr int SLOTS = GATES<MODE> > 1 ? 5 : 1;

/* What a gate makes of its own two sums. A GRU's candidate needs another gate, so it passes `q` on. */
template <Mode MODE> INLINE vec gate_value(int gate, vec a, vec q)
{
    if (MODE == GRU && gate == 2)
        return q;
    if (MODE == RNN_TANH || (MODE == LSTM && gate == 2))
        return vec_tanh(a + q);
    return GATES<MODE> > 1 ? vec_sigmoid(a + q) : vec_relu(a + q);
}

/* Takes one unit's `h` and `c` a step on, and gives the slots that rnn.h lists. */
template <Mode MODE> INLINE void combine(const vec *gates, vec last_a, vec &h, vec &c, vec *saved)
{
    UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
        saved[gate] = gates[gate];
    if constexpr (MODE == LSTM) {
        saved[4] = c;
        c = lstm_memory(gates[0], gates[1], gates[2], c);
        h = lstm_output(gates[3], c);
    } else if constexpr (MODE == GRU) {
        saved[2] = vec_tanh(gru_reset(gates[0], last_a, gates[2]));
        saved[3] = gates[2];
        saved[4] = h;
        h = gru_output(gates[1], saved[2], h);
    } else {
        h = gates[0];
    }
}

template <Mode MODE> INLINE void advance(const vec *a, const vec *q, vec &h, vec &c, vec *saved)
{
    vec gates[GATES<MODE>];
    UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
        gates[gate] = gate_value<MODE>(gate, a[gate], q[gate]);
    combine<MODE>(gates, a[GATES<MODE> - 1], h, c, saved);
}

/* One unit's values in an array [entries, COUNT, units]. */
template <int COUNT> INLINE void read(vec *to, const float *from, int64_t entry, int units, int unit)
{
    UNROLL for (int i = 0; i < COUNT; i++)
        to[i] = __ldg(from + (entry * COUNT + i) * units + unit);
}

template <int COUNT> INLINE void write(float *to, const vec *from, int64_t entry, int units, int unit)
{
    UNROLL for (int i = 0; i < COUNT; i++)
        to[(entry * COUNT + i) * units + unit] = from[i].value;
}

struct Forward {
    float *y, *record, *h, *c; /* the last two are by row, and `c` starts as the initial state */
    const float *h0, *a, *r_bias;
    int64_t a_is_by_entries, y_width;
    Sequences s;

    INLINE int64_t row_of_a(int64_t entry, int64_t position) const { return a_is_by_entries ? entry : position; }

    INLINE void clear_padding(int row, int length, int unit) const
    {
        for (int64_t step = length; step < s.steps; step++)
            y[(row * s.steps + step) * y_width + unit] = 0;
    }

    /* For a unit whose state stayed in a block until its last step. */
    template <Mode MODE> INLINE void finish(int row, int length, int units, int unit, vec last_h, vec last_c) const
    {
        h[(int64_t)row * units + unit] = last_h.value;
        if (MODE == LSTM)
            c[(int64_t)row * units + unit] = last_c.value;
        clear_padding(row, length, unit);
    }
};

struct Backward {
    float *da, *dq, *dh, *dc; /* the last two are by row: given for the end, replaced for the start */
    const float *record, *dy;
    int64_t y_width;
    Sequences s;
};
