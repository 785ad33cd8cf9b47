/* The matrix product.
 *
 * Each output is the sum, in order, of a start and of chains of fused multiply-adds from +0. The
 * chains are independent, so a product with few tiles gives each to a block of its own, and `Fold`
 * adds them up.
 */
#pragma once
#include "kernel.cuh"

/* An operand gives four neighbours in memory at once, with `padding` from `end` on. If it is
 * ALIGNED, that is one load, and the four are all before the end or none is. */
template <bool ALIGNED> struct Dense {
    const float *at;
    int64_t stride;

    INLINE float4 four(int major, int minor, int end, float padding) const
    {
        const float *x = at + major * stride + minor;
        if (ALIGNED)
            return minor < end ? __ldg((const float4 *)x) : float4{padding, padding, padding, padding};
        return {minor < end ? __ldg(x) : padding, minor + 1 < end ? __ldg(x + 1) : padding,
                minor + 2 < end ? __ldg(x + 2) : padding, minor + 3 < end ? __ldg(x + 3) : padding};
    }
};

/* One thread's share of DEPTH terms of LINES rows or columns, on its way to shared memory. */
template <int LINES, int DEPTH, int THREADS, bool TERMS_ARE_NEIGHBOURS> struct Slab {
    static constexpr int COUNT = LINES * DEPTH / 4 / THREADS;
    static constexpr int STRIDE = LINES + 4; /* so that a warp's stores go to different banks */
    static_assert(COUNT * THREADS * 4 == LINES * DEPTH);
    static_assert(!TERMS_ARE_NEIGHBOURS || THREADS % (2 * LINES) == 0);
    float4 held[COUNT];

    static INLINE int line()
    {
        return TERMS_ARE_NEIGHBOURS ? threadIdx.x / 2 % LINES : threadIdx.x % (LINES / 4) * 4;
    }

    static INLINE int term(int i)
    {
        const int first = TERMS_ARE_NEIGHBOURS ? threadIdx.x / (2 * LINES) * 8 + threadIdx.x % 2 * 4
                                               : threadIdx.x / (LINES / 4);
        return first + i * (DEPTH / COUNT);
    }

    template <class Operand>
    INLINE void fetch(const Operand &x, int top, int lines, int first, int last, float padding)
    {
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int own = top + line(), k = first + term(i);
            held[i] = TERMS_ARE_NEIGHBOURS ? x.four(own, k, own < lines ? last : 0, padding)
                                           : x.four(k, own, k < last ? lines : 0, padding);
        }
    }

    INLINE void put(float *shared) const
    {
        UNROLL for (int i = 0; i < COUNT; i++) {
            float *to = shared + term(i) * STRIDE + line();
            const float4 x = held[i];
            if (TERMS_ARE_NEIGHBOURS)
                to[0] = x.x, to[STRIDE] = x.y, to[2 * STRIDE] = x.z, to[3 * STRIDE] = x.w;
            else
                *(float4 *)to = x;
        }
    }
};

/* A warp is 4 rows of 8 lanes. Shared memory serves it twice as fast if neighbours read alike. */
INLINE int lane_row() { return lane() / 16 * 2 + lane() / 2 % 2; }
INLINE int lane_column() { return lane() / 4 % 4 * 2 + lane() % 2; }

/* What comes before and after the chains. Each part is optional, and has a value for each column. */
struct Ends {
    const float *start, *bias;
    int64_t relu;

    INLINE float first(int column) const { return start ? __ldg(start + column) : NOTHING; }

    INLINE float last(int column) const { return bias ? __ldg(bias + column) : NOTHING; }
    INLINE float activated(float total) const { return relu ? vec_relu(total).value : total; }
};

/* Where the chains begin, if not at each multiple of SUM_BLOCK. Some may then be empty. */
struct Chains {
    int64_t depth, count;
    const int *cuts;

    INLINE int cut(int chain) const
    {
        chain = MIN(chain, (int)count);
        return cuts ? __ldg(cuts + chain) : (int)MIN((int64_t)chain * SUM_BLOCK, depth);
    }

