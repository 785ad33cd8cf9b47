/* The matrix product on one thread.
 *
 * Frozen: each output is the sum, in order, of `start` and of blocks of SUM_BLOCK terms; a block is
 * one chain of fused multiply-adds from zero. A tile holds many such chains in registers.
 */

enum {
    TILE_ROWS = ROW_UNIT,
    TILE_PANELS = 4,
    GATHERED = 8,       /* floats that hold a tile's rows for one term, if `a` is transposed ... */
    GATHERED_TILES = 8, /* ... and how many tiles are gathered at once */
    PANEL_VECTORS = PANEL / LANES,
    CACHED_DEPTH = 4 * SUM_BLOCK, /* a slab of `a` this deep ... */
    CACHED_FLOATS = 32768,        /* ... and this large stays in the second-level cache */
};

#define FITS(height, panels) ((height) * (panels) * PANEL_VECTORS <= ACCUMULATORS)
#define EACH_SUM UNROLL for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < vectors; j++)

/* Writes out a tile whose last panel is partial. */
static __attribute__((noinline)) void store_edge(const Product *block, const vec *sums, int height,
                                                 int vectors)
{
    for (int i = 0; i < height; i++)
        for (size_t j = 0; j < block->columns; j += LANES) {
            vec value = sums[i * vectors + j / LANES];
            if (block->start)
                value += load_first(block->start + i * block->start_stride + j, block->columns - j);
            store_first(block->c + i * block->c_stride + j, value, block->columns - j);
        }
}

/* What the tiles of a block share. While they work they fetch the next block of the packed matrix,
 * `share` bytes for each term, or that block's first tile would wait for all of it. */
typedef struct {
    size_t panel_stride, share;
    uintptr_t ahead;
} Sweep;

/* Computes the tile at the top of a block that is at most SUM_BLOCK deep, and moves below it.
 * A gathered `a` is laid out as [tile][SUM_BLOCK][GATHERED]. */
INLINE void tile(const int height, const int panels, const bool is_gathered, Product *block,
                 Sweep *sweep)
{
    const int vectors = panels * PANEL_VECTORS;
    const size_t a_stride = is_gathered ? 1 : block->a_stride, a_step = is_gathered ? GATHERED : 1;
    const size_t c_stride = block->c_stride, panel_stride = sweep->panel_stride, share = sweep->share;
    uintptr_t ahead = sweep->ahead;
    const float *a = block->a, *b = block->packed, *start = block->start;
    float *c = block->c;
    if (start == c)
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int j = 0; j < panels; j++)
                __builtin_prefetch(c + i * c_stride + j * PANEL);

    vec sums[TILE_ROWS][TILE_PANELS * PANEL_VECTORS];
    EACH_SUM sums[i][j] = splat(0);
    const float *const end = a + block->depth * a_step;
    _Pragma("GCC unroll 4") for (; a < end; a += a_step, b += PANEL, ahead += share) {
        if (height >= TILE_ROWS - 1) /* a shorter tile has no loads to spare */
            UNROLL for (int j = 0; j < panels; j++)
                __builtin_prefetch((const float *)ahead + j * panel_stride, 0, 2);
#define A(i) splat(a[(i) * a_stride])
#define B(j) load(b + (j) / PANEL_VECTORS * panel_stride + (j) % PANEL_VECTORS * LANES)
        /* The shorter side of the tile is the one that stays in registers. */
        if (height < vectors) {
            UNROLL for (int j = 0; j < vectors; j++)
                UNROLL for (int i = 0; i < height; i++)
                    sums[i][j] = fused(A(i), B(j), sums[i][j]);
        } else {
            EACH_SUM sums[i][j] = fused(A(i), B(j), sums[i][j]);
        }
#undef A
#undef B
    }

    if (block->columns < (size_t)vectors * LANES) {
        vec edge[TILE_ROWS * TILE_PANELS * PANEL_VECTORS];
        EACH_SUM edge[i * vectors + j] = sums[i][j];
        store_edge(block, edge, height, vectors);
    } else if (start) {
        const size_t start_stride = block->start_stride;
        EACH_SUM store(c + i * c_stride + j * LANES,
                       sums[i][j] + load(start + i * start_stride + j * LANES));
    } else {
        EACH_SUM store(c + i * c_stride + j * LANES, sums[i][j]);
    }
    sweep->ahead = ahead;
    block->a += is_gathered ? SUM_BLOCK * GATHERED : height * a_stride;
    block->c += height * block->c_stride;
    if (start)
        block->start += height * block->start_stride;
}

typedef void (*Tile)(Product *block, Sweep *sweep);

#define DEFINE_TILE(height, panels)                                               \
    static void tile_##height##x##panels(Product *block, Sweep *sweep)            \
    {                                                                             \
        if (FITS(height, panels))                                                 \
            tile(height, panels, false, block, sweep);                            \
    }                                                                             \
    static void gathered_##height##x##panels(Product *block, Sweep *sweep)        \
    {                                                                             \
        if (FITS(height, panels))                                                 \
            tile(height, panels, true, block, sweep);                             \
    }
