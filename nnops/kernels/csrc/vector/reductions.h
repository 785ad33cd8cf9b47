/* Sums and softmax. Frozen: the order of the additions.
 *
 * A sum is kept in float64. Term i joins strand i % STRANDS, and the strands are added in order,
 * whichever axis is summed and wherever it lies in memory.
 */

enum { COLUMNS_AT_ONCE = 64 };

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

/* y[j] = the sum over i of x[i * stride + j] */
static void sum_columns(const float *x, size_t terms, size_t stride, size_t columns, float *y)
{
    if (stride == 1) {
        *y = (float)sum_contiguous(x, terms);
        return;
    }
    for (size_t first = 0; first < columns; first += COLUMNS_AT_ONCE) {
        size_t width = MIN(columns - first, COLUMNS_AT_ONCE);
        double strands[STRANDS][COLUMNS_AT_ONCE] = {{0}};
        for (size_t i = 0, tally = 0; i < terms && !interrupted_after(&tally, width); i++)
            for (size_t j = 0; j < width; j++)
                strands[i % STRANDS][j] += x[i * stride + first + j];
        for (size_t j = 0; j < width; j++) {
            double total = 0;
            UNROLL for (int s = 0; s < STRANDS; s++)
                total += strands[s][j];
            y[first + j] = (float)total;
        }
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
