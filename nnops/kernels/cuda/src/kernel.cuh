/* What the GPU's kernels share.
 *
 * A kernel is a struct. Its fields are the arguments, of eight bytes each, with those that it writes
 * to first; `run` is its body. No float is added atomically, and blocks wait for each other only in
 * a cooperative launch or a cluster, which the card starts together.
 */
#pragma once
#include "scalar.cuh"

#define KERNEL(name, words, ...)                                                               \
    typedef __VA_ARGS__ Arguments;                                                             \
    static_assert(sizeof(Arguments) == 8 * words, "the launch has other arguments");           \
    extern "C" __global__ void __launch_bounds__(Arguments::THREADS, Arguments::BLOCKS_AT_ONCE) \
        name(const Arguments arguments) { arguments.run(); }

struct Kernel {
    static constexpr int THREADS = 256, BLOCKS_AT_ONCE = 1;
};

/* One that mostly waits for memory, and so gains more from many threads than from many registers. */
struct MemoryBound : Kernel {
    static constexpr int BLOCKS_AT_ONCE = 4;
};

/* Shares the numbers below `count` among all the threads, or among all the warps. */
#define EACH_ITEM(i, count) EACH_GROUP(i, count, 1)
#define EACH_GROUP(i, count, size)                                                  \
    for (int64_t i = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / (size); i < (count); \
         i += (int64_t)gridDim.x * (THREADS / (size)))

constexpr uint32_t WHOLE_WARP = ~0u;

/* Adding this changes nothing, not even a zero's sign. */
constexpr float NOTHING = -0.0f;

INLINE int lane() { return threadIdx.x % WARP; }
INLINE uint32_t shared_address(const void *x) { return __cvta_generic_to_shared(x); }
template <class T> INLINE T &in_shared(uint32_t address) { return *(T *)__cvta_shared_to_generic(address); }
INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

/* The compiler cannot see through this, so it keeps `x` rather than compute it again in a loop. */
INLINE uint32_t computed_once(uint32_t x) { return __shfl_sync(WHOLE_WARP, x, lane()); }

template <class T> constexpr INLINE T ceil_div(T n, T d) { return (n + d - 1) / d; }

/* Returns `index % size`, and leaves the quotient in `index`. Division is far quicker in 32 bits. */
INLINE int64_t peel(int64_t &index, int64_t size)
{
    const int64_t whole = index;
    index = (whole | size) >> 32 ? whole / size : (uint32_t)whole / (uint32_t)size;
    return whole - index * size;
}

/* Neighbouring elements, which are loaded or stored at once. */
template <int WIDTH, class T = float> struct alignas(MIN(16, sizeof(T) * WIDTH)) Group {
    T x[WIDTH];

    static INLINE Group at(const T *from) { return *(const Group *)from; }
};

#define EACH_IN_GROUP(i) UNROLL for (int i = 0; i < WIDTH; i++)

/* The sizes that some arrays share, and the strides of each, in elements. */
template <int RANK, int OPERANDS> struct Layout {
    int64_t sizes[RANK], strides[OPERANDS][RANK];

    INLINE void locate(int64_t index, int64_t *offsets) const
    {
        UNROLL for (int i = 0; i < OPERANDS; i++)
            offsets[i] = 0;
        UNROLL for (int axis = RANK - 1; axis >= 0; axis--) {
            const int64_t at = axis ? peel(index, sizes[axis]) : index;
            UNROLL for (int i = 0; i < OPERANDS; i++)
                offsets[i] += at * strides[i][axis];
        }
    }
};

/* In the host's memory. It keeps the first error of a step; 0 is none. */
struct Failure {
    int64_t error, values[3];

    INLINE void report(int64_t code, int64_t a = 0, int64_t b = 0, int64_t c = 0)
    {
        if (!error)
            *this = {code, {a, b, c}};
    }
};
