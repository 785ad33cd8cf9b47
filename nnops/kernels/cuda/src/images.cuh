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

    /* Calls `use(window, tap)` for each window that covers a pixel, in order. */
    template <class Use> INLINE void covering(int64_t at, Use use) const
    {
        for (int64_t tap = taps - 1; tap >= 0; tap--) {
            int64_t window = at + pad - tap * dilation;
            if (window >= 0 && (stride == 1 || !peel(window, stride)) && window < windows)
                use(window, tap);
        }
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
        for (int64_t i = y.first(row); i < y.last(row); i++)
            for (int64_t j = x.first(column); j < x.last(column); j++)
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

/* A kernel with a thread for each value of the images. It adds up `share` over the windows that
 * cover it, from +0 and in the windows' order. */
template <class Share> struct Spread : Kernel {
    float *images;
    Share share;
    Windows w;

    INLINE void run() const
    {
        EACH_ITEM(at, w.pixel_at(w.batch, 0, 0)) {
            int64_t image = at;
            const int64_t channel = peel(image, w.channels), j = peel(image, w.x.pixels);
            const int64_t i = peel(image, w.y.pixels);
            float total = 0;
            w.y.covering(i, [&](int64_t row, int64_t down) {
                w.x.covering(j, [&](int64_t column, int64_t across) {
                    total += share(w, {at, channel, image, row, column, down * w.x.taps + across});
                });
            });
            images[at] = total;
        }
    }
};

/* A value of an image, and one window and tap that cover it. */
struct Cover {
    int64_t at, channel, image, row, column, tap;

    INLINE int64_t window(const Windows &w) const { return w.window_at(image, row, column); }
};

struct TapShare {
    const float *patches;

    INLINE float operator()(const Windows &w, Cover c) const
    {
        return patches[(c.window(w) * w.y.taps * w.x.taps + c.tap) * w.channels + c.channel];
    }
};

/* Of a maximum, it all goes to the first pixel that reaches the peak. With no peaks, of a mean. */
struct PoolShare {
    const float *images, *peaks, *dy;

    INLINE float operator()(const Windows &w, Cover c) const
    {
        const int64_t result = c.window(w) * w.channels + c.channel;
        if (!peaks)
            return dy[result] / (float)w.area(c.row, c.column);
        const float peak = peaks[result];
        bool is_owed = !(images[c.at] < peak);
        if (is_owed)
            w.inside(c.image, c.row, c.column, [&](int64_t pixel) {
                is_owed = is_owed && (pixel + c.channel >= c.at || images[pixel + c.channel] < peak);
            });
        return is_owed ? dy[result] : 0;
    }
};

struct Pool : Kernel {
    float *features;
    const float *images;
    Windows w;
    int64_t is_average;

    INLINE void run() const
    {
        EACH_ITEM(at, w.window_at(w.batch, 0, 0) * w.channels) {
            int64_t image = at;
            const float *x = images + peel(image, w.channels);
            const int64_t column = peel(image, w.x.windows), row = peel(image, w.y.windows);
            if (is_average) {
                double total = 0;
                w.inside(image, row, column, [&](int64_t pixel) { total += x[pixel]; });
                features[at] = (float)(total / (double)w.area(row, column));
            } else {
                vec peak = minus_infinity();
                w.inside(image, row, column, [&](int64_t pixel) { peak = larger(x[pixel], peak); });
                features[at] = peak.value + 0.0f;
            }
        }
    }
};
