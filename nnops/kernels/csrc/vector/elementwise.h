/* Each elementwise operation on a run of values. Frozen: every rounding and special case. */
#include "../fused.h"

/* A run of values, or `UNIFORM` copies of one. */
typedef struct {
    const void *at;
    bool is_uniform;
} Values;

#define TRUE_IF(condition) ((vec)(condition))
#define SIGN_BIT 0x80000000u

INLINE vec smaller(vec a, vec b) { return choose((bits)(a < b) | (bits)(a != a), a, b); }

/* CPUs differ in the sign and payload of the NaNs that they make. */
INLINE vec canonical(vec x) { return choose((bits)(x != x), (vec)((bits){0} + 0x7fc00000), x); }

INLINE vec vec_sign(vec x)
{
    return choose((bits)(x > 0), splat(1), choose((bits)(x < 0), splat(-1), x + 0.0f));
}

INLINE vec on_vectors(const Operation operation, vec a, vec b, vec c)
{
    switch (operation) {
    case DO_add: return a + b;
    case DO_subtract: return a - b;
    case DO_multiply: return a * b;
    case DO_divide: return a / b;
    case DO_maximum: return larger(a, b) + 0.0f; /* which zero is larger depends on the CPU */
    case DO_minimum: return smaller(a, b) + 0.0f;
    case DO_negative: return (vec)((bits)a ^ SIGN_BIT);
    case DO_abs: return (vec)((bits)a & ~SIGN_BIT);
    case DO_sign: return vec_sign(a);
    case DO_relu: return vec_relu(a);
    case DO_exp: return vec_exp(a);
    case DO_tanh: return vec_tanh(a);
    case DO_sigmoid: return vec_sigmoid(a);
    case DO_less: return TRUE_IF(a < b);
    case DO_less_equal: return TRUE_IF(a <= b);
    case DO_equal: return TRUE_IF(a == b);
    case DO_and: return (vec)((bits)a & (bits)b);
    case DO_or: return (vec)((bits)a | (bits)b);
    case DO_not: return (vec) ~(bits)a;
    case DO_bool_equal: return (vec) ~((bits)a ^ (bits)b);
    case DO_where: return choose((bits)a, b, c);
    case DO_float_to_bool: return TRUE_IF(a != 0);
    case DO_bool_to_float: return (vec)((bits)a & (bits)splat(1));
    default: return canonical(a);
    }
}

INLINE void map_vectors(const Operation operation, const Values *x, float *y, size_t count)
{
    enum { STRIDE = 4 * LANES };
    const float *a = x[0].at, *b = x[1].at, *c = x[2].at;
    const size_t a_step = x[0].is_uniform ? 0 : STRIDE, b_step = x[1].is_uniform ? 0 : STRIDE;
    const size_t c_step = x[2].is_uniform ? 0 : STRIDE;
    for (; count >= STRIDE; count -= STRIDE, y += STRIDE, a += a_step, b += b_step, c += c_step) {
        vec results[4];
        UNROLL for (int i = 0; i < 4; i++)
            results[i] = on_vectors(operation, load(a + i * LANES), load(b + i * LANES),
                                    load(c + i * LANES));
        UNROLL for (int i = 0; i < 4; i++)
            store(y + i * LANES, results[i]);
    }
    for (size_t i = 0; i < count; i += LANES) {
        const size_t left = count - i;
        vec result = on_vectors(operation, load_first(a + i, left), load_first(b + i, left),
                                load_first(c + i, left));
        store_first(y + i, result, left);
    }
}

