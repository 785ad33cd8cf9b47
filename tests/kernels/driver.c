/* Runs every kernel on random odd shapes, without Python, and prints a digest of the results.
 * Buffers have their exact sizes, so that a sanitizer sees any step outside them.
 *
 * usage: driver ISA THREADS [interrupt]
 * With a third argument every trial is interrupted at some point, and the digest means nothing.
 */
#include <stdio.h>

#include "rnn.h"

static uint64_t seed = 1, digest = 0xcbf29ce484222325;
static void *buffers[64];
static int buffer_count, threads;

static size_t below(size_t limit)
{
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(seed >> 33) % limit;
}

static float *blank(size_t count)
{
    return buffers[buffer_count++] = malloc(count * sizeof(float));
}

static float *noise(size_t count, float scale)
{
    float *x = blank(count);
    for (size_t i = 0; i < count; i++)
        x[i] = ((float)below(1 << 24) * 0x1p-23f - 1) * scale;
    return x;
}

/* Any bits at all: denormals, huge numbers and NaNs. */
static float *wild(size_t count)
{
    float *x = blank(count);
    for (size_t i = 0; i < count; i++) {
        uint32_t word = (uint32_t)below(1 << 16) << 16;
        word |= (uint32_t)below(1 << 16);
        memcpy(x + i, &word, sizeof word);
    }
    return x;
}

static void record(float *y, size_t count)
{
    isa->canonicalize(y, count);
    for (size_t i = 0; i < count * sizeof(float); i++)
        digest = (digest ^ ((unsigned char *)y)[i]) * 0x100000001b3;
}

static void check(bool done)
{
    if (!done && !interrupted())
        abort();
}

static void try_functions(int round)
{
    size_t count = below(round % 8 ? 40 : 30000);
    float *x = round % 3 ? noise(count, round % 3 == 1 ? 4 : 110) : wild(count), *y = blank(count);
    for (Function function = 0; function < FUNCTIONS; function++) {
        map(function, x, y, count, threads);
        record(y, count);
    }
    power(x, noise(count, 3), y, count, threads);
    record(y, count);
}

static void try_reductions(int round)
{
    size_t outer = below(9), terms = below(300), inner = round % 2 ? 1 : below(300);
    size_t count = outer * terms * inner;
    float *x = noise(count, round % 5 ? 9 : 0x1p-125f);
    float *y = blank(count), *totals = blank(outer * inner);
    sum(x, totals, outer, terms, inner, threads);
    record(totals, outer * inner);
    cumsum(x, y, outer, terms, inner, threads);
    record(y, count);
    softmax(x, y, outer * inner, terms, round % 4 < 2, threads);
    record(y, count);
}

static float *packed_noise(size_t batch, size_t depth, size_t columns, bool transposed)
{
    float *packed = blank(batch * packed_size(depth, columns));
    float *matrices = noise(batch * depth * columns, 1);
    pack_batch(matrices, batch, depth, columns, transposed, packed, threads);
    return packed;
}

static void try_matmul(int round)
{
    size_t batch = below(3), rows = below(round % 3 ? 14 : 120), columns = below(90);
    size_t depth = below(round % 4 ? 40 : 1300);
    float *a = noise(batch * rows * depth, round % 7 ? 1 : 0x1p-127f);
    float *c = blank(batch * rows * columns);
    float *b = packed_noise(batch, depth, columns, round % 2);
    Finish finish = {round % 5 < 2 ? noise(columns, 1) : NULL, round % 3 == 1};
    matmul(a, b, c, batch, rows, depth, columns, finish, threads);
    record(c, batch * rows * columns);
}

/* The sizes need not fit together: a window may lie anywhere, even wholly in the padding. */
static Axis any_axis(void)
{
    Axis axis;
    axis.pixels = below(13);
    axis.windows = below(13);
    axis.taps = 1 + below(4);
    axis.stride = 1 + below(3);
    axis.dilation = 1 + below(2);
    axis.pad = below(4);
    return axis;
}

