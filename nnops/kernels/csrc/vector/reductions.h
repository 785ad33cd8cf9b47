/* Sums and softmax. Frozen: the order of the additions.
 *
 * A sum is kept in float64. Term i joins strand i % STRANDS, and the strands are added in order,
 * whichever axis is summed and wherever it lies in memory.
 */

enum { COLUMNS_AT_ONCE = 32 };

INLINE double sum_contiguous(const float *x, size_t terms)
{
    double strands[STRANDS] = {0}, total = 0;
    const size_t whole = terms / STRANDS * STRANDS;
    EACH_SPAN(first, last, whole)
        for (size_t i = first; i < last; i += STRANDS)
            for (int s = 0; s < STRANDS; s++)
                strands[s] += x[i + s];
    UNROLL for (int s = 0; s < STRANDS; s++)
        total += whole + s < terms ? strands[s] + x[whole + s] : strands[s];
    return total;
}

INLINE double sum_blocks(const float *x, size_t terms)
{
    double total = sum_contiguous(x, MIN(terms, SUM_BLOCK));
    for (size_t first = SUM_BLOCK; first < terms; first += SUM_BLOCK)
        total += sum_contiguous(x + first, MIN(terms - first, SUM_BLOCK));
    return total;
}

/* Adds terms to the strands of some columns. Each strand stays in registers for many terms. */
INLINE void add_to_strands(const float *x, size_t terms, size_t stride, const size_t width,
                           double strands[STRANDS][COLUMNS_AT_ONCE])
{
    for (size_t s = 0; s < STRANDS; s++) {
        double strand[COLUMNS_AT_ONCE];
        for (size_t j = 0; j < width; j++)
            strand[j] = strands[s][j];
        for (size_t i = s; i < terms; i += STRANDS)
            for (size_t j = 0; j < width; j++)
                strand[j] += x[i * stride + j];
        for (size_t j = 0; j < width; j++)
            strands[s][j] = strand[j];
    }
}

/* totals[j] = the sum over i of x[i * stride + j], for at most 256 columns */
static void sum_columns(const float *x, size_t terms, size_t stride, size_t columns, double *totals)
{
    enum { TERMS_AT_ONCE = 8 * STRANDS };
    if (stride == 1) {
        *totals = sum_contiguous(x, terms);
        return;
    }
    double strands[256 / COLUMNS_AT_ONCE][STRANDS][COLUMNS_AT_ONCE];
    memset(strands, 0, ceil_div(columns, COLUMNS_AT_ONCE) * sizeof strands[0]);
    for (size_t top = 0, tally = 0; top < terms; top += TERMS_AT_ONCE) {
        const size_t count = MIN(TERMS_AT_ONCE, terms - top);
        if (interrupted_after(&tally, count * columns))
            break;
        for (size_t left = 0; left < columns; left += COLUMNS_AT_ONCE) {
            const float *corner = x + top * stride + left;
            double(*own)[COLUMNS_AT_ONCE] = strands[left / COLUMNS_AT_ONCE];
            if (columns - left >= COLUMNS_AT_ONCE)
                add_to_strands(corner, count, stride, COLUMNS_AT_ONCE, own);
            else
                add_to_strands(corner, count, stride, columns - left, own);
        }
    }
    for (size_t left = 0; left < columns; left += COLUMNS_AT_ONCE)
        for (size_t j = 0; j < MIN(COLUMNS_AT_ONCE, columns - left); j++) {
            double total = 0;
            UNROLL for (int s = 0; s < STRANDS; s++)
                total += strands[left / COLUMNS_AT_ONCE][s][j];
            totals[left + j] = total;
        }
}

/* The largest or least of each column. NaN passes through, and a zero result is +0. */
static void column_extremes(const float *x, size_t terms, size_t stride, size_t columns, bool least,
                            float *y)
{
    const uint32_t flip = least ? SIGN_BIT : 0;
    const size_t whole = stride == 1 ? terms / LANES * LANES : 0; /* taken a vector at a time */
    for (size_t j = 0, tally = 0; j < columns; j += LANES) {
        vec peak = splat(-__builtin_inff());
        for (size_t i = 0; i < whole && !interrupted_after(&tally, LANES); i += LANES)
            peak = larger((vec)((bits)load(x + i) ^ flip), peak);
        for (int lane = 1; whole && lane < LANES; lane++)
            peak[0] = peak[lane] > peak[0] || peak[lane] != peak[lane] ? peak[lane] : peak[0];
        for (size_t i = whole; i < terms && !interrupted_after(&tally, LANES); i++)
            peak = larger((vec)((bits)load_first(x + i * stride + j, columns - j) ^ flip), peak);
        store_first(y + j, (vec)((bits)peak ^ flip) + 0.0f, columns - j);
    }
}

/* A NaN in the row is skipped here, and still spreads through the sum. */
INLINE float largest(const float *x, size_t count)
{
    vec peaks = splat(-__builtin_inff());
    const size_t whole = count / LANES * LANES;
    EACH_SPAN(first, last, whole)
        for (size_t i = first; i < last; i += LANES)
            peaks = choose((bits)(load(x + i) > peaks), load(x + i), peaks);
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++)
        peak = MAX(peaks[lane], peak);
    for (size_t i = whole; i < count; i++)
        peak = MAX(x[i], peak);
    return peak + 0.0f; /* which of two zeros won depends on the number of lanes */
}

static void softmax_row(const float *x, float *y, size_t count, bool logarithm)
{
    float peak = largest(x, count);
    EACH_SPAN(first, last, count)
        for (size_t i = first; i < last; i += LANES)
            store_first(y + i, vec_exp(load_first(x + i, count - i) - peak), count - i);
    double total = sum_contiguous(y, count);
    if (logarithm) {
        float offset = (float)wide_log(total);
        EACH_SPAN(first, last, count)
            for (size_t i = first; i < last; i++)
                y[i] = (x[i] - peak) - offset;
    } else {
        EACH_SPAN(first, last, count)
            for (size_t i = first; i < last; i++)
                y[i] /= (float)total;
    }
}
