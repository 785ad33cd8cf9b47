/* Each elementwise operation on a run of values. */
#include "../fused.h"
#include "operations.h"

/* A run of values, or `UNIFORM` copies of one. */
typedef struct {
    const void *at;
    bool is_uniform;
} Values;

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

/* Many vectors side by side, since one polynomial alone keeps the processor waiting. */
INLINE void map_erf(const float *x, float *y, size_t count)
{
    enum { VECTORS = 12, AT_ONCE = VECTORS * LANES / 2, BATCH = 4 * AT_ONCE };
    typedef double wide __attribute__((vector_size(4 * LANES), may_alias));
    _Alignas(64) double values[BATCH];
    for (size_t first = 0; first < count; first += BATCH) {
        const size_t run = MIN(BATCH, count - first);
        for (size_t i = 0; i < run; i++)
            values[i] = erf_argument(x[first + i]);
        for (size_t i = run; i % AT_ONCE; i++)
            values[i] = 0;
        for (wide *at = (wide *)values; at < (wide *)(values + run); at += VECTORS) {
            wide ratios[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++)
                ratios[i] = ERF_FIT[ERF_TERMS - 1] - (wide){0};
            _Pragma("GCC unroll 1") for (int term = ERF_TERMS - 2; term >= 0; term--)
                UNROLL for (int i = 0; i < VECTORS; i++)
                    ratios[i] = ratios[i] * at[i] + ERF_FIT[term];
            UNROLL for (int i = 0; i < VECTORS; i++)
                at[i] = ratios[i];
        }
        for (size_t i = 0; i < run; i++)
            y[first + i] = (float)erf_from_ratio(x[first + i], values[i]);
    }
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
        EACH_SCALAR_RULE(EACH, a[i], b[i], m[i], n[i], holds[i], otherwise[i], type)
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

INLINE void finish_vector(float *c, const float *bias, size_t at, size_t count, bool relu)
{
    const vec value = bias ? load_first(c + at, count) + load_first(bias + at, count) : load_first(c + at, count);
    store_first(c + at, relu ? vec_relu(value) : value, count);
}

static void finish_rows(const Finish *finish, float *c, size_t rows, size_t columns, size_t stride)
{
    const float *bias = finish->bias;
    const bool relu = finish->relu;
    const size_t whole = columns / LANES * LANES;
    for (size_t row = 0; row < rows && (bias || relu); row++, c += stride) {
        _Pragma("GCC unroll 4") for (size_t j = 0; j < whole; j += LANES)
            finish_vector(c, bias, j, LANES, relu);
        if (whole < columns)
            finish_vector(c, bias, whole, columns - whole, relu);
    }
}
