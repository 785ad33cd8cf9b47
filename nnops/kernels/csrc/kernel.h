/* What the kernel's files share. Only module.c, call.c and plan.c know about Python.
 *
 * The bits of every forward result are frozen (docs/arithmetic.md). Tiling, threading and the
 * instruction set may change freely, because none of them changes the order of any sum.
 */
#ifndef NNOPS_KERNEL_H
#define NNOPS_KERNEL_H

#include <float.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "The kernel needs strict IEEE arithmetic: no fast-math and no excess precision"
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    PANEL = 16,      /* columns in a panel of a packed matrix: one cache line */
    SUM_BLOCK = 256, /* frozen: terms in one chain of fused multiply-adds */
    STRANDS = 8,     /* frozen: interleaved partial sums in a reduction */
    MAX_RANK = 34,
    MAX_OPERANDS = 64,
};

INLINE size_t ceil_div(size_t n, size_t d) { return (n + d - 1) / d; }
INLINE size_t round_up(size_t n, size_t d) { return ceil_div(n, d) * d; }

/* Where a `part` starts, if `total` items are cut into nearly equal `parts` of whole `unit`s. */
INLINE size_t even_cut(size_t total, size_t unit, size_t parts, size_t part)
{
    return MIN(total, (size_t)((unsigned __int128)ceil_div(total, unit) * part / parts) * unit);
}

#include "vector/integers.h"

/* A row stride of an odd number of cache lines, so that rows do not compete for cache sets. */
INLINE size_t padded_stride(size_t width) { return (ceil_div(width, PANEL) | 1) * PANEL; }

/* NULL if there is no room. Release it with free_aligned(). */
INLINE float *allocate_floats(size_t count)
{
    return count > SIZE_MAX / 8 ? NULL : allocate_aligned(count * sizeof(float));
}

/* ---- interrupts.c ----
 *
 * Once a call is interrupted its results are thrown away, so code may skip any of its work, but
 * must still free its memory. `parallel` and the product look for themselves. So only a loop that
 * can run for milliseconds within one task, or that repeats until its tasks are done, has to.
 */

typedef struct Watch {
    bool (*should_stop)(void *context); /* asked on the thread that started the watch */
    void *context;
    int64_t interval_ns;
    _Atomic int64_t due;
    atomic_bool stopped;
    struct Watch *outer; /* `should_stop` may make a call of its own */
} Watch;

void start_watch(Watch *);
void end_watch(const Watch *);
/* Lets the rest of this thread's call run to its end. False if it has been interrupted already. */
bool finish_watching(void);

/* The first gives this thread's watch or NULL, and the second puts a worker under it. */
Watch *current_watch(void);
void follow_watch(Watch *);

__attribute__((cold)) bool interrupted(void);

/* The floats or multiply-adds that take long enough to hide the cost of `interrupted`. */
enum { WORK_PER_LOOK = 1 << 15 };

/* For a loop with short turns. `tally` starts at 0, and `work` is that of one turn. */
INLINE bool interrupted_after(size_t *tally, size_t work)
{
    if (__builtin_expect((*tally += work) < WORK_PER_LOOK, 1))
        return false;
    if (interrupted())
        return true;
    *tally = 0;
    return false;
}

/* For a loop that must stay vectorised: cuts 0..count-1 into spans, and looks between them. */
#define EACH_SPAN(first, last, count)                                                      \
    for (size_t first = 0, last = MIN(count, WORK_PER_LOOK); first < last;                 \
         first = last, last = last == (count) || interrupted() ? last                      \
                                                               : MIN(count, last + WORK_PER_LOOK))

/* Fills with zeros, unless it is interrupted. */
void clear(float *x, size_t count);

/* ---- threads.c ---- */

typedef void (*Task)(void *context, size_t index, int worker);

/* Runs tasks 0..count-1 in the caller's floating-point mode, skipping the rest if the call is
 * interrupted. `worker` is below `threads`. */
void parallel(int threads, size_t count, Task task, void *context);

/* How many of `threads` are worth waking for `work`, counted in multiply-adds. */
int useful_threads(int threads, double work);

/* ---- layout.c ---- */

/* The sizes that some arrays share, and the strides of each, in elements. */
typedef struct {
    size_t rank, operands, sizes[MAX_RANK];
    ptrdiff_t strides[MAX_OPERANDS][MAX_RANK];
} Layout;