/* As Python has them: the remainder takes the divisor's sign, and the two agree. */
INLINE float float_mod(float a, float b)
{
    float rest = __builtin_fmodf(a, b);
    return rest == 0 ? __builtin_copysignf(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE float float_floor_divide(float a, float b)
{
    float rest = __builtin_fmodf(a, b), quotient = (a - rest) / b;
    quotient -= rest != 0 && (rest < 0) != (b < 0);
    float whole = __builtin_floorf(quotient);
    whole += quotient - whole > 0.5f;
    return b == 0 ? a / b : quotient == 0 ? __builtin_copysignf(0, a / b) : whole;
}

INLINE int integer_bits(Type type)
{
    return type == TYPE_int64 ? 64 : type == TYPE_int32 ? 32 : type == TYPE_int16 ? 16 : 8;
}

/* Toward zero. CPUs differ on floats that do not fit, so these saturate and NaN gives 0. */
INLINE int64_t saturated(float x, Type type)
{
    const int64_t high = type == TYPE_uint8 ? 255 : INT64_MAX >> (64 - integer_bits(type));
    const int64_t low = type == TYPE_uint8 ? 0 : -high - 1;
    return x != x ? 0 : x >= (double)high ? high : x <= (double)low ? low : (int64_t)x;
}

INLINE int64_t wrapped(uint64_t x, Type type)
{
    const int unused = 64 - integer_bits(type);
    return type == TYPE_uint8 ? (int64_t)(x & 255) : (int64_t)(x << unused) >> unused;
}

/* Many chains side by side, since one polynomial alone keeps the processor waiting. */
INLINE void map_erf(const float *x, float *y, size_t count)
{
    enum { AT_ONCE = 3 * LANES };
    size_t done = 0;
    for (; done + AT_ONCE <= count; done += AT_ONCE) {
        double squares[AT_ONCE], ratios[AT_ONCE];
        for (int i = 0; i < AT_ONCE; i++) {
            squares[i] = erf_argument(x[done + i]);
            ratios[i] = ERF_FIT[ERF_TERMS - 1];
        }
        UNROLL for (int term = ERF_TERMS - 2; term >= 0; term--)
            _Pragma("GCC unroll 0") for (int i = 0; i < AT_ONCE; i++)
                ratios[i] = ratios[i] * squares[i] + ERF_FIT[term];
        for (int i = 0; i < AT_ONCE; i++)
            y[done + i] = (float)erf_from_ratio(x[done + i], ratios[i]);
    }
    for (; done < count; done++)
        y[done] = (float)wide_erf(x[done]);
}

typedef uint32_t mask __attribute__((may_alias));
typedef int64_t integer __attribute__((may_alias));

/* The operations that the compiler vectorises, or that are rare. False for a division by zero. */
static bool map_scalars(Operation operation, Type type, const Values *x, void *y, size_t count)
{
    const float *a = x[0].at, *b = x[1].at;
    const integer *m = x[0].at, *n = x[1].at, *otherwise = x[2].at;
    const mask *holds = x[0].at;
#define EACH(kind, name, value)            \
    case DO_##name:                        \
        for (size_t i = 0; i < count; i++) \
            ((kind *)y)[i] = (value);      \
        break;
    if (operation == DO_int_floor_divide || operation == DO_int_mod)
        for (size_t i = 0; i < count; i++)
            if (!n[i])
                return false;
    switch (operation) {
        EACH(float, sqrt, __builtin_sqrtf(a[i]))
        EACH(float, floor, __builtin_floorf(a[i]))
        EACH(float, round, __builtin_rintf(a[i]))
        EACH(float, log, (float)wide_log(a[i]))
        EACH(float, log1p, (float)wide_log1p(a[i]))
        EACH(float, expm1, (float)wide_expm1(a[i]))
        EACH(float, sin, (float)wide_sin(a[i]))
        EACH(float, cos, (float)wide_cos(a[i]))
        EACH(float, power, (float)wide_pow(a[i], b[i]))
        EACH(float, floor_divide, float_floor_divide(a[i], b[i]))
        EACH(float, mod, float_mod(a[i], b[i]))
        EACH(float, int_to_float, (float)m[i])
        EACH(mask, int_less, -(mask)(m[i] < n[i]))
        EACH(mask, int_less_equal, -(mask)(m[i] <= n[i]))
        EACH(mask, int_equal, -(mask)(m[i] == n[i]))
        EACH(mask, int_to_bool, -(mask)(m[i] != 0))
        EACH(integer, int_add, (uint64_t)m[i] + n[i])
        EACH(integer, int_subtract, (uint64_t)m[i] - n[i])
        EACH(integer, int_multiply, (uint64_t)m[i] * n[i])
        EACH(integer, int_floor_divide, floor_quotient(m[i], n[i]))
        EACH(integer, int_mod, m[i] - (uint64_t)floor_quotient(m[i], n[i]) * n[i])
        EACH(integer, int_maximum, MAX(m[i], n[i]))
        EACH(integer, int_minimum, MIN(m[i], n[i]))
        EACH(integer, int_negative, -(uint64_t)m[i])
        EACH(integer, int_abs, m[i] < 0 ? -(uint64_t)m[i] : (uint64_t)m[i])
        EACH(integer, int_sign, (m[i] > 0) - (m[i] < 0))
        EACH(integer, int_relu, MAX(m[i], 0))
        EACH(integer, int_where, holds[i] ? n[i] : otherwise[i])
        EACH(integer, float_to_int, saturated(a[i], type))
        EACH(integer, bool_to_int, holds[i] & 1)
        EACH(integer, int_to_int, m[i])
    default: map_erf(a, y, count);
    }
#undef EACH
    for (size_t i = 0; operation >= DO_int_add && type != TYPE_int64 && i < count; i++)
        ((integer *)y)[i] = wrapped(((integer *)y)[i], type);
    return true;
}

static void canonicalize_span(float *x, size_t count)
{
    Values all = {x, false};
    map_vectors(DO_canonical, (Values[]){all, all, all}, x, count);
}

static void finish_rows(const Finish *finish, float *c, size_t rows, size_t columns, size_t stride)
{
    const float *bias = finish->bias;
    const bool relu = finish->relu;
    for (size_t row = 0; row < rows && (bias || relu); row++, c += stride)
        for (size_t j = 0; j < columns; j += LANES) {
            vec value = load_first(c + j, columns - j);
            if (bias)
                value += load_first(bias + j, columns - j);
            store_first(c + j, relu ? vec_relu(value) : value, columns - j);
        }
}
