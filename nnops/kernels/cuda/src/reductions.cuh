/* Reductions along the middle axis of x[outer, terms, inner]. */
#pragma once
#include "kernel.cuh"

/* Calls `use(i, x[i * stride])` for each i in order, with many loads under way at once. */
template <int AHEAD, class T, class Use>
INLINE void in_order(const T *x, int64_t stride, int64_t count, Use use)
{
    for (int64_t first = 0; first < count; first += AHEAD) {
        const int left = MIN(count - first, AHEAD);
        T terms[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++, x += stride)
            terms[i] = i < left ? *x : 0;
        UNROLL for (int i = 0; i < AHEAD; i++)
            if (i < left)
                use(first + i, terms[i]);
    }
}

/* y[outer, blocks, inner] = the sum of each block of `length` terms. A warp follows one strand. */
template <class Result> struct Sum : MemoryBound {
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

/* y[outer, COUNT, inner] = the COUNT strands of a few long sums. A block has a strand for each lane.
 * Its warps take turns to add a run of terms, so each has the others' turns to fetch its next run. */
template <int COUNT, class Result, class Term> struct LongStrands : Kernel {
    /* A run fills most of the registers. It is fetched in parts, or the turn would wait for that. */
    static constexpr int PARTS = 4, PART = 160 / sizeof(Term);
    static constexpr int RUN = PARTS * PART, WARPS = THREADS / WARP;

    Result *y;
    const Term *x;
    int64_t outer, terms, inner;

    INLINE void run() const
    {
        __shared__ double strands[WARP];
        const int warp = threadIdx.x / WARP, turns = ceil_div<int64_t>(terms, RUN * COUNT);
        const int64_t at = (int64_t)blockIdx.x * WARP + lane(), stride = COUNT * inner;
        int64_t row = at;
        const int64_t place = peel(row, stride);
        const int64_t count = row < outer ? ceil_div(terms * inner - place, stride) : 0;
        Term held[RUN];
        for (int turn = 1 - WARPS; turn < turns; turn++) {
            const int wait = (uint32_t)(warp - turn) % WARPS; /* turns until the warp's own */
            if (!wait && turn >= 0) {
                double strand = turn ? strands[lane()] : 0;
                UNROLL for (int i = 0; i < RUN; i++)
                    strand += held[i];
                strands[lane()] = strand;
            }
            UNROLL for (int part = 0; part < PARTS; part++)
                if (wait == WARPS - 1 - part && turn + wait >= 0) {
                    const int64_t first = (int64_t)(turn + wait) * RUN + part * PART;
                    const Term *next = x + row * terms * inner + place + first * stride;
                    const int left = min(max(count - first, 0LL), (int64_t)PART);
                    /* A strand is never -0, so +0 changes nothing. */
                    UNROLL for (int i = 0; i < PART; i++, next += stride)
                        held[part * PART + i] = i < left ? __ldg(next) : 0;
                }
            __syncthreads();
        }
        if (!warp && row < outer)
            y[at] = (Result)strands[lane()];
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
