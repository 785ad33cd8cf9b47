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

/* Takes one unit's `h` and `c` a step on, and gives the slots that rnn.h lists. */
template <Mode MODE> INLINE void advance(const vec *a, const vec *q, vec &h, vec &c, vec *saved)
{
    if constexpr (MODE == LSTM) {
        UNROLL for (int gate = 0; gate < 4; gate++)
            saved[gate] = gate == 2 ? vec_tanh(a[gate] + q[gate]) : vec_sigmoid(a[gate] + q[gate]);
        saved[4] = c;
        c = lstm_memory(saved[0], saved[1], saved[2], c);
        h = lstm_output(saved[3], c);
    } else if constexpr (MODE == GRU) {
        saved[0] = vec_sigmoid(a[0] + q[0]);
        saved[1] = vec_sigmoid(a[1] + q[1]);
        saved[2] = vec_tanh(gru_reset(saved[0], a[2], q[2]));
        saved[3] = q[2];
        saved[4] = h;
        h = gru_output(saved[1], saved[2], h);
    } else {
        h = saved[0] = MODE == RNN_TANH ? vec_tanh(a[0] + q[0]) : vec_relu(a[0] + q[0]);
    }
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
    int64_t y_width;
    Sequences s;
};

struct Backward {
    float *da, *dq, *dh, *dc; /* the last two are by row: given for the end, replaced for the start */
    const float *record, *dy;
    int64_t y_width;
    Sequences s;
};

/* ---- The general form: at each step a product, and then one of these, which folds its chains. ---- */

/* Step -1 sets the states up. */
template <Mode MODE> struct ForwardStep : Kernel {
    float *ranked_h;
    Forward pass;
    const float *results;
    int64_t chains, units, step;

    INLINE void run() const
    {
        const Sequences &s = pass.s;
        EACH_ITEM(at, s.batch * units) {
            int64_t rank = at;
            const int unit = peel(rank, units), row = s.row(rank), length = s.length(rank);
            const int64_t state = row * units + unit, columns = GATES<MODE> * units;
            if (step < 0) {
                ranked_h[at] = pass.h[state] = pass.h0[state];
                continue;
            }
            const int64_t entry = s.entry(rank, step);
            vec a[GATES<MODE>], q[GATES<MODE>], saved[SLOTS<MODE>], h = ranked_h[at], c = 0;
            if (step >= length) {
                pass.y[(row * s.steps + step) * pass.y_width + unit] = 0;
                continue;
            }
            read<GATES<MODE>>(a, pass.a, entry, units, unit);
            read<GATES<MODE>>(q, pass.r_bias, 0, units, unit);
            if (MODE == LSTM)
                c = pass.c[state];
            _Pragma("unroll 2") for (int chain = 0; chain < chains; chain++)
                UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
                    q[gate].value += results[(chain * s.batch + rank) * columns + gate * units + unit];
            advance<MODE>(a, q, h, c, saved);
            ranked_h[at] = pass.h[state] = h.value;
            pass.y[s.position(row, length, step) * pass.y_width + unit] = h.value;
            if (MODE == LSTM)
                pass.c[state] = c.value;
            if (pass.record)
                write<SLOTS<MODE>>(pass.record, saved, entry, units, unit);
        }
    }
};

/* Step -1 completes the gradient of the initial state. */
template <Mode MODE> struct BackwardStep : Kernel {
    float *ranked_dq;
    Backward pass;
    const float *results;
    int64_t chains, units, step;

    INLINE void run() const
    {
        const Sequences &s = pass.s;
        EACH_ITEM(at, s.batch * units) {
            int64_t rank = at;
            const int unit = peel(rank, units), row = s.row(rank), length = s.length(rank);
            const int64_t state = row * units + unit, entry = s.entry(rank, step);
            if (step >= length)
                continue;
            vec saved[SLOTS<MODE>], da[4], dq[4], dy = 0, carried = MODE == LSTM ? pass.dc[state] : 0;
            if (step >= 0) {
                read<SLOTS<MODE>>(saved, pass.record, entry, units, unit);
                dy = pass.dy[s.position(row, length, step) * pass.y_width + unit];
            }
            float dh = pass.dh[state];
            if (step + 1 < length)
                dh = folded(MODE == GRU ? dh : NOTHING, results + at, s.batch * units, chains);
            if (step < 0) {
                pass.dh[state] = dh;
                continue;
            }
            differentiate(MODE, saved, dh + dy, &carried, da, dq);
            write<GATES<MODE>>(pass.da, da, entry, units, unit);
            write<GATES<MODE>>(ranked_dq, MODE == GRU ? dq : da, rank, units, unit);
            if (MODE == GRU)
                write<GATES<MODE>>(pass.dq, dq, entry, units, unit);
            if (GATES<MODE> > 1)
                (MODE == LSTM ? pass.dc : pass.dh)[state] = carried.value;
        }
    }
};

