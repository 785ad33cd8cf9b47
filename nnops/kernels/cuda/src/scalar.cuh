/* The CPU's arithmetic with one lane: what its headers need, and then those headers. */
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef uint32_t mask;
typedef int64_t integer;

#define INT64_MAX 0x7fffffffffffffffLL
#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define __builtin_inf() __longlong_as_double(0x7ff0000000000000)
#define __builtin_nan(tag) __longlong_as_double(0x7ff8000000000000)
#define __builtin_copysign copysign
#define __builtin_copysignf copysignf
#define __builtin_fabs fabs
#define __builtin_floorf floorf
#define __builtin_fmodf fmodf
#define __builtin_rint rint
#define __builtin_rintf rintf
#define __builtin_sqrtf sqrtf

#include "enums.h" /* Operation, Type, Mode and the reductions, as the C extension numbers them */

enum { SUM_BLOCK = 256, STRANDS = 8, WARP = 32 };

/* As with GCC's vectors, a cast between these two keeps the bits, and a comparison gives a mask. */
struct bits {
    uint32_t word;
    INLINE bits(uint32_t word) : word(word) {}
};

struct vec {
    float value;
    vec() = default;
    INLINE vec(float value) : value(value) {}
    INLINE explicit vec(bits b) : value(__uint_as_float(b.word)) {}
    INLINE explicit operator bits() const { return __float_as_uint(value); }
};

#define ON_BITS(sign) INLINE bits operator sign(bits a, bits b) { return a.word sign b.word; }
#define ON_FLOATS(sign) INLINE vec operator sign(vec a, vec b) { return a.value sign b.value; }
#define COMPARISON(sign) \
    INLINE bits operator sign(vec a, vec b) { return a.value sign b.value ? ~0u : 0u; }
ON_BITS(&) ON_BITS(|) ON_BITS(^) ON_BITS(<<) ON_BITS(+)
ON_FLOATS(+) ON_FLOATS(-) ON_FLOATS(*) ON_FLOATS(/)
COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(==) COMPARISON(!=)
INLINE bits operator~(bits a) { return ~a.word; }
INLINE vec operator-(vec a) { return -a.value; }

INLINE vec splat(float value) { return value; }
INLINE vec fused(vec a, vec b, vec c) { return fmaf(a.value, b.value, c.value); }
INLINE vec choose(bits holds, vec yes, vec no) { return holds.word ? yes.value : no.value; }
INLINE vec at_most(float limit, vec x) { return x.value > limit ? limit : x.value; }
INLINE vec at_least(float limit, vec x) { return x.value < limit ? limit : x.value; }
INLINE vec larger(vec a, vec b) { return choose((a > b) | (a != a), a, b); }

#include "activations.h"
#include "elementary.h"
#include "equations.h"
#include "integers.h"
#include "operations.h"
