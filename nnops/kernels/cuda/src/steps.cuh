/* A recurrence of any size. Each step is a product of a `ranked` row for each sequence and R, and
 * then the cells, which add up its chains' `results` and leave the next such rows.
 *
 * A cell's work is in two parts, so that `prepare` can load what does not depend on the product.
 */
#pragma once
#include "recurrent.cuh"

struct Unit {
    int rank, unit, row, length, step;
    int64_t entry, state;

    Unit() = default;

    INLINE Unit(const Sequences &s, int64_t at, int units, int step)
        : rank(at / units), unit(at % units), row(s.row(rank)), length(s.length(rank)), step(step),
          entry(s.entry(rank, step)), state((int64_t)row * units + unit) {}

    INLINE int64_t position(const Sequences &s) const { return s.position(row, length, step); }
};

/* Another block may have written the results, so they are read past this one's cache. */
template <int DEPTH> INLINE float with_chains(float total, const float *results, int64_t stride)
{
    _Pragma("unroll 16") for (int chain = 0; chain < ceil_div<int>(DEPTH, SUM_BLOCK); chain++)
        total += __ldcg(results + chain * stride);
    return total;
}

/* Step -1 sets the states up, and clears the padding of y. */
template <Mode MODE, int UNITS_> struct ForwardCells {
    static constexpr int UNITS = UNITS_, DEPTH = UNITS, COLUMNS = GATES<MODE> * UNITS;
    static INLINE int step_after(int products, int length) { return products - 1; }

    float *results, *ranked;
    Forward pass;

    struct Cell : Unit {
        vec a[GATES<MODE>], q[GATES<MODE>], h, c;
    };

    INLINE Cell prepare(int64_t at, int step) const
    {
        Cell cell = {Unit(pass.s, at, UNITS, step)};
        if (step >= 0 && step < cell.length) {
            read<GATES<MODE>>(cell.a, pass.a, pass.row_of_a(cell.entry, cell.position(pass.s)), UNITS, cell.unit);
            read<GATES<MODE>>(cell.q, pass.r_bias, 0, UNITS, cell.unit);
            cell.h = ranked[at];
            cell.c = MODE == LSTM ? pass.c[cell.state] : 0;
        }
        return cell;
    }

    INLINE void finish(Cell cell) const
    {
        const Sequences &s = pass.s;
        const int64_t rank = cell.rank, unit = cell.unit;
        if (cell.step < 0) {
            ranked[rank * UNITS + unit] = pass.h[cell.state] = pass.h0[cell.state];
            pass.clear_padding(cell.row, cell.length, unit);
        } else if (cell.step < cell.length) {
            vec saved[SLOTS<MODE>];
            UNROLL for (int gate = 0; gate < GATES<MODE>; gate++)
                cell.q[gate] = with_chains<DEPTH>(
                    cell.q[gate].value, results + rank * COLUMNS + gate * UNITS + unit, s.batch * COLUMNS);
            advance<MODE>(cell.a, cell.q, cell.h, cell.c, saved);
            ranked[rank * UNITS + unit] = pass.h[cell.state] = cell.h.value;
            pass.y[cell.position(s) * pass.y_width + unit] = cell.h.value;
            if (MODE == LSTM)
                pass.c[cell.state] = cell.c.value;
            if (pass.record)
                write<SLOTS<MODE>>(pass.record, saved, cell.entry, UNITS, unit);
        }
    }
};