/* ---- The resident form: a block takes one sequence through all its steps, holding all of R. ---- */

/* A matrix [DEPTH, COLUMNS] that multiplies one row. A thread has EACH chains, with the weights of
 * the first IN_REGISTERS terms in registers, and the rest in shared memory. */
template <int DEPTH, int COLUMNS, int EACH, int IN_REGISTERS> struct Resident {
    static constexpr int CHAINS = ceil_div<int>(DEPTH, SUM_BLOCK), LENGTH = ceil_div(MIN(DEPTH, SUM_BLOCK), 4) * 4;
    static constexpr int TEAM = ceil_div<int>(COLUMNS, EACH * WARP) * WARP, THREADS = CHAINS * TEAM;
    static constexpr int LAST_LENGTH = ceil_div(DEPTH - (CHAINS - 1) * SUM_BLOCK, 4) * 4;

    struct Shared {
        alignas(16) float row[CHAINS * LENGTH];
        float results[CHAINS][EACH * TEAM];
    };

    Shared &shared;
    float4 *spilled;
    float4 weights[IN_REGISTERS / 4][EACH];

    static INLINE int chain() { return CHAINS > 1 ? threadIdx.x / TEAM : 0; }
    static INLINE int column(int i) { return i * TEAM + threadIdx.x % TEAM; }
    INLINE float4 &spill(int k, int i) { return spilled[((k - IN_REGISTERS) / 4 * EACH + i) * THREADS + threadIdx.x]; }

    /* A padding term is NOTHING * +0. */
    INLINE Resident(Shared &shared, const float *matrix, int64_t stride) : shared(shared)
    {
        extern __shared__ float4 dynamic[];
        spilled = dynamic;
        const auto weight = [&](int k, int i) {
            k += chain() * SUM_BLOCK;
            return k < DEPTH && column(i) < COLUMNS ? __ldg(matrix + k * stride + column(i)) : 0;
        };
        UNROLL for (int k = LENGTH - 4; k >= 0; k -= 4)
            UNROLL for (int i = 0; i < EACH; i++) {
                const float4 four = {weight(k, i), weight(k + 1, i), weight(k + 2, i), weight(k + 3, i)};
                if (k < IN_REGISTERS)
                    weights[k / 4][i] = four;
                else
                    spill(k, i) = four;
            }
        for (int k = DEPTH + threadIdx.x; k < CHAINS * LENGTH; k += THREADS)
            shared.row[k] = NOTHING;
    }

    INLINE void multiply()
    {
        float sums[EACH] = {};
        __syncthreads();
        UNROLL for (int k = 0; k < LENGTH; k += 4) {
            if (k == LAST_LENGTH && chain() == CHAINS - 1)
                break;
            const float4 x = *(const float4 *)(shared.row + chain() * SUM_BLOCK + k);
            UNROLL for (int i = 0; i < EACH; i++) {
                const float4 w = k < IN_REGISTERS ? weights[k / 4][i] : spill(k, i);
                sums[i] = fmaf(x.w, w.w, fmaf(x.z, w.z, fmaf(x.y, w.y, fmaf(x.x, w.x, sums[i]))));
            }
        }
        UNROLL for (int i = 0; i < EACH; i++)
            shared.results[chain()][column(i)] = sums[i];
        __syncthreads();
    }

    INLINE float result(float start, int column) const
    {
        return folded(start, &shared.results[0][column], EACH * TEAM, CHAINS);
    }
};

