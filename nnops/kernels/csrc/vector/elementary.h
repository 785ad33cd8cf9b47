/* The rarer functions, in plain float64 arithmetic that the caller rounds once. Frozen.
 *
 * They call no libm function whose result is not exact, and select where they could branch, so
 * that the compiler can vectorise the loops around them.
 */

#define LN2 0.6931471805599453
#define INF __builtin_inf()
#define QUIET_NAN __builtin_nan("")
#define POLYNOMIAL(x, coefficients) horner(x, coefficients, sizeof coefficients / sizeof(double))

typedef union {
    double value;
    uint64_t bits;
} Double;

INLINE uint64_t bits_of(double value) { Double both = {.value = value}; return both.bits; }
INLINE double double_of(uint64_t word) { Double both = {.bits = word}; return both.value; }

/* Coefficients run from the constant term up. */
INLINE double horner(double x, const double *coefficients, int count)
{
    double total = coefficients[count - 1];
    UNROLL for (int i = count - 2; i >= 0; i--)
        total = total * x + coefficients[i];
    return total;
}

/* Returns e^r - 1 and sets `scale` to 2^n, where x = n ln 2 + r. */
INLINE double split_exp(double x, double *scale)
{
    const double rounder = 0x1.8p52 + 1023;
    x = x > 200 ? 200 : x < -200 ? -200 : x; /* far outside float32's range either way */
    double rounded = x * (1 / LN2) + rounder, r = x - (rounded - rounder) * LN2;
    *scale = double_of(bits_of(rounded) << 52);
    const double series[] = {1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                             1. / 362880, 1. / 3628800, 1. / 39916800};
    return r * POLYNOMIAL(r, series);
}

INLINE double wide_expm1(double x)
{
    double scale, tail = split_exp(x, &scale);
    return x == 0 ? x : tail * scale + (scale - 1);
}

/* With x = 2^n m and m near 1, log x = n ln 2 + 2 atanh((m - 1) / (m + 1)). */
INLINE double wide_log(double x)
{
    const uint64_t one = 0x3ff0000000000000, root_half = 0x3fe6a09e667f3bcd;
    uint64_t shifted = bits_of(x) + (one - root_half);
    double n = double_of(shifted >> 52 | 0x4330000000000000) - (0x1p52 + 1023);
    double m = double_of((shifted & 0xfffffffffffff) + root_half);
    double s = (m - 1) / (m + 1);
    const double series[] = {2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15};
    double result = x < INF ? n * LN2 + s * POLYNOMIAL(s * s, series) : x;
    return x < 0 ? QUIET_NAN : x == 0 ? -INF : result;
}

INLINE double wide_log1p(double x)
{
    double far = wide_log(1 + x); /* 1 + x is exact unless x is tiny or huge */
    return __builtin_fabs(x) < 0x1p-26 ? x : far;
}

/* A Chebyshev fit of erf(x) / x on |x| <= 4. Beyond that, erf rounds to 1. */
enum { ERF_TERMS = 19 };
static const double ERF_FIT[ERF_TERMS] = {
    0.3535309956188323,     -0.17657623587308288,    0.13167512178022125,
    -0.10771028937937567,   0.09020883404957084,     -0.0747305360979757,
    0.05988893544147472,    -0.04574400173512529,    0.033047585810588184,
    -0.022563597687844345,  0.0143975681588583,      -0.008382074168747313,
    0.00474682946610294,    -0.0029118389703608324,  0.0014380181820683093,
    -0.00032430259589754995, 0.00015834109020392454, -0.00024670882195472444,
    9.735199665009333e-05};

INLINE double erf_argument(double x) { return x * x * 0.125 - 1; }

INLINE float erf_from_ratio(float x, double ratio)
{
    const float inside = (float)(x * ratio);
    return x > 4 ? 1 : x < -4 ? -1 : inside;
}

INLINE double wide_erf(double x)
{
    return erf_from_ratio((float)x, horner(erf_argument(x), ERF_FIT, ERF_TERMS));
}

/* Takes the multiples of 4 out of a count of quarter turns, exactly. The rest is in [-2, 2]. */
INLINE double within_turn(double quarters) { return quarters - 4 * __builtin_rint(quarters / 4); }

/* sin(x + quadrant * pi / 2), for an x that is a float32 of any size. */
INLINE double wide_sine(double x, double quadrant)
{
    /* 2 / pi in pieces of 28 bits, so that each product with a 24-bit x is exact. */
    static const double pieces[] = {0xa2f9836p-28,  0xe4e4415p-56,  0x29fc275p-84,  0x7d1f534p-112,
                                    0xddc0db6p-140, 0x295993cp-168, 0x439041fp-196, 0xe5163abp-224};
    double fraction = 0;
    UNROLL for (int i = 0; i < 8; i++) {
        fraction += within_turn(x * pieces[i]);
        double whole = __builtin_rint(fraction);
        fraction -= whole;
        quadrant += whole;
    }
    quadrant = within_turn(quadrant);
    double r = fraction * 1.5707963267948966, square = r * r;
    const double odd[] = {1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800,
                          1. / 6227020800};
    const double even[] = {1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600};
    double sine = r * POLYNOMIAL(square, odd), cosine = POLYNOMIAL(square, even);
    return __builtin_fabs(quadrant) == 1 ? quadrant * cosine : quadrant == 0 ? sine : -sine;
}

INLINE double wide_sin(double x)
{
    double sine = wide_sine(x, 0);
    return x == 0 ? x : sine;
}

INLINE double wide_cos(double x) { return wide_sine(x, 1); }

/* e^(y log |x|), with the signs and special cases of C's pow. */
INLINE double wide_pow(double x, double y)
{
    double size = __builtin_fabs(x), scale, tail = split_exp(y * wide_log(size), &scale);
    double result = size == 1 && y == y ? 1 : tail * scale + scale;
    bool whole = __builtin_rint(y) == y, odd = whole && __builtin_rint(y / 2) != y / 2;
    result = odd ? __builtin_copysign(result, x) : result;
    result = x < 0 && x > -INF && !whole ? QUIET_NAN : result;
    return y == 0 || x == 1 ? 1 : y == 2 ? x * x : result;
}