/* Step -1 completes the gradient of the initial state. */
template <Mode MODE, int UNITS_> struct BackwardCells {
    static constexpr int UNITS = UNITS_, DEPTH = GATES<MODE> * UNITS, COLUMNS = UNITS;
    static INLINE int step_after(int products, int length) { return length - 1 - products; }

    float *results, *ranked;
    Backward pass;

    struct Cell : Unit {
        vec saved[SLOTS<MODE>], dy, dh, carried;
    };

    INLINE Cell prepare(int64_t at, int step) const
    {
        Cell cell = {Unit(pass.s, at, UNITS, step)};
        cell.dh = pass.dh[cell.state];
        cell.carried = MODE == LSTM ? pass.dc[cell.state] : 0;
        if (step >= 0 && step < cell.length) {
            read<SLOTS<MODE>>(cell.saved, pass.record, cell.entry, UNITS, cell.unit);
            cell.dy = pass.dy[cell.position(pass.s) * pass.y_width + cell.unit];
        }
        return cell;
    }

    INLINE void finish(Cell cell) const
    {
        if (cell.step + 1 < cell.length)
            cell.dh = with_chains<DEPTH>(MODE == GRU ? cell.dh.value : NOTHING,
                                         results + (int64_t)cell.rank * UNITS + cell.unit,
                                         pass.s.batch * UNITS);
        if (cell.step < 0) {
            pass.dh[cell.state] = cell.dh.value;
        } else if (cell.step < cell.length) {
            vec da[4], dq[4];
            differentiate(MODE, cell.saved, cell.dh + cell.dy, &cell.carried, da, dq);
            write<GATES<MODE>>(ranked, MODE == GRU ? dq : da, cell.rank, UNITS, cell.unit);
            write<GATES<MODE>>(pass.da, da, cell.entry, UNITS, cell.unit);
            if (MODE == GRU)
                write<GATES<MODE>>(pass.dq, dq, cell.entry, UNITS, cell.unit);
            if (GATES<MODE> > 1)
                (MODE == LSTM ? pass.dc : pass.dh)[cell.state] = cell.carried.value;
        }
    }
};

/* The general form: this is launched for each step, and so is a product. */
template <class Cells> struct Step : Kernel {
    Cells cells;
    int64_t step;

    INLINE void run() const
    {
        EACH_ITEM(at, cells.pass.s.batch * Cells::UNITS) cells.finish(cells.prepare(at, step));
    }
};

/* All the steps in one cooperative launch. A team of blocks serves `height` ranks. Each of its
 * blocks holds one chain of R's terms for WIDTH columns, and takes the rows SLICE at a time. */
