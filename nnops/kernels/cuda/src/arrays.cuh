/* Kernels that fill, copy, look up and check. */
#pragma once
#include "kernel.cuh"

template <class T> struct Count : Kernel {
    T *y;
    int64_t first, step, count;

    INLINE void run() const { EACH_ITEM(i, count) y[i] = (T)(first + i * step); }
};

template <class T, int WIDTH, int RANK> struct Copy : Kernel {
    T *to;
    const T *from;
    int64_t count;
    Layout<RANK, 2> layout;

    INLINE void run() const
    {
        EACH_ITEM(i, count) {
            int64_t at[2];
            layout.locate(i, at);
            *(Group<WIDTH, T> *)(to + at[0]) = Group<WIDTH, T>::at(from + at[1]);
        }
    }
};

/* Copies whole buffers, which are padded to 16 bytes. Either may be in the host's memory. */
template <bool CANONICAL> struct Transfer : Kernel {
    float4 *to;
    const float4 *from;
    int64_t count;

    static INLINE float moved(float x) { return CANONICAL ? canonical(x).value : x; }

    INLINE void run() const
    {
        EACH_ITEM(i, count) {
            const float4 x = from[i];
            to[i] = {moved(x.x), moved(x.y), moved(x.z), moved(x.w)};
        }
    }
};

/* One block. Fails with the least value, the greatest and the limit. */
struct CheckRange : Kernel {
    Failure *failure;
    const int64_t *x;
    int64_t count, limit, error;

    INLINE void run() const
    {
        bool is_bad = false;
        EACH_ITEM(i, count) is_bad |= x[i] < 0 || x[i] >= limit;
        if (!__syncthreads_or(is_bad) || threadIdx.x)
            return;
        int64_t low = x[0], high = x[0];
        for (int64_t i = 1; i < count; i++) {
            low = min(low, x[i]);
            high = max(high, x[i]);
        }
        failure->report(error, low, high, limit);
    }
};

/* A step goes on after a failed check, so these two pass over an index that is out of range. */
template <class T> struct Take : Kernel {
    T *chosen;
    const T *table;
    const int64_t *indices;
    int64_t outer, size, count, width;

    INLINE void run() const
    {
        EACH_ITEM(at, outer * count * width) {
            int64_t row = at;
            const int64_t column = peel(row, width), index = indices[peel(row, count)];
            chosen[at] = index >= 0 && index < size ? table[(row * size + index) * width + column] : 0;
        }
    }
};

/* An entry gets its updates in order, since one warp makes all those of its class of indices. */
template <class T> struct ScatterAdd : Kernel {
    T *table;
    const T *chosen;
    const int64_t *indices;
    int64_t outer, size, count, width, classes; /* which is a power of two */

    INLINE void run() const
    {
        EACH_GROUP(task, ceil_div<int64_t>(outer * width, WARP) * classes, WARP) {
            int64_t row = task / classes * WARP + lane();
            const int64_t column = peel(row, width), own = task & (classes - 1);
            for (int64_t first = 0; first < count; first += WARP) {
                const int64_t index = first + lane() < count ? indices[first + lane()] : -1;
                const bool is_own = index >= 0 && index < size && (index & (classes - 1)) == own;
                for (uint32_t due = __ballot_sync(WHOLE_WARP, is_own); due; due &= due - 1) {
                    const int i = __ffs(due) - 1;
                    const int64_t entry = __shfl_sync(WHOLE_WARP, index, i);
                    if (row < outer)
                        table[(row * size + entry) * width + column] +=
                            chosen[(row * count + first + i) * width + column];
                }
            }
        }
    }
};

struct Random : Kernel {
    float *y;
    const uint64_t *key;
    int64_t count;

    INLINE void run() const
    {
        EACH_ITEM(draw, ceil_div<int64_t>(count, PHILOX_WORDS))
            philox_uniform(key, y, draw * PHILOX_WORDS, count);
    }
};
