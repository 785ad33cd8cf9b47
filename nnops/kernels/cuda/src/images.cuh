/* Convolution and pooling, on images with channels last. */
#pragma once
#include "product.cuh"

/* Tap k of window p covers pixel `p * stride + k * dilation - pad`. */
struct Axis {
    int64_t pixels, windows, taps, stride, dilation, pad;

    INLINE int64_t pixel(int64_t window, int64_t tap) const
    {
        return window * stride + tap * dilation - pad;
    }

    INLINE bool has(int64_t at) const { return (uint64_t)at < (uint64_t)pixels; }

    /* The real pixels of a window with no dilation. */
    INLINE int64_t first(int64_t window) const { return min(max(pixel(window, 0), 0LL), pixels); }
    INLINE int64_t last(int64_t window) const { return max(min(pixel(window, taps), pixels), 0LL); }

    /* The window whose `tap` covers a pixel, or -1. */
    INLINE int64_t window_over(int64_t at, int64_t tap) const
    {
        int64_t window = at + pad - tap * dilation;
        return window >= 0 && (stride == 1 || !peel(window, stride)) && window < windows ? window : -1;
    }

    /* Calls `use(window, tap)` for each window that covers a pixel, in order. */
    template <class Use> INLINE void covering(int64_t at, Use use) const
    {
        if (dilation == 1 && stride >= taps) { /* windows that do not overlap, as in most pools */
            int64_t window = at + pad;
            if (const int64_t tap = peel(window, stride); tap < taps && window < windows)
                use(window, tap);
            return;
        }
        for (int64_t tap = taps - 1; tap >= 0; tap--)
            if (const int64_t window = window_over(at, tap); window >= 0)
                use(window, tap);
    }
};

struct Windows {
    int64_t batch, channels, filters;
    Axis y, x;

    INLINE int64_t pixel_at(int64_t image, int64_t row, int64_t column) const
    {
        return ((image * y.pixels + row) * x.pixels + column) * channels;
    }

    INLINE int64_t window_at(int64_t image, int64_t row, int64_t column) const
    {
        return (image * y.windows + row) * x.windows + column;
    }

    /* Calls `use` with the place of each real pixel of a window, row by row. */
    template <class Use> INLINE void inside(int64_t image, int64_t row, int64_t column, Use use) const
    {
        _Pragma("unroll 1") for (int64_t i = y.first(row); i < y.last(row); i++)
            _Pragma("unroll 2") for (int64_t j = x.first(column); j < x.last(column); j++)
                use(pixel_at(image, i, j));
    }

    INLINE int64_t area(int64_t row, int64_t column) const
    {
        return (y.last(row) - y.first(row)) * (x.last(column) - x.first(column));
    }
};

/* An operand of a product, with a row for each window, flattened with zeros for its padding. */
template <bool ALIGNED_> struct Patches {
    static constexpr bool ALIGNED = ALIGNED_, IS_DENSE = false;

    const float *at;
    Windows w;

    INLINE const float *find(uint32_t window, uint32_t term) const
    {
        const uint32_t channels = w.channels, taps = w.x.taps, across = w.x.windows, down = w.y.windows;
        const uint32_t tap = term / channels, row = window / across;
        const int64_t i = w.y.pixel(row % down, tap / taps), j = w.x.pixel(window % across, tap % taps);
        return w.y.has(i) && w.x.has(j) ? at + w.pixel_at(row / down, i, j) + term % channels : nullptr;
    }
};

/* Some channels of a pixel, and one window and tap that cover it. */
struct Cover {
    int64_t at, channel, image, row, column, tap;

    INLINE int64_t window(const Windows &w) const { return w.window_at(image, row, column); }
};

/* A thread has WIDTH channels of a pixel. It adds up `share` over the windows that cover them, from
 * +0 and in the windows' order. */
template <template <int> class Share, int WIDTH> struct Spread : MemoryBound {
    Group<WIDTH> *images;
    Share<WIDTH> share;
    Windows w;

    INLINE void run() const
    {
        EACH_ITEM(item, w.pixel_at(w.batch, 0, 0) / WIDTH) {
            int64_t image = item * WIDTH;
            const int64_t at = image, channel = peel(image, w.channels), j = peel(image, w.x.pixels);
            const int64_t i = peel(image, w.y.pixels);
            Group<WIDTH> total = {};
            w.y.covering(i, [&](int64_t row, int64_t down) {
                w.x.covering(j, [&](int64_t column, int64_t across) {
                    const auto own = share(w, {at, channel, image, row, column, down * w.x.taps + across});
                    EACH_IN_GROUP(n) total.x[n] += own.x[n];
                });
            });
            images[item] = total;
        }
    }
};

template <int WIDTH> struct TapShare {
    const float *patches;

    INLINE Group<WIDTH> operator()(const Windows &w, Cover c) const
    {
        return Group<WIDTH>::at(patches + (c.window(w) * w.y.taps * w.x.taps + c.tap) * w.channels + c.channel);
    }
};

