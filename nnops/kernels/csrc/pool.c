/* Pooling, and its gradient, on images with channels last. */
#include "kernel.h"

typedef struct {
    const Windows *shape;
    const float *image, *peaks, *dy;
    float *result;
    bool average;
} Job;

/* Returns how many real pixels a window covers, and sets `first` to the first of them. */
INLINE size_t clip(const Axis *axis, size_t window, size_t *first)
{
    size_t start = window * axis->stride, end = axis->pad + axis->pixels;
    size_t low = MIN(MAX(start, axis->pad), end), high = MIN(MAX(start + axis->taps, low), end);
    *first = low - axis->pad;
    return high - low;
}

/* The real pixels of a window. `row` counts rows of windows through the whole batch. */
INLINE Patch patch_of(const Windows *w, size_t row, size_t window)
{
    size_t top, left;
    Patch patch = {.channels = w->channels, .row_stride = w->x.pixels * w->channels};
    patch.height = clip(&w->y, row % w->y.windows, &top);
    patch.width = clip(&w->x, window, &left);
    patch.offset = row / w->y.windows * image_size(w) + top * patch.row_stride + left * w->channels;
    return patch;
}

static int threads_for(const Windows *w, int threads)
{
    return useful_threads(threads, 8.0 * w->batch * image_size(w));
}

static void pool_row(void *context, size_t row, int worker)
{
    const Job *job = context;
    const Windows w = *job->shape;
    for (size_t window = 0, tally = 0; window < w.x.windows; window++) {
        Patch patch = patch_of(&w, row, window);
        if (interrupted_after(&tally, patch_size(&patch)))
            return;
        isa->pool_patch(&patch, job->image, job->average,
                        job->result + (row * w.x.windows + window) * w.channels);
    }
}

void pool(const Windows *w, const float *image, float *features, bool average, int threads)
{
    if (!w->x.windows || !w->channels)
        return;
    Job job = {.shape = w, .image = image, .result = features, .average = average};
    parallel(threads_for(w, threads), w->batch * w->y.windows, pool_row, &job);
}

static void share_out(const Patch *p, const float *dy, float *dx)
{
    for (size_t first = 0; first < p->channels; first += SUM_BLOCK) {
        float shares[SUM_BLOCK];
        const size_t run = MIN(SUM_BLOCK, p->channels - first);
        for (size_t k = 0; k < run; k++)
            shares[k] = dy[first + k] / (float)(p->height * p->width);
        for (size_t i = 0, tally = 0; i < p->height && !interrupted_after(&tally, p->width * run); i++)
            isa->add_runs(shares, 0, dx + p->offset + i * p->row_stride + first, p->channels,
                          p->width, run);
    }
}

/* Windows may overlap, so an image belongs to one thread. */
static void unpool_image(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Windows w = *job->shape;
    size_t tally = 0;
    clear(job->result + index * image_size(&w), image_size(&w));
    for (size_t row = index * w.y.windows; row < (index + 1) * w.y.windows; row++)
        for (size_t window = 0; window < w.x.windows; window++) {
            Patch patch = patch_of(&w, row, window);
            if (interrupted_after(&tally, patch_size(&patch)))
                return;
            size_t at = (row * w.x.windows + window) * w.channels;
            if (job->peaks)
                isa->unpool_patch(&patch, job->image, job->peaks + at, job->dy + at, job->result);
            else
                share_out(&patch, job->dy + at, job->result);
        }
}

void pool_gradient(const Windows *w, const float *image, const float *peaks, const float *dy,
                   float *dx, int threads)
{
    if (!image_size(w))
        return;
    Job job = {.shape = w, .image = image, .peaks = peaks, .dy = dy, .result = dx};
    parallel(threads_for(w, threads), w->batch, unpool_image, &job);
}