/* Drops axes of size 1 and merges those that can be, leaving at least one. Returns the number of
 * rows: the product of all sizes but the last, or 0 if an axis that was not kept is empty. */
size_t simplify(Layout *, bool keep_last);

INLINE ptrdiff_t row_offset(const Layout *layout, size_t operand, size_t row)
{
    ptrdiff_t offset = 0;
    for (size_t axis = layout->rank - 1; axis-- > 1; row /= layout->sizes[axis])
        offset += (ptrdiff_t)(row % layout->sizes[axis]) * layout->strides[operand][axis];
    return offset + (ptrdiff_t)row * layout->strides[operand][0];
}

/* The layout's operands are `to` and `from`, whose elements have so many bytes. */
void copy(Layout *, void *to, const void *from, size_t bytes, int threads);

/* ---- pack.c ---- */

/* Its rows are `stride` apart; or if it is transposed, its columns are. */
typedef struct {
    const float *at;
    size_t rows, columns, stride;
    bool is_transposed;
} Matrix;

/* A packed [depth, columns] matrix is laid out as [panel][depth][PANEL], padded with zeros. */
INLINE size_t packed_size(size_t depth, size_t columns) { return depth * round_up(columns, PANEL); }

/* to[j * to_stride + i] = rows[i][j] */
void transpose(const float *const *rows, size_t count, size_t width, float *to, size_t to_stride);
void pack(const float *from, size_t stride, size_t depth, size_t columns, float *packed);
void pack_matrix(Matrix, float *packed, int threads);

/* ---- isa_*.c: the code that is compiled once for each instruction set ---- */

enum { ROW_UNIT = 6 }; /* a product is quickest on a multiple of so many rows */

/* c[rows, columns] = start + a[rows, depth] b. `start` may be NULL, `c`, or one row (stride 0). */
typedef struct {
    const float *a, *packed, *start;
    float *c;
    size_t rows, depth, columns;
    size_t a_stride, start_stride, c_stride;
} Product;

/* What follows a product while it is still in cache: c = relu(c + bias), each part optional. */
typedef struct {
    const float *bias;
    bool relu;
} Finish;

/* A rectangle of pixels that starts `offset` floats into a batch of images. */
typedef struct {
    size_t offset, height, width, channels, row_stride;
} Patch;

INLINE size_t patch_size(const Patch *p) { return p->height * p->width * p->channels; }

typedef enum { RNN_RELU, RNN_TANH, LSTM, GRU } Mode;

/* One time step for some units of some rows. See rnn.h for the order of `a`, `q` and `saved`. */
typedef struct {
    Mode mode;
    size_t rows, units;
    const float *a, *q, *h_before;
    float *h, *c, *saved;
    size_t gate_stride, state_stride, saved_stride;
} Cell;

/* One row's step, backwards: `dh` and `dc` are updated, `da` and `dq` are [gates, units]. */
typedef struct {
    Mode mode;
    size_t units;
    const float *saved, *dy;
    float *dh, *dc, *da, *dq;
} CellGradient;

struct Tiles;

typedef struct {
    const char *name;
    void (*multiply)(const Product *);
    void (*multiply_transposed)(const Product *); /* `a` is [depth, rows] */
    void (*finish)(const Finish *, float *c, size_t rows, size_t columns, size_t stride);
    bool (*run_tiles)(const struct Tiles *, size_t first, size_t last, char *scratch);
    void (*canonicalize)(float *x, size_t count);
    void (*sum)(const float *x, size_t terms, size_t stride, size_t columns, double *totals);
    void (*extremes)(const float *x, size_t terms, size_t stride, size_t columns, bool least,
                     float *y);
    void (*add_runs)(const float *from, size_t from_stride, float *to, size_t to_stride,
                     size_t count, size_t run);
    void (*copy_runs)(const float *from, size_t from_stride, float *to, size_t to_stride,
                      size_t count, size_t run);
    void (*dot_channels)(const float *const *a, const float *const *b, size_t terms,
                         size_t channels, bool adds, float *y);
    void (*pool_patch)(const Patch *, const float *x, bool average, float *y);
    void (*unpool_patch)(const Patch *, const float *x, const float *peaks, const float *dy,
                         float *dx);
    void (*cell)(const Cell *);
    void (*cell_gradient)(const CellGradient *);
} Isa;

