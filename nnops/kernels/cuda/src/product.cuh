/* The matrix product.
 *
 * Each output is the sum, in order, of a start and of chains of fused multiply-adds from +0. The
 * chains are independent, so a product with few tiles gives each to a block of its own, and `Fold`
 * adds them up.
 */
#pragma once
#include "kernel.cuh"

/* An operand finds an element in memory, or gives null for a zero. If it is ALIGNED, its elements
 * come in fours that can be loaded at once. */
template <bool ALIGNED_> struct Dense {
    static constexpr bool ALIGNED = ALIGNED_, IS_DENSE = true;

    const float *at;
    int64_t stride;

    INLINE const float *find(int major, int minor) const { return at + major * stride + minor; }
};

/* Starts a copy of one or four floats to shared memory, with no branch. Old cards finish it at once. */
template <int COUNT> INLINE void copy_if(bool is_due, uint32_t to, const float *from)
{
#if __CUDA_ARCH__ >= 800
#define COPY_IF(cache) \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async." cache ".shared.global [%1], [%2], %3; }" \
                 :: "r"((int)is_due), "r"(to), "l"(from), "n"(4 * COUNT))
    if constexpr (COUNT == 4)
        COPY_IF("cg");
    else
        COPY_IF("ca");
#else
    if (is_due && COUNT == 4)
        in_shared<float4>(to) = __ldg((const float4 *)from);
    else if (is_due)
        in_shared<float>(to) = __ldg(from);
#endif
}

INLINE void finish_copies()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