static void try_images(int round)
{
    Windows w;
    w.batch = below(4);
    w.channels = 1 + below(round % 2 ? 3 : 70);
    w.filters = 1 + below(40);
    w.y = any_axis();
    w.x = any_axis();
    size_t pixels = w.batch * w.y.pixels * w.x.pixels;
    size_t windows = w.batch * w.y.windows * w.x.windows;
    size_t depth = w.y.taps * w.x.taps * w.channels;
    float *image = noise(pixels * w.channels, 1), *features = blank(windows * w.filters);
    float *pooled = blank(windows * w.channels);
    Finish finish = {noise(w.filters, 1), round % 2};
    float *kernel = packed_noise(1, depth, w.filters, false);
    check(conv(&w, image, kernel, features, finish, threads));
    record(features, windows * w.filters);
    Windows p = {w.batch, w.filters, 0, w.x, w.y}; /* pooled in passing, and apart */
    p.y.pixels = w.y.windows;
    p.x.pixels = w.x.windows;
    float *together = blank(windows * w.filters), *apart = blank(windows * w.filters);
    check(conv_pool(&w, image, kernel, finish, &p, round % 3 == 1, together, threads));
    pool(&p, features, apart, round % 3 == 1, threads);
    isa->canonicalize(together, windows * w.filters);
    isa->canonicalize(apart, windows * w.filters);
    check(!memcmp(together, apart, windows * w.filters * sizeof(float)));
    check(conv_transpose(&w, features, packed_noise(1, w.filters, depth, true), image, threads));
    record(image, pixels * w.channels);
    pool(&w, image, pooled, round % 3 == 0, threads);
    record(pooled, windows * w.channels);
    max_pool_gradient(&w, image, pooled, pooled, blank(pixels * w.channels), threads);
}

static Weights any_weights(size_t columns, size_t inputs, size_t units)
{
    Weights weights;
    weights.w = noise(columns * inputs, 0.3f);
    weights.r = noise(columns * units, 2.0f / (float)(units + 3));
    weights.w_bias = noise(columns, 1);
    weights.r_bias = noise(columns, 1);
    return weights;
}

static void try_rnn(int round)
{
    bool wide = round % 17 == 0, many = round % 13 == 0; /* threads share steps; or rows */
    Layer l = {.mode = round % 4};
    l.reverse = below(2);
    l.batch = wide ? 1 + below(3) : many ? 60 + below(30) : below(15);
    l.steps = wide ? 3 : below(many ? 12 : 30);
    l.inputs = 1 + below(20);
    l.units = wide ? 363 + below(9) : 1 + below(many ? 80 : 36);
    l.y_width = l.units;
    size_t columns = gate_count(l.mode) * l.units, states = l.batch * l.units;
    size_t places = l.batch * l.steps;
    int32_t *lengths = (int32_t *)blank(l.batch);
    for (size_t row = 0; row < l.batch; row++)
        lengths[row] = (int32_t)below(l.steps + 1);
    l.lengths = round % 3 ? lengths : NULL;
    l.x = noise(places * l.inputs, 2);
    l.h0 = noise(states, 1);
    l.y = blank(places * l.units);
    l.record = blank(places * record_width(l.mode, l.units));
    Weights weights = any_weights(columns, l.inputs, l.units);
    float *packed = blank(packed_rnn_size(l.mode, l.inputs, l.units));
    float *h = blank(states), *c = noise(states, 1);
    pack_rnn(l.mode, l.inputs, l.units, &weights, packed, threads);
    check(rnn_forward(&l, packed, h, c, threads));
    record(l.y, places * l.units);
    record(h, states);
    record(c, states);

    Gradients g = {.dy = l.y, .dh = h, .dc = c};
    g.dx = round % 5 ? noise(places * l.inputs, 0) : NULL;
    g.weights = any_weights(columns, l.inputs, l.units);
    check(rnn_backward(&l, &weights, &g, threads)); /* its bits are not frozen */
}

static bool count_down(void *looks) { return --*(int *)looks < 0; }

int main(int count, char **arguments)
{
    check(count >= 3 && select_isa(arguments[1]));
    threads = atoi(arguments[2]);
    enter_float_mode(false);
    void (*trials[])(int) = {try_functions, try_reductions, try_matmul, try_images, try_rnn};
    for (int round = 0; round < 70; round++)
        for (int i = 0; i < 5; i++) {
            int looks = round;
            Watch watch = {.should_stop = count_down, .context = &looks};
            if (count > 3)
                start_watch(&watch);
            trials[i](round);
            end_watch(&watch);
            while (buffer_count)
                free(buffers[--buffer_count]);
        }
    printf("%016llx\n", (unsigned long long)digest);
    return 0;
}
