/* Copies of matrices in the order in which the product reads them. */
#include "kernel.h"

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

INLINE quad low_halves(quad a, quad b) { return (quad){a[0], b[0], a[1], b[1]}; }
INLINE quad high_halves(quad a, quad b) { return (quad){a[2], b[2], a[3], b[3]}; }

INLINE void transpose_four(const float *const *rows, size_t j, float *to, size_t to_stride)
{
    quad a = *(const quad *)(rows[0] + j), b = *(const quad *)(rows[1] + j);
    quad c = *(const quad *)(rows[2] + j), d = *(const quad *)(rows[3] + j);
    *(quad *)to = low_halves(low_halves(a, c), low_halves(b, d));
    *(quad *)(to + to_stride) = high_halves(low_halves(a, c), low_halves(b, d));
    *(quad *)(to + 2 * to_stride) = low_halves(high_halves(a, c), high_halves(b, d));
    *(quad *)(to + 3 * to_stride) = high_halves(high_halves(a, c), high_halves(b, d));
}

void transpose(const float *const *rows, size_t count, size_t width, float *to, size_t to_stride)
{
    size_t whole_rows = count / 4 * 4, whole_width = width / 4 * 4;
    /* A band of PANEL rows fills whole cache lines of the result. */
    for (size_t band = 0; band < whole_rows; band += PANEL)
        EACH_SPAN(first, last, whole_width)
            for (size_t j = first; j < last; j += 4)
                for (size_t i = band; i < MIN(band + PANEL, whole_rows); i += 4)
                    transpose_four(rows + i, j, to + j * to_stride + i, to_stride);
    for (size_t i = 0; i < count; i++)
        EACH_SPAN(first, last, width)
            for (size_t j = MAX(first, i < whole_rows ? whole_width : 0); j < last; j++)
                to[j * to_stride + i] = rows[i][j];
}

/* Packs from[depth, columns], whose rows are `stride` apart. */
void pack(const float *from, size_t stride, size_t depth, size_t columns, float *packed)
{
    size_t whole = columns / PANEL * PANEL, tally = 0;
    for (size_t band = 0; band < depth && !interrupted_after(&tally, 8 * whole); band += 8)
        for (size_t left = 0; left < whole; left += PANEL)
            for (size_t k = band; k < MIN(band + 8, depth); k++)
                memcpy(packed + left * depth + k * PANEL, from + k * stride + left,
                       PANEL * sizeof(float));
    for (size_t k = 0; whole < columns && k < depth && !interrupted_after(&tally, PANEL); k++) {
        float *line = packed + whole * depth + k * PANEL;
        memset(line, 0, PANEL * sizeof(float));
        memcpy(line, from + k * stride + whole, (columns - whole) * sizeof(float));
    }
}

/* Packs the transpose of from[columns, depth], whose rows are `stride` apart. */
static void pack_transposed(const float *from, size_t stride, size_t depth, size_t columns,
                            float *packed)
{
    for (size_t left = 0; left < columns; left += PANEL) {
        size_t count = MIN(PANEL, columns - left);
        const float *rows[PANEL];
        for (size_t i = 0; i < count; i++)
            rows[i] = from + (left + i) * stride;
        if (count < PANEL)
            clear(packed + left * depth, depth * PANEL);
        transpose(rows, count, depth, packed + left * depth, PANEL);
    }
}

typedef struct {
    Matrix matrix;
    float *packed;
    size_t strip; /* columns in one task */
} Packing;

static void pack_strip(void *context, size_t index, int worker)
{
    const Packing *p = context;
    const Matrix *m = &p->matrix;
    const size_t left = index * p->strip, columns = MIN(p->strip, m->columns - left);
    float *packed = p->packed + left * m->rows;
    if (m->is_transposed)
        pack_transposed(m->at + left * m->stride, m->stride, m->rows, columns, packed);
    else
        pack(m->at + left, m->stride, m->rows, columns, packed);
}

void pack_matrix(Matrix m, float *packed, int threads)
{
    if (!m.rows || !m.columns)
        return;
    threads = useful_threads(threads, 8.0 * m.rows * m.columns);
    Packing packing = {m, packed, MIN(8 * PANEL, round_up(ceil_div(m.columns, threads), PANEL))};
    parallel(threads, ceil_div(m.columns, packing.strip), pack_strip, &packing);
}