    /* An empty chain must change nothing, unless there is no term at all. */
    INLINE float zero(int first, int last) const { return first == last && cut(count) ? NOTHING : 0; }
};

/* A block computes HEIGHT x WIDTH outputs, and each of its threads ROWS x COLUMNS of those. */
template <class A, bool A_BY_ROWS, class B, bool B_BY_ROWS, bool C_IS_ALIGNED,
          int HEIGHT, int WIDTH, int DEPTH, int ROWS, int COLUMNS, int AT_ONCE>
struct Product {
    static constexpr int ACROSS = WIDTH / COLUMNS, THREADS = HEIGHT / ROWS * ACROSS;
    static constexpr int BLOCKS_AT_ONCE = AT_ONCE;
    typedef Slab<HEIGHT, DEPTH, THREADS, A_BY_ROWS> Left;
    typedef Slab<WIDTH, DEPTH, THREADS, !B_BY_ROWS> Right;

    float *c; /* [splits, matrices, rows, columns] */
    A a;
    B b;
    int64_t rows, columns;
    const int *live_rows; /* if given, no row from that one on is read or written */
    Chains chains;
    int64_t splits; /* 1, or one for each chain */
    Ends ends;
    int64_t matrices;
    Layout<3, 2> batch;

    /* A thread has groups of four rows and of four columns, spread evenly over the tile. */
    static INLINE int own_row(int i)
    {
        const int group = threadIdx.x / WARP / (ACROSS / 8) * 4 + lane_row();
        return group * 4 + (i / 4 * (HEIGHT * 4 / ROWS) + i % 4);
    }

    static INLINE int own_column(int j)
    {
        const int group = threadIdx.x / WARP % (ACROSS / 8) * 8 + lane_column();
        return j / 4 * (WIDTH * 4 / COLUMNS) + group * 4 + j % 4;
    }

    static INLINE void multiply(const float *left, const float *right, float (&sums)[ROWS][COLUMNS])
    {
        UNROLL for (int k = 0; k < DEPTH; k++) {
            alignas(16) float x[ROWS], w[COLUMNS];
            UNROLL for (int i = 0; i < ROWS; i += 4)
                *(float4 *)(x + i) = *(const float4 *)(left + k * Left::STRIDE + own_row(i));
            UNROLL for (int j = 0; j < COLUMNS; j += 4)
                *(float4 *)(w + j) = *(const float4 *)(right + k * Right::STRIDE + own_column(j));
            UNROLL for (int i = 0; i < ROWS; i++)
                UNROLL for (int j = 0; j < COLUMNS; j++)
                    sums[i][j] = fmaf(x[i], w[j], sums[i][j]);
        }
    }

