/* The parts from which a kernel is written for each fused chain.
 *
 * As on the CPU, a boolean is a float with 32 bits of ones or zeros, and any integer is int64.
 */
#pragma once
#include "kernel.cuh"

INLINE float widened(float x) { return x; }
INLINE float widened(mask x) { return __uint_as_float(x); }
INLINE integer widened(integer x) { return x; }

INLINE float from_boolean(uint8_t x) { return widened(x ? ~0u : 0u); }
INLINE uint8_t to_boolean(float x) { return __float_as_uint(x) & 1; }

template <Operation OPERATION, Type TYPE, class A, class B = int, class C = int>
INLINE auto apply(A a, B b = 0, C c = 0)
{
#define RULE(kind, name, value)                                                               \
    if constexpr (OPERATION == DO_##name) {                                                   \
        const auto result = widened((kind)(value));                                           \
        if constexpr (sizeof(result) == 8)                                                    \
            return wrapped(result, TYPE);                                                     \
        else                                                                                  \
            return result;                                                                    \
    } else
    EACH_SCALAR_RULE(RULE, a, b, a, b, __float_as_uint(a), c, TYPE)
#undef RULE
    if constexpr (OPERATION == DO_erf)
        return (float)wide_erf(a);
    else
        return on_vectors(OPERATION, (float)a, (float)b, (float)c).value;
}

INLINE integer divisor(integer n, Failure *failure, int64_t error)
{
    if (!n)
        failure->report(error);
    return n ? n : 1;
}

/* A warp's sum of `term(i)`. The lanes compute 32 terms at once, and each follows one strand. */
template <class Term> INLINE double sum_of(int64_t first, int64_t last, Term term)
{
    double strand = 0, total = 0;
    _Pragma("unroll 4") for (; first < last; first += WARP) {
        const float own = first + lane() < last ? term(first + lane()) : 0;
        UNROLL for (int i = 0; i < WARP; i += STRANDS)
            strand += __shfl_sync(WHOLE_WARP, own, i + lane() % STRANDS);
    }
    UNROLL for (int s = 0; s < STRANDS; s++)
        total += __shfl_sync(WHOLE_WARP, strand, s);
    return total;
}

template <class Term> INLINE double row_sum(int64_t count, Term term) { return sum_of(0, count, term); }

template <class Term> INLINE double row_blocked_sum(int64_t count, Term term)
{
    double total = 0;
    for (int64_t first = 0; first < count; first += SUM_BLOCK)
        total += sum_of(first, MIN(first + SUM_BLOCK, count), term);
    return total;
}

struct Softmax {
    float peak, total, logarithm;

    /* A NaN is skipped by the maximum, and still spreads through the sum. */
    template <class Term> INLINE Softmax(int64_t count, Term term) : peak(minus_infinity())
    {
        for (int64_t i = lane(); i < count; i += WARP)
            peak = fmaxf(term(i), peak);
        UNROLL for (int apart = 1; apart < WARP; apart *= 2)
            peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, apart));
        peak += 0.0f;
        const double sum = row_sum(count, [&](int64_t i) { return vec_exp(term(i) - peak).value; });
        total = (float)sum;
        logarithm = (float)wide_log(sum);
    }

    INLINE float softmax(float x) const { return vec_exp(x - peak).value / total; }
    INLINE float log_softmax(float x) const { return (x - peak) - logarithm; }
};
