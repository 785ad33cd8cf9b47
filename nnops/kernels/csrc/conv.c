/* Convolution and its transpose, on images with channels last.
 *
 * Frozen: a convolution is the product of each window, flattened with zeros for its padding, and
 * the kernel. Each thread flattens a few windows at a time, so its scratch is small.
 */
#include "kernel.h"

enum {
    WINDOWS_AT_ONCE = 96,
    CACHED_MAP = 1 << 17, /* the most floats of a feature map that is pooled as soon as it is made */
};

typedef struct {
    Windows shape;
    const float *from, *packed;
    float *to, *scratch;
    size_t stride; /* of a flattened window in the scratch */
    Finish finish;
    size_t tasks; /* of a convolution, each with at most WINDOWS_AT_ONCE */
} Job;

INLINE size_t window_size(const Windows *w) { return w->y.taps * w->x.taps * w->channels; }

static bool allocate_scratch(Job *job, int threads)
{
    job->stride = padded_stride(window_size(&job->shape) + PANEL);
    job->scratch = allocate_floats((size_t)threads * WINDOWS_AT_ONCE * job->stride);
    return job->scratch != NULL;
}

static int threads_for(const Windows *w, int threads)
{
    return useful_threads(threads, (double)window_count(w) * window_size(w) * MAX(w->filters, PANEL));
}

/* Flattens the windows [left, right) of one row of windows, in the order of their taps. */
static void flatten_windows(const Windows *w, const float *image, size_t row, size_t left,
                            size_t right, float *flat, size_t stride)
{
    const Axis *x = &w->x;
    const size_t channels = w->channels, step = x->stride * channels;
    for (size_t i = 0, tally = 0; i < w->y.taps; i++) {
        size_t y = pixel(&w->y, row, i);
        /* Neighbouring taps are copied together, unless some window has one in the padding. */
        bool whole = x->dilation == 1 && pixel(x, left, 0) < x->pixels &&
                     pixel(x, right - 1, x->taps - 1) < x->pixels;
        for (size_t j = 0, taps = whole ? x->taps : 1; j < x->taps; j += taps) {
            float *to = flat + (i * x->taps + j) * channels;
            size_t first = y < w->y.pixels ? left : right, last = right, run = taps * channels;
            if (interrupted_after(&tally, run * (right - left)))
                return;
            while (first < last && pixel(x, first, j) >= x->pixels)
                first++;
            while (first < last && pixel(x, last - 1, j) >= x->pixels)
                last--;
            for (size_t window = left; window < first; window++)
                memset(to + (window - left) * stride, 0, run * sizeof(float));
            if (first < last)
                isa->copy_runs(image + (y * x->pixels + pixel(x, first, j)) * channels, step,
                               to + (first - left) * stride, stride, last - first, run);
            for (size_t window = last; window < right; window++)
                memset(to + (window - left) * stride, 0, run * sizeof(float));
        }
    }
}

/* Flattens `count` windows from the batch's window number `first` on. */
static void flatten(const Job *job, size_t first, size_t count, float *flat)
{
    const Windows *w = &job->shape;
    for (size_t done = 0, tally = 0; done < count;) {
        size_t row = (first + done) / w->x.windows, left = (first + done) % w->x.windows;
        size_t right = MIN(w->x.windows, left + count - done);
        flatten_windows(w, job->from + row / w->y.windows * image_size(w), row % w->y.windows, left,
                        right, flat + done * job->stride, job->stride);
        done += right - left;
        if (interrupted_after(&tally, (right - left) * job->stride))
            return;
    }
}

/* Whether each window is one pixel and each pixel a window, so that the image is flat already. */
static bool is_pointwise(const Windows *w)
{
    return w->y.taps * w->x.taps * w->y.stride * w->x.stride == 1 && !(w->y.pad | w->x.pad) &&
           w->y.pixels == w->y.windows && w->x.pixels == w->x.windows;
}

static void conv_task(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Windows *w = &job->shape;
    const size_t first = even_cut(window_count(w), ROW_UNIT, job->tasks, index);
    const size_t count = even_cut(window_count(w), ROW_UNIT, job->tasks, index + 1) - first;
    float *flat = job->scratch + (size_t)worker * WINDOWS_AT_ONCE * job->stride;
    flatten(job, first, count, flat);
    Product p = {.a = flat, .a_stride = job->stride, .packed = job->packed,
                 .c = job->to + first * w->filters, .c_stride = w->filters,
                 .rows = count, .depth = window_size(w), .columns = w->filters};
    isa->multiply(&p);
    isa->finish(&job->finish, p.c, p.rows, p.columns, p.c_stride);
}

bool conv(const Windows *w, const float *image, const float *packed, float *features, Finish finish,
          int threads)
{
    if (!w->filters)
        return true;
    if (is_pointwise(w)) {
        Matrix pixels = {image, window_count(w), w->channels, w->channels};
        matmul(pixels, packed, features, w->filters, finish, threads);
        return true;
    }
    Job job = {.shape = *w, .from = image, .packed = packed, .to = features, .finish = finish};
    threads = threads_for(w, threads);
    job.tasks = MIN(round_up(ceil_div(window_count(w), WINDOWS_AT_ONCE), threads),
                    ceil_div(window_count(w), ROW_UNIT));
    threads = (int)MIN((size_t)threads, job.tasks);
    if (!allocate_scratch(&job, threads))
        return false;
    parallel(threads, job.tasks, conv_task, &job);
    free_aligned(job.scratch);
    return true;
}

typedef struct {
    Job conv; /* of a single image */
    Windows pooling;
    bool average;
    float *maps; /* a feature map for each thread */
} PooledJob;