extern const Isa isa_generic, isa_avx2, isa_avx512;

/* ---- dispatch.c ---- */

extern const Isa *isa;

/* Selects the best instruction set of this CPU up to `cap`. False if `cap` names none. */
bool select_isa(const char *cap);

/* ---- The kernels. A result of false means out of memory. ---- */

void matmul(Matrix a, const float *packed, float *c, size_t columns, Finish, int threads);
/* `batch` has the strides of `a` and `b` along the leading axes, and then one axis of size 1. */
bool batched_matmul(Layout *batch, Matrix a, Matrix b, float *c, int threads);

/* A product with many terms and few outputs, as a weight's gradient has. `block` gives all `size`
 * outputs for the terms [first, first + count). */
typedef struct {
    void (*block)(const void *context, size_t first, size_t count, float *scratch, float *result);
    const void *context;
    float *c;
    size_t depth, size, scratch_size;
} DeepProduct;

bool multiply_by_blocks(const DeepProduct *, int threads);

void canonicalize_nans(float *x, size_t count, int threads);

#define EACH_REDUCTION(X) X(sum) X(blocked_sum) X(max) X(min) X(argmax) X(cumsum) X(reverse_cumsum)
#define AS_REDUCTION(name) REDUCE_##name,
enum { EACH_REDUCTION(AS_REDUCTION) REDUCTIONS };

/* Along the middle axis of x[outer, terms, inner], which holds float32 or int64. */
typedef struct {
    int kind;
    bool on_integers;
    const void *x;
    void *y;
    size_t outer, terms, inner;
} Reduction;

bool reduce(const Reduction *, int threads);

/* table[outer, size, width] and chosen[outer, count, width], where the width is in bytes. */
typedef struct {
    void *table, *chosen;
    const int64_t *indices;
    size_t outer, size, count, width;
} Lookup;

void take(const Lookup *, int threads);
void scatter_add(const Lookup *, int threads);
void scatter_add_integers(const Lookup *); /* of int64 */

/* y[rows, count] gets the first positions of each sorted row of x[rows, terms], float32 or int64. */
typedef struct {
    int64_t *y;
    const void *x;
    bool on_integers, descending;
    size_t rows, terms, count;
} Sorting;

bool argsort(const Sorting *, int threads);

void draw_uniform(const uint64_t *key, float *y, size_t count, int threads);

/* Along one axis, tap k of window p covers pixel `p * stride + k * dilation - pad`. */
typedef struct {
    size_t pixels, windows, taps, stride, dilation, pad;
} Axis;

/* The pixel under a tap. One in the padding wraps around, to beyond `axis->pixels`. */
INLINE size_t pixel(const Axis *axis, size_t window, size_t tap)
{
    return window * axis->stride + tap * axis->dilation - axis->pad;
}

/* An image [batch, y.pixels, x.pixels, channels] and its [batch, y.windows, x.windows, filters]. */
typedef struct {
    size_t batch, channels, filters;
    Axis y, x;
} Windows;

INLINE size_t window_count(const Windows *w) { return w->batch * w->y.windows * w->x.windows; }
INLINE size_t image_size(const Windows *w) { return w->y.pixels * w->x.pixels * w->channels; }

bool conv(const Windows *, const float *image, const float *packed, float *features, Finish finish,
          int threads);
bool conv_transpose(const Windows *, const float *features, const float *packed, float *image,
                    int threads);
void pool(const Windows *, const float *image, float *features, bool average, int threads);
/* `conv` and then `pool`, an image at a time, so that a small feature map stays in cache. */
bool conv_pool(const Windows *, const float *image, const float *packed, Finish finish,
               const Windows *pooling, bool average, float *pooled, int threads);
bool conv_kernel_gradient(const Windows *, const float *image, const float *dy, float *gradient,
                          int threads);
bool depthwise(const Windows *, const float *image, const float *kernel, float *features, Finish,
               int threads);
void depthwise_input_gradient(const Windows *, const float *dy, const float *kernel, float *image,
                              int threads);
bool depthwise_kernel_gradient(const Windows *, const float *image, const float *dy,
                               float *gradient, int threads);
/* Of a maximum; or with no `peaks`, of an average. */
void pool_gradient(const Windows *, const float *image, const float *peaks, const float *dy,
                   float *dx, int threads);

#endif