    /* The totals wait in the result between chains, which leaves the registers to the sums. */
    INLINE void add(float *tile, int height, int left, float (&sums)[ROWS][COLUMNS], bool is_first,
                    bool is_last) const
    {
        UNROLL for (int j = 0; j < COLUMNS; j += 4) {
            const int column = left + own_column(j), room = (int)columns - column;
            float *corner = tile + own_row(0) * columns + column;
            const auto at = [&](int i) { return corner + (own_row(i) - own_row(0)) * columns; };
            const auto has = [&](int i, int n) { return own_row(i) < height && n < room; };
            const auto each = [&](auto change) {
                UNROLL for (int i = 0; i < ROWS; i++)
                    UNROLL for (int n = 0; n < 4; n++)
                        change(sums[i][j + n], i, n);
            };
            alignas(16) float added[ROWS][4];
            if (is_first) {
                UNROLL for (int n = 0; n < 4; n++)
                    added[0][n] = n < room ? ends.first(column + n) : 0;
                each([&](float &sum, int i, int n) { sum += added[0][n]; });
            } else {
                each([&](float &, int i, int n) {
                    if (!C_IS_ALIGNED)
                        added[i][n] = has(i, n) ? at(i)[n] : 0;
                    else if (!n)
                        *(float4 *)added[i] = has(i, 0) ? *(const float4 *)at(i) : float4{};
                });
                each([&](float &sum, int i, int n) { sum += added[i][n]; });
            }
            if (is_last && (ends.bias || ends.relu)) {
                UNROLL for (int n = 0; n < 4; n++)
                    added[0][n] = n < room ? ends.last(column + n) : 0;
                each([&](float &sum, int i, int n) { sum = ends.activated(sum + added[0][n]); });
            }
            each([&](float &sum, int i, int n) {
                if (!C_IS_ALIGNED && has(i, n))
                    at(i)[n] = sum;
                else if (C_IS_ALIGNED && !n && has(i, 0))
                    *(float4 *)at(i) = {sum, sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
            });
        }
    }

    INLINE void run() const
    {
        __shared__ __align__(16) float lefts[2][DEPTH * Left::STRIDE], rights[2][DEPTH * Right::STRIDE];
        int64_t task = blockIdx.x, offsets[2];
        const int left = peel(task, ceil_div<int64_t>(columns, WIDTH)) * WIDTH;
        const int top = peel(task, ceil_div<int64_t>(rows, HEIGHT)) * HEIGHT;
        const int live = live_rows ? __ldg(live_rows) : rows;
        if (top >= live)
            return;
        float *tile = c + (task * rows + top) * columns;
        batch.locate(peel(task, matrices), offsets);
        A x = a;
        B w = b;
        x.at += offsets[0];
        w.at += offsets[1];

        Left next_left;
        Right next_right;
        const auto fetch = [&](int first, int last) { /* a padding term is NOTHING * +0 */
            next_left.fetch(x, top, live, first, last, NOTHING);
            next_right.fetch(w, left, columns, first, last, 0);
        };
        const int first_chain = task, last_chain = splits > 1 ? first_chain : chains.count - 1;
        int k = chains.cut(first_chain), end = chains.cut(first_chain + 1), side = 0;
        fetch(k, end);
        for (int chain = first_chain; chain <= last_chain; chain++) {
            const int next_end = chain < last_chain ? chains.cut(chain + 2) : end;
            const float zero = chains.zero(k, end);
            float sums[ROWS][COLUMNS];
            UNROLL for (int i = 0; i < ROWS; i++)
                UNROLL for (int j = 0; j < COLUMNS; j++)
                    sums[i][j] = zero;
            do {
                next_left.put(lefts[side]);
                next_right.put(rights[side]);
                k = MIN(k + DEPTH, end);
                fetch(k, k < end ? end : next_end);
                __syncthreads();
                multiply(lefts[side], rights[side], sums);
                side ^= 1;
            } while (k < end);
            add(tile, live - top, left, sums, chain == first_chain, chain == last_chain);
            end = next_end;
        }
    }
};

/* `total` and then each of `count` chains' results, which lie `stride` apart. */
INLINE float folded(float total, const float *results, int64_t stride, int count)
{
    _Pragma("unroll 8") for (int chain = 0; chain < count; chain++)
        total += results[chain * stride];
    return total;
}

struct Fold : Kernel {
    float *c;
    const float *results; /* [chains, rows, columns] */
    int64_t chains, rows, columns;
    const int *live_rows;
    Ends ends;

    INLINE void run() const
    {
        const int64_t count = (live_rows ? *live_rows : rows) * columns;
        EACH_ITEM(at, count) {
            int64_t row = at;
            const int column = peel(row, columns);
            const float total = folded(ends.first(column), results + at, rows * columns, chains);
            c[at] = ends.activated(total + ends.last(column));
        }
    }
};

/* results[chains, columns] = the chains of a product with a row of ones. */
struct ColumnChains : Kernel {
    float *results;
    const float *x;
    int64_t columns;
    Chains chains;

    INLINE void run() const
    {
        EACH_ITEM(at, chains.count * columns) {
            int64_t chain = at;
            const int column = peel(chain, columns);
            const int first = chains.cut(chain), last = chains.cut(chain + 1);
            float sum = chains.zero(first, last);
            _Pragma("unroll 32") for (int k = first; k < last; k++)
                sum += __ldg(x + k * columns + column);
            results[at] = sum;
        }
    }
};
