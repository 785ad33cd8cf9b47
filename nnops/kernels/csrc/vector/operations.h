/* What each elementwise operation computes, on a CPU and on a GPU. Frozen: every rounding and
 * special case. */

#define TRUE_IF(condition) ((vec)(condition))
#define SIGN_BIT 0x80000000u

INLINE vec smaller(vec a, vec b) { return choose((bits)(a < b) | (bits)(a != a), a, b); }

/* CPUs differ in the sign and payload of the NaNs that they make. */
INLINE vec canonical(vec x) { return choose((bits)(x != x), (vec)((bits)splat(0) + 0x7fc00000), x); }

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

/* The kind, name and value of each other operation but erf. Its operands are the floats `a` and
 * `b`, or the integers `m` and `n`; a choice has `holds`, `n` and `otherwise`. */
#define EACH_SCALAR_RULE(X, a, b, m, n, holds, otherwise, type) \
    X(float, sqrt, __builtin_sqrtf(a))                          \
    X(float, floor, __builtin_floorf(a))                        \
    X(float, round, __builtin_rintf(a))                         \
    X(float, log, (float)wide_log(a))                           \
    X(float, log1p, (float)wide_log1p(a))                       \
    X(float, expm1, (float)wide_expm1(a))                       \
    X(float, sin, (float)wide_sin(a))                           \
    X(float, cos, (float)wide_cos(a))                           \
    X(float, power, (float)wide_pow(a, b))                      \
    X(float, floor_divide, float_floor_divide(a, b))            \
    X(float, mod, float_mod(a, b))                              \
    X(float, int_to_float, (float)m)                            \
    X(mask, int_less, -(mask)(m < n))                           \
    X(mask, int_less_equal, -(mask)(m <= n))                    \
    X(mask, int_equal, -(mask)(m == n))                         \
    X(mask, int_to_bool, -(mask)(m != 0))                       \
    X(integer, int_add, (uint64_t)m + n)                        \
    X(integer, int_subtract, (uint64_t)m - n)                   \
    X(integer, int_multiply, (uint64_t)m * n)                   \
    X(integer, int_floor_divide, floor_quotient(m, n))          \
    X(integer, int_mod, m - (uint64_t)floor_quotient(m, n) * n) \
    X(integer, int_maximum, MAX(m, n))                          \
    X(integer, int_minimum, MIN(m, n))                          \
    X(integer, int_negative, -(uint64_t)m)                      \
    X(integer, int_abs, m < 0 ? -(uint64_t)m : (uint64_t)m)     \
    X(integer, int_sign, (m > 0) - (m < 0))                     \
    X(integer, int_relu, MAX(m, 0))                             \
    X(integer, int_where, holds ? n : otherwise)                \
    X(integer, float_to_int, saturated(a, type))                \
    X(integer, bool_to_int, holds & 1)                          \
    X(integer, int_to_int, m)
