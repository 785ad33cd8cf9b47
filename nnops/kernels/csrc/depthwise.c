/* The convolution with a group for each channel, and its gradients. The kernel is [h, w, channels].
 *
 * Each result is a dot product for every channel, whose terms are pairs of pixels. Frozen: the
 * forward pass has the bits of a convolution of each channel by itself.
 */
#include "kernel.h"

/* A dot product that takes its terms one by one. */
typedef struct {
    const float *a[SUM_BLOCK], *b[SUM_BLOCK];
    size_t count, channels;
    float *y;
    bool has_blocks;
} Dot;

INLINE void start(Dot *dot, float *y, size_t channels)
{
    dot->y = y;
    dot->channels = channels;
    dot->count = dot->has_blocks = 0;
}

INLINE void end_block(Dot *dot)
{
    isa->dot_channels(dot->a, dot->b, dot->count, dot->channels, dot->has_blocks, dot->y);
    dot->has_blocks = true;
    dot->count = 0;
}

INLINE void add_term(Dot *dot, const float *a, const float *b)
{
    if (dot->count == SUM_BLOCK)
        end_block(dot);
    dot->a[dot->count] = a;
    dot->b[dot->count++] = b;
}

typedef struct {
    const Windows *shape;
    const float *from, *factors, *zeros;
    float *to;
    Finish finish;
} Job;

INLINE size_t taps_of(const Windows *w) { return w->y.taps * w->x.taps; }

/* The channels of a pixel, or zeros for one in the padding. */
INLINE const float *or_zeros(const Job *job, const Windows *w, size_t image, size_t y, size_t x)
{
    const bool is_real = y < w->y.pixels && x < w->x.pixels;
    return is_real ? job->from + ((image * w->y.pixels + y) * w->x.pixels + x) * w->channels
                   : job->zeros;
}

static int threads_for(const Windows *w, int threads)
{
    return useful_threads(threads, 4.0 * window_count(w) * taps_of(w) * MAX(w->channels, PANEL));
}

static void convolve_row(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Windows w = *job->shape;
    const size_t image = index / w.y.windows, row = index % w.y.windows;
    float *features = job->to + index * w.x.windows * w.channels;
    Dot dot;
    for (size_t column = 0, tally = 0; column < w.x.windows; column++) {
        if (interrupted_after(&tally, taps_of(&w) * w.channels))
            return;
        start(&dot, features + column * w.channels, w.channels);
        for (size_t i = 0; i < w.y.taps; i++)
            for (size_t j = 0; j < w.x.taps; j++)
                add_term(&dot, or_zeros(job, &w, image, pixel(&w.y, row, i), pixel(&w.x, column, j)),
                         job->factors + (i * w.x.taps + j) * w.channels);
        end_block(&dot);
    }
    isa->finish(&job->finish, features, w.x.windows, w.channels, w.channels);
}

bool depthwise(const Windows *w, const float *image, const float *kernel, float *features,
               Finish finish, int threads)
{
    float *zeros = calloc(w->channels, sizeof(float));
    if (zeros && w->x.windows)
        parallel(threads_for(w, threads), w->batch * w->y.windows, convolve_row,
                 &(Job){w, image, kernel, zeros, features, finish});
    free(zeros);
    return zeros != NULL;
}

/* The window that has `tap` on a pixel, or a number past the last if none has. */
INLINE size_t window_over(const Axis *axis, size_t at, size_t tap)
{
    const size_t offset = at + axis->pad - tap * axis->dilation;
    if (axis->stride <= 2) /* spares the usual strides a division */
        return offset & (axis->stride - 1) ? SIZE_MAX : offset >> (axis->stride - 1);
    return (ptrdiff_t)offset < 0 || offset % axis->stride ? SIZE_MAX : offset / axis->stride;
}

/* The terms are the taps that some window has on the pixel, row by row. */
static void gather_row(void *context, size_t index, int worker)
{
    const Job *job = context;
    const Windows w = *job->shape;
    const size_t image = index / w.y.pixels, y = index % w.y.pixels;
    const float *dy = job->from + image * w.y.windows * w.x.windows * w.channels;
    Dot dot;
    for (size_t x = 0, tally = 0; x < w.x.pixels; x++) {
        if (interrupted_after(&tally, taps_of(&w) * w.channels))
            return;
        start(&dot, job->to + (index * w.x.pixels + x) * w.channels, w.channels);
        for (size_t i = 0; i < w.y.taps; i++) {
            const size_t row = window_over(&w.y, y, i);
            for (size_t j = 0; row < w.y.windows && j < w.x.taps; j++) {
                const size_t column = window_over(&w.x, x, j);
                if (column < w.x.windows)
                    add_term(&dot, dy + (row * w.x.windows + column) * w.channels,
                             job->factors + (i * w.x.taps + j) * w.channels);
            }
        }
        end_block(&dot);
    }
}

void depthwise_input_gradient(const Windows *w, const float *dy, const float *kernel, float *image,
                              int threads)
{
    if (w->x.pixels)
        parallel(threads_for(w, threads), w->batch * w->y.pixels, gather_row,
                 &(Job){w, dy, kernel, .to = image});
}

static void multiply_windows(const void *context, size_t first, size_t count, float *scratch,
                             float *result)
{
    const Job *job = context;
    const Windows w = *job->shape;
    Dot dot;
    for (size_t tap = 0; tap < taps_of(&w) && !interrupted(); tap++) {
        const size_t i = tap / w.x.taps, j = tap % w.x.taps, rows = first / w.x.windows;
        size_t image = rows / w.y.windows, row = rows % w.y.windows, column = first % w.x.windows;
        start(&dot, result + tap * w.channels, w.channels);
        for (size_t window = first; window < first + count; window++) {
            add_term(&dot, or_zeros(job, &w, image, pixel(&w.y, row, i), pixel(&w.x, column, j)),
                     job->factors + window * w.channels);
            if (++column == w.x.windows) {
                column = 0;
                row = row + 1 == w.y.windows ? 0 : row + 1;
                image += !row;
            }
        }
        end_block(&dot);
    }
}

/* The terms are the windows, as for any convolution. */
bool depthwise_kernel_gradient(const Windows *w, const float *image, const float *dy,
                               float *gradient, int threads)
{
    float *zeros = calloc(w->channels, sizeof(float));
    const DeepProduct product = {multiply_windows, &(Job){w, image, dy, zeros}, gradient,
                                 window_count(w), taps_of(w) * w->channels};
    const bool is_done = zeros && multiply_by_blocks(&product, threads_for(w, threads));
    free(zeros);
    return is_done;
}
