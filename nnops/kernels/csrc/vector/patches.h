/* The inner loops of convolution and pooling. Frozen: a mean adds its pixels row by row. */

/* Copies `count` runs. Each may spoil up to a vector of floats after its end in `to`. */
static void copy_runs(const float *from, size_t from_stride, float *to, size_t to_stride,
                      size_t count, size_t run)
{
    for (size_t i = 0; i < count; i++, from += from_stride, to += to_stride)
        for (size_t j = 0; j < run; j += LANES)
            store(to + j, load_first(from + j, run - j));
}

static void add_runs(const float *from, size_t from_stride, float *to, size_t to_stride,
                     size_t count, size_t run)
{
    for (size_t i = 0; i < count; i++, from += from_stride, to += to_stride) {
        size_t j = 0;
        for (; j + LANES <= run; j += LANES)
            store(to + j, load(to + j) + load(from + j));
        for (; j < run; j++)
            to[j] += from[j];
    }
}

INLINE void dot_vectors(const float *const *a, const float *const *b, size_t terms, size_t first,
                        const int vectors, size_t left, bool adds, float *y)
{
    vec sums[8] = {0};
    for (size_t k = 0; k < terms; k++)
        UNROLL for (int i = 0; i < vectors; i++)
            sums[i] = fused(load_first(a[k] + first + i * LANES, left),
                            load_first(b[k] + first + i * LANES, left), sums[i]);
    UNROLL for (int i = 0; i < vectors; i++) {
        float *to = y + first + i * LANES;
        store_first(to, adds ? load_first(to, left) + sums[i] : sums[i], left);
    }
}

/* One block of a dot product for each channel c: the sum of a[k][c] * b[k][c], as or onto y[c]. */
static void dot_channels(const float *const *a, const float *const *b, size_t terms,
                         size_t channels, bool adds, float *y)
{
    size_t first = 0;
    for (; first + 8 * LANES <= channels; first += 8 * LANES)
        dot_vectors(a, b, terms, first, 8, LANES, adds, y);
    for (; first + 4 * LANES <= channels; first += 4 * LANES)
        dot_vectors(a, b, terms, first, 4, LANES, adds, y);
    for (; first < channels; first += LANES)
        dot_vectors(a, b, terms, first, 1, channels - first, adds, y);
}

/* Runs a statement with `at` set to the place of channel `first` in each pixel of the patch. */
#define EACH_PIXEL(p, first)                                                                  \
    for (size_t i = 0; i < p.height && GOES_ON; i++)                                          \
        for (size_t j = 0, at = p.offset + i * p.row_stride + first; j < p.width && GOES_ON; \
             j++, at += p.channels)

/* Each function is compiled twice, so that the usual small patch pays nothing for this. */
#define GOES_ON !(is_large && interrupted_after(&tally, LANES))

INLINE void pool_pixels(const Patch p, const float *x, bool average, float *y, const bool is_large)
{
    size_t tally = 0;
    for (size_t first = 0; !average && first < p.channels; first += LANES) {
        vec peak = splat(-__builtin_inff());
        EACH_PIXEL(p, first)
            peak = larger(load_first(x + at, p.channels - first), peak);
        store_first(y + first, peak + 0.0f, p.channels - first);
    }
    for (size_t first = 0; average && first < p.channels; first += COLUMNS_AT_ONCE) {
        size_t count = MIN(p.channels - first, COLUMNS_AT_ONCE);
        double totals[COLUMNS_AT_ONCE] = {0};
        EACH_PIXEL(p, first)
            for (size_t k = 0; k < count; k++)
                totals[k] += x[at + k];
        for (size_t k = 0; k < count; k++)
            y[first + k] = (float)(totals[k] / (double)(p.height * p.width));
    }
}

static void pool_patch(const Patch *patch, const float *x, bool average, float *y)
{
    if (patch_size(patch) < WORK_PER_LOOK)
        pool_pixels(*patch, x, average, y, false);
    else
        pool_pixels(*patch, x, average, y, true);
}

/* Adds each channel's `dy` to `dx` at the first pixel that reaches its peak, as TensorFlow does. */
INLINE void unpool_pixels(const Patch p, const float *x, const float *peaks, const float *dy,
                          float *dx, const bool is_large)
{
    size_t tally = 0;
    for (size_t first = 0; first < p.channels; first += LANES) {
        size_t count = p.channels - first;
        vec peak = load_first(peaks + first, count), owed = load_first(dy + first, count);
        EACH_PIXEL(p, first) {
            bits below = (bits)(load_first(x + at, count) < peak);
            store_first(dx + at, load_first(dx + at, count) + choose(below, splat(0), owed), count);
            owed = choose(below, owed, splat(0));
        }
    }
}

static void unpool_patch(const Patch *patch, const float *x, const float *peaks, const float *dy,
                         float *dx)
{
    if (patch_size(patch) < WORK_PER_LOOK)
        unpool_pixels(*patch, x, peaks, dy, dx, false);
    else
        unpool_pixels(*patch, x, peaks, dy, dx, true);
}

#undef EACH_PIXEL
#undef GOES_ON