/* Of a maximum, it all goes to the first pixel that reaches the peak. With no peaks, of a mean. */
template <int WIDTH> struct PoolShare {
    const float *images, *peaks, *dy;

    INLINE Group<WIDTH> operator()(const Windows &w, Cover c) const
    {
        const int64_t result = c.window(w) * w.channels + c.channel;
        auto share = Group<WIDTH>::at(dy + result);
        if (!peaks) {
            EACH_IN_GROUP(n) share.x[n] /= (float)w.area(c.row, c.column);
            return share;
        }
        const auto peak = Group<WIDTH>::at(peaks + result), own = Group<WIDTH>::at(images + c.at);
        EACH_IN_GROUP(n) share.x[n] = own.x[n] < peak.x[n] ? 0 : share.x[n];
        w.inside(c.image, c.row, c.column, [&](int64_t pixel) {
            if (pixel + c.channel < c.at) {
                const auto earlier = Group<WIDTH>::at(images + pixel + c.channel);
                EACH_IN_GROUP(n) share.x[n] = earlier.x[n] < peak.x[n] ? share.x[n] : 0;
            }
        });
        return share;
    }
};

/* A thread has WIDTH channels of a window. */
template <int WIDTH> struct Pool : MemoryBound {
    Group<WIDTH> *features;
    const float *images;
    Windows w;
    int64_t is_average;

    INLINE void run() const
    {
        EACH_ITEM(item, w.window_at(w.batch, 0, 0) * w.channels / WIDTH) {
            int64_t image = item * WIDTH;
            const float *x = images + peel(image, w.channels);
            const int64_t column = peel(image, w.x.windows), row = peel(image, w.y.windows);
            Group<WIDTH> y;
            if (is_average) {
                double totals[WIDTH] = {};
                w.inside(image, row, column, [&](int64_t pixel) {
                    const auto terms = Group<WIDTH>::at(x + pixel);
                    EACH_IN_GROUP(n) totals[n] += terms.x[n];
                });
                EACH_IN_GROUP(n) y.x[n] = (float)(totals[n] / (double)w.area(row, column));
            } else {
                EACH_IN_GROUP(n) y.x[n] = minus_infinity();
                w.inside(image, row, column, [&](int64_t pixel) {
                    const auto terms = Group<WIDTH>::at(x + pixel);
                    EACH_IN_GROUP(n) y.x[n] = larger(terms.x[n], y.x[n]).value;
                });
                EACH_IN_GROUP(n) y.x[n] += 0.0f;
            }
            features[item] = y;
        }
    }
};

/* A dot product that takes its terms one by one. */
struct Dot {
    float blocks = NOTHING, chain = 0;
    int count = 0;

    INLINE void add(float a, float b)
    {
        if (count == SUM_BLOCK)
            *this = {total(), 0, 0};
        chain = fmaf(a, b, chain);
        count++;
    }

    INLINE float total() const { return blocks + chain; }
};

/* A channel's value under a tap of a window, or zero in the padding. */
INLINE float under_tap(const float *channel, const Windows &w, int64_t window, int64_t tap)
{
    const int64_t column = peel(window, w.x.windows), across = peel(tap, w.x.taps);
    const int64_t i = w.y.pixel(peel(window, w.y.windows), tap), j = w.x.pixel(column, across);
    return w.y.has(i) && w.x.has(j) ? channel[w.pixel_at(window, i, j)] : 0;
}

struct Depthwise : Kernel {
    float *features;
    const float *images, *kernel;
    Windows w;
    Ends ends;

    INLINE void run() const
    {
        EACH_ITEM(at, w.window_at(w.batch, 0, 0) * w.channels) {
            int64_t window = at;
            const int64_t channel = peel(window, w.channels);
            Dot dot;
            for (int64_t tap = 0; tap < w.y.taps * w.x.taps; tap++)
                dot.add(under_tap(images + channel, w, window, tap), kernel[tap * w.channels + channel]);
            features[at] = ends.activated(dot.total() + ends.last(channel));
        }
    }
};

struct DepthwiseInputGradient : Kernel {
    float *images;
    const float *dy, *kernel;
    Windows w;

    INLINE void run() const
    {
        EACH_ITEM(at, w.pixel_at(w.batch, 0, 0)) {
            int64_t image = at;
            const int64_t channel = peel(image, w.channels), x = peel(image, w.x.pixels);
            const int64_t y = peel(image, w.y.pixels);
            Dot dot;
            for (int64_t i = 0; i < w.y.taps; i++)
                for (int64_t j = 0, row = w.y.window_over(y, i); row >= 0 && j < w.x.taps; j++)
                    if (const int64_t column = w.x.window_over(x, j); column >= 0)
                        dot.add(dy[w.window_at(image, row, column) * w.channels + channel],
                                kernel[(i * w.x.taps + j) * w.channels + channel]);
            images[at] = dot.total();
        }
    }
};

/* Gives [blocks, taps, channels]: each block's chain, over SUM_BLOCK windows. */
struct DepthwiseBlocks : Kernel {
    float *chains;
    const float *images, *dy;
    Windows w;
    int64_t count;

    INLINE void run() const
    {
        EACH_ITEM(at, count) {
            int64_t block = at;
            const int64_t channel = peel(block, w.channels), tap = peel(block, w.y.taps * w.x.taps);
            const int64_t end = min((block + 1) * SUM_BLOCK, w.window_at(w.batch, 0, 0));
            Dot dot;
            for (int64_t window = block * SUM_BLOCK; window < end; window++)
                dot.add(under_tap(images + channel, w, window, tap), dy[window * w.channels + channel]);
            chains[at] = dot.total();
        }
    }
};
