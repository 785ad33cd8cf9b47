/* Arrays of any strides: simplifying their axes, and copying between them. */
#include "kernel.h"

size_t simplify(Layout *layout, bool keep_last)
{
    size_t rank = 0, rows = 1;
    for (size_t axis = 0; axis < layout->rank; axis++) {
        const size_t size = layout->sizes[axis];
        const bool is_kept = keep_last && axis == layout->rank - 1;
        bool continues = rank && !is_kept;
        if (size == 1 && !is_kept)
            continue;
        if (!size && !is_kept)
            rows = 0;
        for (size_t i = 0; continues && i < layout->operands; i++)
            continues = layout->strides[i][rank - 1] == layout->strides[i][axis] * (ptrdiff_t)size;
        rank += !continues;
        layout->sizes[rank - 1] = continues ? layout->sizes[rank - 1] * size : size;
        for (size_t i = 0; i < layout->operands; i++)
            layout->strides[i][rank - 1] = layout->strides[i][axis];
    }
    if (!rank) {
        layout->sizes[rank++] = 1;
        for (size_t i = 0; i < layout->operands; i++)
            layout->strides[i][0] = 1;
    }
    layout->rank = rank;
    for (size_t axis = 0; axis + 1 < rank; axis++)
        rows *= layout->sizes[axis];
    return rows;
}

enum { TO, FROM, SPAN_BYTES = 1 << 15 };

/* A task is some rows, or part of one. */
typedef struct {
    const Layout *layout;
    char *to;
    const char *from;
    size_t bytes, rows, height, width, across;
} Copy;

INLINE void copy_elements(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step,
                          size_t count, const size_t bytes)
{
    if (to_step == 1 && from_step == 1) {
        memcpy(to, from, count * bytes);
    } else if (to_step == 1 && !from_step) {
        char value[8];
        memcpy(value, from, bytes);
        for (size_t i = 0; i < count; i++)
            memcpy(to + i * bytes, value, bytes);
    } else {
        for (size_t i = 0; i < count; i++, to += to_step * bytes, from += from_step * bytes)
            memcpy(to, from, bytes);
    }
}

static void copy_task(void *context, size_t index, int worker)
{
    const Copy *c = context;
    const Layout *layout = c->layout;
    const size_t last = layout->rank - 1, run = last ? layout->sizes[last - 1] : 1;
    const size_t top = index / c->across * c->height, left = index % c->across * c->width;
    const size_t count = MIN(c->width, layout->sizes[last] - left);
    const ptrdiff_t to_step = layout->strides[TO][last], from_step = layout->strides[FROM][last];
    const ptrdiff_t bytes = c->bytes;
    ptrdiff_t to = 0, from = 0;
    for (size_t row = top, until = 0; row < MIN(top + c->height, c->rows); row++, until--) {
        if (until) {
            to += layout->strides[TO][last - 1];
            from += layout->strides[FROM][last - 1];
        } else {
            to = row_offset(layout, TO, row) + (ptrdiff_t)left * to_step;
            from = row_offset(layout, FROM, row) + (ptrdiff_t)left * from_step;
            until = run - row % run;
        }
#define COPY(size) copy_elements(c->to + to * bytes, to_step, c->from + from * bytes, from_step, count, size)
        bytes == 4 ? COPY(4) : bytes == 8 ? COPY(8) : bytes == 2 ? COPY(2) : COPY(1);
#undef COPY
    }
}

void copy(Layout *layout, void *to, const void *from, size_t bytes, int threads)
{
    Copy c = {layout, to, from, bytes, simplify(layout, false)};
    if (!c.rows)
        return;
    const size_t last = layout->rank - 1, columns = layout->sizes[last];
    const ptrdiff_t step = layout->strides[FROM][last];
    /* A transpose goes in blocks, so that each line that is read is used whole. */
    c.width = MIN(columns, last && (step > 1 || step < -1) ? 64 : SPAN_BYTES / bytes);
    c.across = ceil_div(columns, c.width);
    c.height = MAX(1, SPAN_BYTES / bytes / c.width);
    parallel(useful_threads(threads, 2.0 * bytes * c.rows * columns),
             ceil_div(c.rows, c.height) * c.across, copy_task, &c);
}