template <Mode MODE, int UNITS, int EACH, int IN_REGISTERS> struct ResidentForward : Kernel {
    typedef Resident<UNITS, GATES<MODE> * UNITS, EACH, IN_REGISTERS> Matrix;
    static constexpr int THREADS = Matrix::THREADS;
    static_assert(THREADS >= UNITS);

    Forward pass;
    const float *r;
    int64_t stride;

    INLINE void run() const
    {
        __shared__ typename Matrix::Shared shared;
        __shared__ float biases[GATES<MODE>][UNITS];
        const Sequences &s = pass.s;
        const int rank = blockIdx.x, unit = threadIdx.x, row = s.row(rank), length = s.length(rank);
        const int64_t state = (int64_t)row * UNITS + unit;
        const bool has_unit = unit < UNITS;
        Matrix matrix(shared, r, stride);
        vec c = MODE == LSTM && has_unit ? pass.c[state] : 0;
        if (has_unit) {
            shared.row[unit] = pass.h0[state];
            UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
                biases[gate][unit] = pass.r_bias[gate * UNITS + unit];
        }
        for (int step = 0, entry = s.entry(rank, 0); step < length; step++) {
            vec a[GATES<MODE>], q[GATES<MODE>], saved[SLOTS<MODE>];
            const int later_entries = __ldg(&s.entries_from(MIN(step + 2, length)));
            if (has_unit)
                read<GATES<MODE>>(a, pass.a, entry, UNITS, unit);
            matrix.multiply();
            if (has_unit) {
                vec h = shared.row[unit];
                UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
                    q[gate] = matrix.result(biases[gate][unit], gate * UNITS + unit);
                advance<MODE>(a, q, h, c, saved);
                shared.row[unit] = h.value;
                pass.y[s.position(row, length, step) * pass.y_width + unit] = h.value;
                if (pass.record)
                    write<SLOTS<MODE>>(pass.record, saved, entry, UNITS, unit);
            }
            entry = later_entries + rank;
        }
        if (!has_unit)
            return;
        pass.h[state] = shared.row[unit];
        if (MODE == LSTM)
            pass.c[state] = c.value;
        for (int64_t step = length; step < s.steps; step++)
            pass.y[(row * s.steps + step) * pass.y_width + unit] = 0;
    }
};

template <Mode MODE, int UNITS, int EACH, int IN_REGISTERS> struct ResidentBackward : Kernel {
    typedef Resident<GATES<MODE> * UNITS, UNITS, EACH, IN_REGISTERS> Matrix;
    static constexpr int THREADS = Matrix::THREADS;
    static_assert(THREADS >= UNITS);

    Backward pass;
    const float *r;

    INLINE void run() const
    {
        __shared__ typename Matrix::Shared shared;
        const Sequences &s = pass.s;
        const int rank = blockIdx.x, unit = threadIdx.x, row = s.row(rank), length = s.length(rank);
        const int64_t state = (int64_t)row * UNITS + unit;
        const bool has_unit = unit < UNITS;
        Matrix matrix(shared, r, UNITS);
        float dh = has_unit ? pass.dh[state] : 0;
        vec carried = MODE == LSTM && has_unit ? pass.dc[state] : 0;
        for (int step = length - 1, entry = s.entry(rank, step); step >= -1; step--) {
            vec saved[SLOTS<MODE>], da[4], dq[4], dy;
            const int later_entries = __ldg(&s.entries_from(MAX(step, 0)));
            if (has_unit && step >= 0) { /* these arrive while the step after is multiplied */
                read<SLOTS<MODE>>(saved, pass.record, entry, UNITS, unit);
                dy = __ldg(pass.dy + s.position(row, length, step) * pass.y_width + unit);
            }
            if (step + 1 < length) {
                matrix.multiply();
                if (has_unit)
                    dh = matrix.result(MODE == GRU ? carried.value : NOTHING, unit);
            }
            if (has_unit && step >= 0) {
                differentiate(MODE, saved, dh + dy, &carried, da, dq);
                write<GATES<MODE>>(shared.row, MODE == GRU ? dq : da, 0, UNITS, unit);
                write<GATES<MODE>>(pass.da, da, entry, UNITS, unit);
                if (MODE == GRU)
                    write<GATES<MODE>>(pass.dq, dq, entry, UNITS, unit);
            }
            entry = later_entries + rank;
        }
        if (has_unit)
            pass.dh[state] = dh;
        if (MODE == LSTM && has_unit)
            pass.dc[state] = carried.value;
    }
};