static void conv_pool_task(void *context, size_t index, int worker)
{
    const PooledJob *both = context;
    const Windows *p = &both->pooling;
    Job job = both->conv;
    float *pooled = job.to + index * p->y.windows * p->x.windows * p->channels;
    job.from += index * image_size(&job.shape);
    job.to = both->maps + worker * round_up(image_size(p), PANEL);
    job.tasks = ceil_div(window_count(&job.shape), WINDOWS_AT_ONCE);
    for (size_t task = 0; task < job.tasks; task++) {
        if (interrupted())
            return;
        conv_task(&job, task, worker);
    }
    pool(p, job.to, pooled, both->average, 1);
}

bool conv_pool(const Windows *w, const float *image, const float *packed, Finish finish,
               const Windows *pooling, bool average, float *pooled, int threads)
{
    if (!pooling->y.windows || !pooling->x.windows || !w->filters)
        return true;
    if (w->batch < 4 * (size_t)threads || image_size(pooling) > CACHED_MAP) {
        float *features = allocate_floats(w->batch * image_size(pooling));
        bool done = features && conv(w, image, packed, features, finish, threads);
        if (done)
            pool(pooling, features, pooled, average, threads);
        free_aligned(features);
        return done;
    }
    PooledJob both = {.conv = {.shape = *w, .from = image, .packed = packed, .to = pooled,
                               .finish = finish},
                      .pooling = *pooling, .average = average};
    both.conv.shape.batch = both.pooling.batch = 1;
    threads = (int)MIN((size_t)threads_for(w, threads), w->batch);
    both.maps = allocate_floats(threads * round_up(image_size(pooling), PANEL));
    bool allocated = both.maps && allocate_scratch(&both.conv, threads);
    if (allocated)
        parallel(threads, w->batch, conv_pool_task, &both);
    free_aligned(both.maps);
    free_aligned(both.conv.scratch);
    return allocated;
}

static void add_window(const Windows *w, const float *flat, size_t window, float *image)
{
    const Axis *x = &w->x;
    const size_t row = window / x->windows, column = window % x->windows, channels = w->channels;
    size_t first = 0, last = x->taps;
    while (first < last && pixel(x, column, first) >= x->pixels)
        first++;
    while (first < last && pixel(x, column, last - 1) >= x->pixels)
        last--;
    const size_t together = x->dilation == 1 ? last - first : 1;
    for (size_t i = 0; first < last && i < w->y.taps; i++) {
        const size_t y = pixel(&w->y, row, i);
        if (y < w->y.pixels)
            isa->add_runs(flat + (i * x->taps + first) * channels, channels,
                          image + (y * x->pixels + pixel(x, column, first)) * channels,
                          x->dilation * channels, x->dilation == 1 ? 1 : last - first,
                          together * channels);
    }
}

/* Frozen: each pixel starts at zero and receives its windows' shares in the windows' order. */
static void conv_transpose_task(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Windows *w = &job->shape;
    size_t windows = w->y.windows * w->x.windows;
    float *flat = job->scratch + (size_t)worker * WINDOWS_AT_ONCE * job->stride;
    float *image = job->to + index * image_size(w);
    clear(image, image_size(w));
    for (size_t first = 0; first < windows && !interrupted(); first += WINDOWS_AT_ONCE) {
        Product p = {.a = job->from + (index * windows + first) * w->filters,
                     .a_stride = w->filters, .packed = job->packed,
                     .c = flat, .c_stride = job->stride,
                     .rows = MIN(WINDOWS_AT_ONCE, windows - first), .depth = w->filters,
                     .columns = window_size(w)};
        isa->multiply(&p);
        for (size_t i = 0, tally = 0; i < p.rows && !interrupted_after(&tally, p.columns); i++)
            add_window(w, flat + i * job->stride, first + i, image);
    }
}

bool conv_transpose(const Windows *w, const float *features, const float *packed, float *image,
                    int threads)
{
    if (!image_size(w))
        return true;
    Job job = {.shape = *w, .from = features, .packed = packed, .to = image};
    threads = (int)MIN((size_t)threads_for(w, threads), w->batch);
    if (!allocate_scratch(&job, threads))
        return false;
    parallel(threads, w->batch, conv_transpose_task, &job);
    free_aligned(job.scratch);
    return true;
}

typedef struct {
    Job job;
    const float *dy;
} Gradient;

static void multiply_windows(const void *context, size_t first, size_t count, float *scratch,
                             float *result)
{
    const Gradient *g = context;
    const Windows *w = &g->job.shape;
    float *packed = scratch + SUM_BLOCK * g->job.stride;
    flatten(&g->job, first, count, scratch);
    pack(g->dy + first * w->filters, w->filters, count, w->filters, packed);
    isa->multiply_transposed(&(Product){.a = scratch, .a_stride = g->job.stride, .packed = packed,
                                        .c = result, .c_stride = w->filters,
                                        .rows = window_size(w), .depth = count,
                                        .columns = w->filters});
}

/* A product whose terms are the windows. */
bool conv_kernel_gradient(const Windows *w, const float *image, const float *dy, float *gradient,
                          int threads)
{
    const Gradient g = {{.shape = *w, .from = image, .stride = padded_stride(window_size(w) + PANEL)}, dy};
    const DeepProduct product = {
        .block = multiply_windows, .context = &g, .depth = window_count(w),
        .c = gradient, .size = window_size(w) * w->filters,
        .scratch_size = SUM_BLOCK * g.job.stride + packed_size(SUM_BLOCK, w->filters)};
    return multiply_by_blocks(&product, threads_for(w, threads));
}
