/* A small recurrence of few sequences, forwards, from compute capability 9.0.
 *
 * A cluster takes one sequence, and each of its blocks holds one gate's share of R. At each step the
 * blocks send each other their gates, and every one of them computes the new state.
 */
#pragma once
#include "resident.cuh"

/* Each thread gives one value to every block of its cluster, and gets one from each. Steps use the
 * two sides in turn: no block can send for the step after next until all have read this one's. */
template <int BLOCKS, int THREADS> struct Exchange {
    struct Side {
        float values[BLOCKS][THREADS];
        uint64_t barrier; /* which counts the bytes that have come */
    };

    Side *sides;
    uint32_t barrier, their_values[BLOCKS], their_barriers[BLOCKS]; /* addresses on the first side */

    static INLINE void meet() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

    static INLINE uint32_t in_block(int block, const void *x)
    {
        uint32_t address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(x)), "r"(block));
        return computed_once(address);
    }

    INLINE Exchange(Side *sides, int own_block) : sides(sides), barrier(computed_once(shared_address(&sides->barrier)))
    {
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            their_values[block] = in_block(block, &sides->values[own_block][threadIdx.x]);
            their_barriers[block] = in_block(block, &sides->barrier);
        }
        if (threadIdx.x < 2)
            asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier + shift(threadIdx.x)) : "memory");
        meet();
    }

    static INLINE uint32_t shift(int step) { return (step & 1) * sizeof(Side); }

    INLINE void send(int step, float value) const
    {
        UNROLL for (int block = 0; block < BLOCKS; block++)
            asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                         :: "r"(their_values[block] + shift(step)), "f"(value),
                            "r"(their_barriers[block] + shift(step)) : "memory");
        if (!threadIdx.x)
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                         :: "r"(barrier + shift(step)), "n"(sizeof(Side::values)) : "memory");
    }

    INLINE void receive(int step, vec *to) const
    {
        uint32_t has_come;
        do
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [%1], %2;"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(has_come) : "r"(barrier + shift(step)), "r"(step >> 1 & 1) : "memory");
        while (!has_come);
        asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
        UNROLL for (int block = 0; block < BLOCKS; block++)
            to[block] = sides[step & 1].values[block][threadIdx.x];
    }
};

/* Here `a` is by positions. */
template <Mode MODE, int UNITS, int IN_REGISTERS> struct ClusterForward : Kernel {
    typedef Resident<UNITS, UNITS, 1, IN_REGISTERS> Matrix;
    static constexpr int THREADS = Matrix::THREADS, COLUMNS = GATES<MODE> * UNITS;
    typedef Exchange<GATES<MODE>, THREADS> Gates;
    static_assert(Matrix::CHAINS == 1);

    Forward pass;
    const float *r;
    int64_t stride;

    INLINE void run() const
    {
        __shared__ typename Matrix::Shared shared;
        __shared__ typename Gates::Side sides[2];
        const Sequences &s = pass.s;
        const int rank = blockIdx.x / GATES<MODE>, gate = blockIdx.x % GATES<MODE>;
        const int row = s.row(rank), length = s.length(rank), unit = MIN(threadIdx.x, UNITS - 1);
        const int64_t state = (int64_t)row * UNITS + unit, first = s.position(row, length, 0);
        const int way = s.is_reversed ? -1 : 1;
        const bool has_unit = threadIdx.x < UNITS;
        const float *a = pass.a + first * COLUMNS + unit, bias = pass.r_bias[gate * UNITS + unit];
        float *y = pass.y + first * pass.y_width + unit;
        vec h = pass.h0[state], c = MODE == LSTM ? pass.c[state] : 0;
        Matrix matrix(shared, r + gate * UNITS, stride);
        if (has_unit)
            shared.row[unit] = h.value;
        const Gates exchange(sides, gate);

        /* Memory is read a step early and written a step late, while the gates are on their way. */
        vec own_a, next_last_a, saved[SLOTS<MODE>];
        int later_entries;
        const auto read_next = [&] {
            own_a = __ldg(a + gate * UNITS);
            next_last_a = __ldg(a + COLUMNS - UNITS);
            a += way * COLUMNS;
        };
        const auto write_last = [&] {
            if (has_unit && gate == 0)
                *y = h.value;
            if (has_unit && gate == 1 && pass.record)
                write<SLOTS<MODE>>(pass.record, saved, later_entries + rank, UNITS, unit);
            y += way * pass.y_width;
        };
        if (length)
            read_next();
        for (int step = 0; step < length; step++) {
            const vec last_a = next_last_a;
            vec gates[GATES<MODE>];
            float sum[1] = {};
            matrix.own_chains(sum);
            exchange.send(step, gate_value<MODE>(gate, own_a, bias + sum[0]).value);
            if (step)
                write_last();
            if (step + 1 < length)
                read_next();
            if (pass.record)
                later_entries = __ldg(&s.entries_from(step + 1));
            __syncthreads(); /* after which no thread still reads the row */
            exchange.receive(step, gates);
            combine<MODE>(gates, last_a, h, c, saved);
            if (has_unit)
                shared.row[unit] = h.value;
        }
        if (length)
            write_last();
        Gates::meet(); /* so that no block ends while its values are on their way */
        if (has_unit && gate == 0)
            pass.finish<MODE>(row, length, UNITS, unit, h, c);
    }
};
