/* Reductions along the middle axis of x[outer, terms, inner]. */
#pragma once
#include "kernel.cuh"

/* Calls `use(i, x[i * stride])` for each i in order, with many loads under way at once. */
template <int AHEAD, class T, class Use>
INLINE void in_order(const T *x, int64_t stride, int64_t count, Use use)
{
    for (int64_t first = 0; first < count; first += AHEAD) {
        T terms[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++)
            if (first + i < count)
                terms[i] = x[(first + i) * stride];
        UNROLL for (int i = 0; i < AHEAD; i++)
            if (first + i < count)
                use(first + i, terms[i]);
    }
}

/* y[outer, blocks, inner] = the sum of each block of `length` terms. A warp follows one strand. */
template <class Result> struct Sum : Kernel {
    Result *y;
    const float *x;
    int64_t outer, terms, inner, blocks, length;

    INLINE void run() const
    {
        static_assert(THREADS == STRANDS * WARP);
        __shared__ double strands[STRANDS][WARP];
        const int own = threadIdx.x / WARP;
        const int64_t count = outer * blocks * inner;
        EACH_GROUP(group, ceil_div<int64_t>(count, WARP), THREADS) {
            const int64_t at = group * WARP + lane();
            int64_t row = at;
            const int64_t column = peel(row, inner), first = peel(row, blocks) * length;
            const int64_t left = at < count ? MIN(length, terms - first) - own : 0;
            double strand = 0, total = 0;
            in_order<32>(x + (row * terms + first + own) * inner + column, STRANDS * inner,
                         ceil_div<int64_t>(left, STRANDS), [&](int64_t, float term) { strand += term; });
            strands[own][lane()] = strand;
            __syncthreads();
            if (!own && at < count) {
                UNROLL for (int s = 0; s < STRANDS; s++)
                    total += strands[s][lane()];
                y[at] = (Result)total;
            }
            __syncthreads();
        }
    }
};

/* The same for a few sums of many terms. A block has WIDTH sums, and a thread for each of their
 * strands. All its threads fetch the next terms while those add. */
struct LongSum : Kernel {
    static constexpr int WIDTH = 8, ROWS = 1024, AT_ONCE = THREADS / WIDTH;

    float *y;
    const float *x;
    int64_t outer, terms, inner;

    INLINE void run() const
    {
        __shared__ float tile[ROWS][WIDTH];
        __shared__ double strands[STRANDS][WIDTH];
        const int own = threadIdx.x / WIDTH, side = threadIdx.x % WIDTH;
        const int64_t at = (int64_t)blockIdx.x * WIDTH + side, count = at < outer * inner ? terms : 0;
        int64_t row = at;
        const int64_t column = peel(row, inner);
        const float *next = x + (row * terms + own) * inner + column;
        float held[ROWS / AT_ONCE];
        const auto fetch = [&](int64_t first) { /* a strand is never -0, so +0 changes nothing */
            const int left = min(max(count - first - own, 0LL), (int64_t)ROWS);
            UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++, next += AT_ONCE * inner)
                held[i] = i * AT_ONCE < left ? __ldg(next) : 0;
        };
        double strand = 0, total = 0;
        fetch(0);
        for (int64_t first = 0; first < terms; first += ROWS) {
            UNROLL for (int i = 0; i < ROWS / AT_ONCE; i++)
                tile[i * AT_ONCE + own][side] = held[i];
            fetch(first + ROWS);
            __syncthreads();
            if (own < STRANDS)
                UNROLL for (int i = 0; i < ROWS; i += STRANDS)
                    strand += tile[i + own][side];
            __syncthreads();
        }
        if (own < STRANDS)
            strands[own][side] = strand;
        __syncthreads();
        if (!own && count) {
            UNROLL for (int s = 0; s < STRANDS; s++)
                total += strands[s][side];
            y[at] = (float)total;
        }
    }
};

/* One running total for each result: a cumulative sum, or else only its last value. */
template <Reduction KIND, class Result, class Total, class Term> struct RunningSum : Kernel {
    Result *y;
    const Term *x;
    int64_t outer, terms, inner;

    INLINE void run() const
    {
        constexpr bool is_reversed = KIND == REDUCE_reverse_cumsum;
        constexpr bool keeps_all = is_reversed || KIND == REDUCE_cumsum;
        EACH_ITEM(at, outer * inner) {
            int64_t row = at;
            const int64_t column = peel(row, inner), stride = is_reversed ? -inner : inner;
            const int64_t start = (row * terms + (is_reversed ? terms - 1 : 0)) * inner + column;
            Total total = 0;
            in_order<16>(x + start, stride, terms, [&](int64_t i, Term term) {
                total += term;
                if (keeps_all)
                    y[start + i * stride] = (Result)total;
            });
            if (!keeps_all)
                y[at] = (Result)total;
        }
    }
};

/* The first of the largest or least terms, or the first NaN. GROUP threads share each result. */
template <Reduction KIND, class Result, class Term, int GROUP> struct Extreme : Kernel {
    Result *y;
    const Term *x;
    int64_t outer, terms, inner;

    static INLINE bool beats(Term a, Term b)
    {
        return b == b && !(KIND == REDUCE_min ? a >= b : a <= b);
    }

    INLINE void run() const
    {
        EACH_GROUP(at, outer * inner, GROUP) {
            int64_t row = at, best = 0;
            const int64_t column = peel(row, inner), own = threadIdx.x % GROUP;
            const Term *start = x + row * terms * inner + column;
            Term peak = *start;
            in_order<8>(start + own * inner, GROUP * inner, ceil_div<int64_t>(terms - own, GROUP),
                        [&](int64_t i, Term term) {
                            if (beats(term, peak))
                                peak = term, best = i * GROUP + own;
                        });
            UNROLL for (int apart = 1; apart < GROUP; apart *= 2) {
                const Term other = __shfl_xor_sync(WHOLE_WARP, peak, apart);
                const int64_t place = __shfl_xor_sync(WHOLE_WARP, best, apart);
                if (beats(other, peak) || (!beats(peak, other) && place < best))
                    peak = other, best = place;
            }
            if (!own)
                y[at] = KIND == REDUCE_argmax ? (Result)best : (Result)(peak + 0);
        }
    }
};