/* Brings DEPTH terms of LINES rows or columns to shared memory, where the lines are neighbours. */
template <class Operand, int LINES, int DEPTH, int THREADS, bool TERMS_ARE_NEIGHBOURS> struct Slab {
    static constexpr int STRIDE = LINES + 4; /* so that a warp's stores go to different banks */
    static constexpr int SIZE = DEPTH * STRIDE;
    static constexpr int MAJORS = TERMS_ARE_NEIGHBOURS ? LINES : DEPTH, MINORS = LINES * DEPTH / MAJORS;
    /* A thread finds a PIECE at once, and a RUN of threads takes pieces that are neighbours. */
    static constexpr int PIECE = Operand::ALIGNED && !(TERMS_ARE_NEIGHBOURS && Operand::IS_DENSE) ? 4 : 1;
    static constexpr int RUN = MAX((TERMS_ARE_NEIGHBOURS ? 8 : 32) / PIECE, THREADS / MAJORS);
    static constexpr int COPIED = TERMS_ARE_NEIGHBOURS ? 1 : PIECE;
    static_assert(MINORS % (RUN * PIECE) == 0 && MAJORS % (THREADS / RUN) == 0);

    Operand x;
    int top, lines;
    uint32_t shared;  /* the address of the thread's first piece, on the first side */
    const float *own; /* in a dense operand, where that piece is at term 0 */
    bool is_plain;    /* dense, with every line there, and with a stride of 32 bits */

    static INLINE int major() { return threadIdx.x / RUN; }
    static INLINE int minor() { return threadIdx.x % RUN * PIECE; }
    static INLINE int place(int i, int j) { return TERMS_ARE_NEIGHBOURS ? j * STRIDE + i : i * STRIDE + j; }

    INLINE Slab(Operand operand, int64_t offset, int top, int lines, const float *slab)
        : x(operand), top(top), lines(lines), is_plain(false)
    {
        x.at += offset;
        shared = computed_once(shared_address(slab + place(major(), minor())));
        if constexpr (Operand::IS_DENSE) {
            own = TERMS_ARE_NEIGHBOURS ? x.find(top + major(), minor()) : x.find(major(), top + minor());
            is_plain = top + LINES <= lines && (uint64_t)x.stride < 1 << 29;
        }
    }

    template <class Use> INLINE void each_piece(int side, Use use) const
    {
        UNROLL for (int i = 0; i < MAJORS; i += THREADS / RUN)
            UNROLL for (int j = 0; j < MINORS; j += RUN * PIECE)
                use(shared + side + 4 * place(i, j), i, j);
    }

    /* The usual case needs no checks: `is_plain`, and DEPTH terms from `first` on. */
    INLINE void fetch_whole_if(bool is_due, int side, int first) const
    {
        if constexpr (Operand::IS_DENSE) {
            const int stride = 4 * x.stride;
            const char *from = (const char *)own + (int64_t)first * (TERMS_ARE_NEIGHBOURS ? 4 : stride);
            each_piece(side, [&](uint32_t to, int i, int j) {
                copy_if<PIECE>(is_due, to, (const float *)(from + (int64_t)i * stride) + j);
            });
        }
    }

    /* From term `last` on there is `padding`. */
    INLINE void fetch(int side, int first, int last, float padding) const
    {
        each_piece(side, [&](uint32_t to, int i, int j) {
            const int line = top + (TERMS_ARE_NEIGHBOURS ? major() + i : minor() + j);
            const int term = first + (TERMS_ARE_NEIGHBOURS ? minor() + j : major() + i);
            const float *from = TERMS_ARE_NEIGHBOURS ? x.find(line, term) : x.find(term, line);
            const bool is_there = line < lines && term < last && (Operand::IS_DENSE || from);
            const float absent = term < last ? 0 : padding;
            UNROLL for (int n = 0; n < PIECE; n += COPIED) {
                copy_if<COPIED>(is_there, to + 4 * n * STRIDE, from + n);
                if (!is_there && COPIED == 4)
                    in_shared<float4>(to) = {absent, absent, absent, absent};
                else if (!is_there)
                    in_shared<float>(to + 4 * n * STRIDE) = absent;
            }
        });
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

/* A block computes HEIGHT x WIDTH outputs, and each of its threads ROWS x COLUMNS of those. Its
 * shared memory has two slabs of each operand, and then, if it has several chains, their totals. */
template <class A, bool A_BY_ROWS, class B, bool B_BY_ROWS, bool C_IS_ALIGNED,
          int HEIGHT, int WIDTH, int DEPTH, int ROWS, int COLUMNS, int AT_ONCE>
struct Product {
    static constexpr int ACROSS = WIDTH / COLUMNS, THREADS = HEIGHT / ROWS * ACROSS;
    static constexpr int BLOCKS_AT_ONCE = AT_ONCE;
    typedef Slab<A, HEIGHT, DEPTH, THREADS, A_BY_ROWS> Left;
    typedef Slab<B, WIDTH, DEPTH, THREADS, !B_BY_ROWS> Right;
    static constexpr int SIDE = 4 * (Left::SIZE + Right::SIZE); /* in bytes */

    float *c; /* [matrices, rows, columns], or that for each chain that is apart */
    A a;
    B b;
    int64_t rows, columns;
    const int *live_rows; /* if given, no row from that one on is read or written */
    Chains chains;
    int64_t first_apart; /* if the blocks have one chain each, the first of those; else -1 */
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

    /* One slab, from the addresses of the thread's first row and column. */
    template <class Work>
    static INLINE void multiply(uint32_t left, uint32_t right, float (&sums)[ROWS][COLUMNS], Work meanwhile)
    {
        alignas(16) float x[2][ROWS], w[2][COLUMNS];
        const auto load = [&](int side, int k) {
            UNROLL for (int i = 0; i < ROWS; i += 4)
                *(float4 *)(x[side] + i) = in_shared<float4>(left + 4 * (k * Left::STRIDE + i * HEIGHT / ROWS));
            UNROLL for (int j = 0; j < COLUMNS; j += 4)
                *(float4 *)(w[side] + j) = in_shared<float4>(right + 4 * (k * Right::STRIDE + j * WIDTH / COLUMNS));
        };
        load(0, 0);
        UNROLL for (int k = 0; k < DEPTH; k++) {
            if (k + 1 < DEPTH)
                load(1 - k % 2, k + 1);
            if (k == 2)
                meanwhile();
            UNROLL for (int i = 0; i < ROWS; i++)
                UNROLL for (int n = 0; n < COLUMNS; n++) { /* to and fro, so that each reuses a factor */
                    const int j = i % 2 ? COLUMNS - 1 - n : n;
                    sums[i][j] = fmaf(x[k % 2][i], w[k % 2][j], sums[i][j]);
                }
        }
    }

    template <class Change> static INLINE void each(float (&sums)[ROWS][COLUMNS], Change change)
    {
        UNROLL for (int i = 0; i < ROWS; i++)
            UNROLL for (int j = 0; j < COLUMNS; j++)
                change(sums[i][j], i, j);
    }

    template <class Term> INLINE void add_by_column(float (&sums)[ROWS][COLUMNS], int left, Term term) const
    {
        float terms[COLUMNS];
        UNROLL for (int j = 0; j < COLUMNS; j++)
            terms[j] = term(MIN(left + own_column(j), (int)columns - 1));
        each(sums, [&](float &sum, int i, int j) { sum += terms[j]; });
    }

    INLINE void store(float *tile, int height, int left, float (&sums)[ROWS][COLUMNS]) const
    {
        if (ends.bias)
            add_by_column(sums, left, [&](int column) { return ends.last(column); });
        UNROLL for (int i = 0; i < ROWS; i++)
            UNROLL for (int j = 0; j < COLUMNS; j += 4) {
                const int column = left + own_column(j), room = own_row(i) < height ? (int)columns - column : 0;
                float *to = tile + own_row(i) * columns + column;
                alignas(16) float four[4];
                UNROLL for (int n = 0; n < 4; n++) {
                    four[n] = ends.activated(sums[i][j + n]);
                    if (!C_IS_ALIGNED && n < room)
                        to[n] = four[n];
                }
                if (C_IS_ALIGNED && room > 0)
                    *(float4 *)to = *(float4 *)four;
            }
    }

    INLINE void run() const
    {
        extern __shared__ float4 dynamic[];
        float *slabs = (float *)dynamic, *totals = slabs + 2 * SIDE / 4 + threadIdx.x;
        int64_t task = blockIdx.x, offsets[2];
        int left = peel(task, ceil_div<int64_t>(columns, WIDTH)) * WIDTH;
        int top = peel(task, ceil_div<int64_t>(rows, HEIGHT)) * HEIGHT;
        const int live = live_rows ? __ldg(live_rows) : rows;
        if (top >= live)
            return;
        /* A tile at an edge moves inwards, where it needs no checks, and repeats some outputs, so
         * `c` must not be an input. An operand that is read in fours has whole fours. */
        const int readable = B::ALIGNED && B_BY_ROWS ? ceil_div<int>(columns, 4) * 4 : columns;
        if (readable >= WIDTH)
            left = MIN(left, readable - WIDTH);
        const bool stays_aligned = A_BY_ROWS || !A::ALIGNED || live % 4 == 0;
        if (A::IS_DENSE && live >= HEIGHT && stays_aligned)
            top = MIN(top, live - HEIGHT);
        float *tile = c + (task * rows + top) * columns;
        batch.locate(peel(task, matrices), offsets);

        const Left x(a, offsets[0], top, live, slabs);
        const Right w(b, offsets[1], left, readable, slabs + Left::SIZE);
        const uint32_t own_rows = computed_once(shared_address(slabs + own_row(0)));
        const uint32_t own_columns = computed_once(shared_address(slabs + Left::SIZE + own_column(0)));
        const auto total = [&](int i, int j) -> float & { return totals[(i * COLUMNS + j) * THREADS]; };
        const int first_chain = first_apart < 0 ? 0 : first_apart + task;
        const int last_chain = first_apart < 0 ? chains.count - 1 : first_chain;
        int k = chains.cut(first_chain), end = chains.cut(first_chain + 1), side = 0;
        x.fetch(side, k, end, NOTHING); /* a padding term is NOTHING * +0 */
        w.fetch(side, k, end, 0);
        for (int chain = first_chain;; chain++) {
            const int next_end = chain < last_chain ? chains.cut(chain + 2) : end;
            const float zero = chains.zero(k, end);
            float sums[ROWS][COLUMNS];
            each(sums, [&](float &sum, int, int) { sum = zero; });
            do {
                const int ready = side;
                side = SIDE - side;
                k = MIN(k + DEPTH, end);
                const int last = k < end ? end : next_end;
                const bool is_whole = k + DEPTH <= last, has_more = k < end || chain < last_chain;
                finish_copies();
                if (!(is_whole && x.is_plain && w.is_plain) && has_more) {
                    if (!(is_whole && x.is_plain))
                        x.fetch(side, k, last, NOTHING);
                    if (!(is_whole && w.is_plain))
                        w.fetch(side, k, last, 0);
                }
                multiply(own_rows + ready, own_columns + ready, sums, [&] {
                    x.fetch_whole_if(is_whole && x.is_plain, side, k);
                    w.fetch_whole_if(is_whole && w.is_plain, side, k);
                });
            } while (k < end);
            if (chain > first_chain)
                each(sums, [&](float &sum, int i, int j) { sum += total(i, j); });
            else if (ends.start)
                add_by_column(sums, left, [&](int column) { return ends.first(column); });
            if (chain == last_chain)
                return store(tile, live - top, left, sums);
            each(sums, [&](float &sum, int i, int j) { total(i, j) = sum; });
            end = next_end;
        }
    }
};

/* A thread has WIDTH neighbours, of which there must be a whole number in a row. */
template <int WIDTH> struct Fold : Kernel {
    Group<WIDTH> *c;
    const Group<WIDTH> *results; /* [chains, rows, columns] */
    int64_t chains, rows, columns;
    const int *live_rows;
    Ends ends;

    INLINE void run() const
    {
        const int64_t groups = columns / WIDTH, count = (live_rows ? *live_rows : rows) * groups;
        EACH_ITEM(at, count) {
            int64_t row = at;
            const int column = peel(row, groups) * WIDTH;
            Group<WIDTH> total;
            EACH_IN_GROUP(i)
                total.x[i] = ends.first(column + i);
            _Pragma("unroll 32 / WIDTH") for (int chain = 0; chain < chains; chain++) {
                const Group<WIDTH> result = results[chain * rows * groups + at];
                EACH_IN_GROUP(i)
                    total.x[i] += result.x[i];
            }
            EACH_IN_GROUP(i)
                total.x[i] = ends.activated(total.x[i] + ends.last(column + i));
            c[at] = total;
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
