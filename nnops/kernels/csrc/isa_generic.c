/* The vector code in portable C: four lanes, which become NEON on Arm. */
#include "kernel.h"

#define ISA isa_generic
#define ISA_NAME "generic"
#define LANES 4
#define ACCUMULATORS 24

#if defined(__aarch64__)
#include <arm_neon.h>
#define NATIVE_FMA(a, b, c) vfmaq_f32(c, a, b)
#elif !defined(__FP_FAST_FMAF)
#define NATIVE_FMA emulated_fma

typedef float four_floats __attribute__((vector_size(16)));
typedef double two_doubles __attribute__((vector_size(16)));
typedef uint64_t two_words __attribute__((vector_size(16)));

/* a * b + c for float32 values, whose product is exact here. An inexact sum becomes the odd one of
 * its two neighbours, which then rounds to float32 as the exact sum would. */
INLINE two_doubles rounded_to_odd(two_doubles a, two_doubles b, two_doubles c)
{
    const two_doubles product = a * b, sum = product + c, share = sum - product;
    const two_doubles error = (product - (sum - share)) + (c - share), side = error * sum;
    const two_words overshot = (two_words)(side < 0), fell_short = (two_words)(side > 0);
    return (two_doubles)(((two_words)sum + overshot) | (overshot | fell_short) >> 63);
}

/* Without the instruction, fmaf is the C library's, and MinGW's rounds wrongly. */
static __attribute__((noinline)) four_floats emulated_fma(four_floats a, four_floats b, four_floats c)
{
    typedef double four_doubles __attribute__((vector_size(32)));
    union {
        four_doubles whole;
        two_doubles half[2];
    } x = {__builtin_convertvector(a, four_doubles)}, y = {__builtin_convertvector(b, four_doubles)},
      z = {__builtin_convertvector(c, four_doubles)};
    z.half[0] = rounded_to_odd(x.half[0], y.half[0], z.half[0]);
    z.half[1] = rounded_to_odd(x.half[1], y.half[1], z.half[1]);
    return __builtin_convertvector(z.whole, four_floats);
}
#endif

#include "vector/table.h"