#define DEFINE_HEIGHT(h) DEFINE_TILE(h, 1) DEFINE_TILE(h, 2) DEFINE_TILE(h, 3) DEFINE_TILE(h, 4)
#define WIDTHS(name) {name##x1, name##x2, name##x3, name##x4}
#define HEIGHTS(name) \
    {WIDTHS(name##1), WIDTHS(name##2), WIDTHS(name##3), WIDTHS(name##4), WIDTHS(name##5), WIDTHS(name##6)}

DEFINE_HEIGHT(1)
DEFINE_HEIGHT(2)
DEFINE_HEIGHT(3)
DEFINE_HEIGHT(4)
DEFINE_HEIGHT(5)
DEFINE_HEIGHT(6)

static const Tile TILES[2][TILE_ROWS][TILE_PANELS] = {HEIGHTS(tile_), HEIGHTS(gathered_)};

/* Tiles of nearly equal height, since a short one cannot keep the multipliers busy. */
typedef struct {
    size_t count, height, tall; /* the first `tall` have that height, and the rest one less */
} Tiling;

INLINE Tiling tiling_of(size_t rows)
{
    size_t count = ceil_div(rows, TILE_ROWS), height = ceil_div(rows, count);
    return (Tiling){count, height, rows - (height - 1) * count};
}

/* Rows [top, top + rows) and terms [first, last) of the product. False if it is interrupted. */
INLINE bool multiply_slab(const Product *p, const float *gathered, size_t top, size_t rows,
                          size_t first, size_t last, size_t *tally)
{
    const Tiling t = tiling_of(rows);
    size_t width = PANEL * MIN(TILE_PANELS, ACCUMULATORS / (t.height * PANEL_VECTORS));
    Sweep sweep = {.panel_stride = p->depth * PANEL, .share = ceil_div(sizeof(float[PANEL]), t.count)};
    Product block = *p;
    for (size_t left = 0; left < p->columns; left += width) {
        block.columns = MIN(width, p->columns - left);
        size_t panels = ceil_div(block.columns, PANEL), k = first;
        do {
            block.a = gathered ? gathered : p->a + top * p->a_stride + k;
            block.packed = p->packed + left * p->depth + k * PANEL;
            block.c = p->c + top * p->c_stride + left;
            block.start = k ? block.c : p->start ? p->start + top * p->start_stride + left : NULL;
            block.start_stride = k ? p->c_stride : p->start_stride;
            block.depth = MIN(last - k, SUM_BLOCK);
            if (interrupted_after(tally, rows * block.depth * block.columns))
                return false;
            sweep.ahead = (uintptr_t)(k + SUM_BLOCK < last ? block.packed + SUM_BLOCK * PANEL
                                                           : p->packed + (left + width) * p->depth + first * PANEL);
            for (size_t i = 0; i < t.count; i++)
                TILES[!!gathered][t.height - (i < t.tall ? 1 : 2)][panels - 1](&block, &sweep);
        } while ((k += SUM_BLOCK) < last);
    }
    return true;
}

/* Read where it lies, a transposed `a` would give each term a cache line, often in the same set. */
static void multiply_transposed(const Product *p)
{
    _Alignas(64) float gathered[GATHERED_TILES * SUM_BLOCK * GATHERED];
    const size_t slabs = ceil_div(p->rows, GATHERED_TILES * TILE_ROWS);
    size_t first = 0, tally = 0;
    do {
        const size_t last = MIN(first + SUM_BLOCK, p->depth);
        for (size_t slab = 0, top = 0, rows; top < p->rows; top += rows, slab++) {
            rows = MIN(p->rows - top, round_up(ceil_div(p->rows - top, slabs - slab), TILE_ROWS));
            const Tiling t = tiling_of(rows);
            for (size_t k = first; k < last; k++) {
                const float *terms = p->a + k * p->a_stride;
                float *to = gathered + (k - first) * GATHERED;
                for (size_t row = top; row < top + rows + PANEL; row += PANEL)
                    __builtin_prefetch(terms + 8 * p->a_stride + row);
                for (size_t i = 0, row = top; i < t.count; row += t.height - (i++ >= t.tall)) {
                    if (row + GATHERED <= p->rows)
                        memcpy(to + i * SUM_BLOCK * GATHERED, terms + row, sizeof(float[GATHERED]));
                    else
                        for (size_t j = 0; j < GATHERED; j++)
                            to[i * SUM_BLOCK * GATHERED + j] = terms[MIN(row + j, p->rows - 1)];
                }
            }
            if (!multiply_slab(p, gathered, top, rows, first, last, &tally))
                return;
        }
    } while ((first += SUM_BLOCK) < p->depth);
}

static void multiply(const Product *p)
{
    size_t first = 0, tally = 0;
    do {
        size_t last = MIN(first + CACHED_DEPTH, p->depth);
        size_t most = MIN(192, MAX(48, CACHED_FLOATS / (last - first + 1))) / TILE_ROWS * TILE_ROWS;
        for (size_t top = 0, rows; top < p->rows; top += rows) {
            rows = p->rows - top < most + most / 2 ? p->rows - top : most;
            if (!multiply_slab(p, NULL, top, rows, first, last, &tally))
                return;
        }
    } while ((first += CACHED_DEPTH) < p->depth);
}