template <class Cells, int EACH> struct Persistent : Kernel {
    /* The first threads multiply. The others fetch for them, and compute the cells. */
    static constexpr int MULTIPLIERS = 4 * WARP, THREADS = MULTIPLIERS + SUM_BLOCK;
    static constexpr int SLICE = 16, WIDTH = EACH * WARP, STRIDE = SUM_BLOCK + 4;
    static constexpr int DEPTH = Cells::DEPTH, COLUMNS = Cells::COLUMNS, UNITS = Cells::UNITS;
    static constexpr int ACROSS = ceil_div(COLUMNS, WIDTH), TEAM = ACROSS * ceil_div<int>(DEPTH, SUM_BLOCK);

    uint32_t *arrivals; /* a cache line for each team, which starts at zero */
    Cells cells;
    const float *r;
    int64_t stride, height;

    static INLINE int chain() { return blockIdx.x % TEAM / ACROSS; }
    static INLINE int left() { return blockIdx.x % ACROSS * WIDTH; }

    INLINE void meet(uint32_t &due) const
    {
        uint32_t *count = arrivals + blockIdx.x / TEAM * WARP, seen;
        due += TEAM;
        __syncthreads();
        if (!threadIdx.x) {
            asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
            do
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
            while ((int)(seen - due) < 0);
        }
        __syncthreads();
    }

    /* The weights are [term / 4][column], and a padding term is NOTHING * +0. */
    INLINE void multiply(const float *rows, const float4 *weights, int top, int bottom) const
    {
        const int column = threadIdx.x / WARP * 8 + lane_column();
        const int terms = ceil_div(MIN(SUM_BLOCK, DEPTH - chain() * SUM_BLOCK), 32) * 32;
        float sums[4][EACH] = {};
        float4 x[2][4], w[2][EACH];
        const auto load = [&](int side, int k) {
            UNROLL for (int i = 0; i < 4; i++)
                x[side][i] = *(const float4 *)(rows + (4 * i + lane_row()) * STRIDE + k);
            UNROLL for (int j = 0; j < EACH; j++)
                w[side][j] = weights[k / 4 * WIDTH + j * WARP + column];
        };
        load(0, 0);
        _Pragma("unroll 1") for (int k = 0; k < terms; k += 32)
            UNROLL for (int n = 0; n < 8; n++) {
                load(1 - n % 2, n < 7 ? k + 4 * n + 4 : (k + 32) & (SUM_BLOCK - 1));
#define TERM(part)                              \
    UNROLL for (int i = 0; i < 4; i++)          \
        UNROLL for (int j = 0; j < EACH; j++)   \
            sums[i][j] = fmaf(x[n % 2][i].part, w[n % 2][j].part, sums[i][j]);
                TERM(x) TERM(y) TERM(z) TERM(w)
#undef TERM
            }
        float *results = cells.results + chain() * cells.pass.s.batch * COLUMNS + left() + column;
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int j = 0; j < EACH; j++) {
                const int64_t rank = top + 4 * i + lane_row();
                if (rank < bottom && left() + j * WARP + column < COLUMNS)
                    results[rank * COLUMNS + j * WARP] = sums[i][j];
            }
    }

    INLINE void product(float *rows, const float4 *weights, int top, int bottom) const
    {
        const int own = (int)threadIdx.x - MULTIPLIERS, k = chain() * SUM_BLOCK + own;
        float held[SLICE];
        const auto fetch = [&](int top) {
            UNROLL for (int i = 0; i < SLICE; i++)
                held[i] = top + i < bottom && k < DEPTH ? __ldcg(cells.ranked + (int64_t)(top + i) * DEPTH + k) : NOTHING;
        };
        if (own >= 0)
            fetch(top);
        for (;; top += SLICE) {
            if (own >= 0)
                UNROLL for (int i = 0; i < SLICE; i++)
                    rows[i * STRIDE + own] = held[i];
            __syncthreads();
            if (own < 0)
                multiply(rows, weights, top, bottom);
            if (top + SLICE >= bottom)
                return;
            if (own >= 0)
                fetch(top + SLICE);
            __syncthreads();
        }
    }

    INLINE void run() const
    {
        __shared__ __align__(16) float rows[SLICE * STRIDE];
        extern __shared__ float4 weights[];
        _Pragma("unroll 4") for (int i = threadIdx.x; i < SUM_BLOCK / 4 * WIDTH; i += THREADS) {
            const int first = chain() * SUM_BLOCK + i / WIDTH * 4, column = left() + i % WIDTH;
            const auto weight = [&](int k) { return k < DEPTH && column < COLUMNS ? __ldg(r + k * stride + column) : 0; };
            weights[i] = {weight(first), weight(first + 1), weight(first + 2), weight(first + 3)};
        }
        const Sequences &s = cells.pass.s;
        const int top = blockIdx.x / TEAM * height, bottom = MIN(top + height, s.batch), length = s.length(top);
        const int64_t end = (int64_t)bottom * UNITS;
        const int64_t first = threadIdx.x < MULTIPLIERS ? end : (int64_t)top * UNITS + blockIdx.x % TEAM * SUM_BLOCK + threadIdx.x - MULTIPLIERS;
        uint32_t due = 0;
        for (int products = 0; products <= length; products++) {
            const int step = Cells::step_after(products, length);
            if (products) {
                const int multiplied = MAX(step, Cells::step_after(products - 1, length));
                const int running = height > SLICE ? MIN(bottom, s.running(multiplied)) : bottom;
                meet(due);
                product(rows, weights, top, running);
            }
            typename Cells::Cell cell, next;
            if (first < end)
                next = cells.prepare(first, step);
            if (products)
                meet(due);
            for (int64_t at = first; at < end; at += TEAM * SUM_BLOCK) {
                cell = next;
                if (at + TEAM * SUM_BLOCK < end)
                    next = cells.prepare(at + TEAM * SUM_BLOCK, step);
                cells.finish(cell);
            }
        }
    }
};
