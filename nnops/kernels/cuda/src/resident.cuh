/* A small recurrence: a block takes one sequence through all its steps, holding all of R. */
#pragma once
#include "recurrent.cuh"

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

    INLINE void own_chains(float (&sums)[EACH])
    {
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
    }

    INLINE void multiply()
    {
        float sums[EACH] = {};
        own_chains(sums);
        UNROLL for (int i = 0; i < EACH; i++)
            shared.results[chain()][column(i)] = sums[i];
        __syncthreads();
    }

    INLINE float result(float start, int column) const
    {
        UNROLL for (int chain = 0; chain < CHAINS; chain++)
            start += shared.results[chain][column];
        return start;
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
            const int64_t position = s.position(row, length, step);
            if (has_unit)
                read<GATES<MODE>>(a, pass.a, pass.row_of_a(entry, position), UNITS, unit);
            matrix.multiply();
            if (has_unit) {
                vec h = shared.row[unit];
                UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
                    q[gate] = matrix.result(biases[gate][unit], gate * UNITS + unit);
                advance<MODE>(a, q, h, c, saved);
                shared.row[unit] = h.value;
                pass.y[position * pass.y_width + unit] = h.value;
                if (pass.record)
                    write<SLOTS<MODE>>(pass.record, saved, entry, UNITS, unit);
            }
            entry = later_entries + rank;
        }
        if (has_unit)
            pass.finish<MODE>(row, length, UNITS, unit, shared.row[unit], c);
    }
};

template <Mode MODE, int UNITS, int EACH, int IN_REGISTERS> struct ResidentBackward : Kernel {
    typedef Resident<GATES<MODE> * UNITS, UNITS, EACH, IN_REGISTERS> Matrix;
    static constexpr int THREADS = Matrix::THREADS;
    static_assert(THREADS >= UNITS);

    Backward pass;
    const float *r;
    int64_t stride;

    INLINE void run() const
    {
        __shared__ typename Matrix::Shared shared;
        const Sequences &s = pass.s;
        const int rank = blockIdx.x, unit = threadIdx.x, row = s.row(rank), length = s.length(rank);
        const int64_t state = (int64_t)row * UNITS + unit;
        const bool has_unit = unit < UNITS;
        Matrix matrix(shared, r, stride);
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
