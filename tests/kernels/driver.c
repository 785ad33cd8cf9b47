/* Runs every kernel on random odd shapes, without Python, and prints two digests of the results:
 * that of the arithmetic which files record, and that of the kernels which only training uses.
 * Buffers have their exact sizes, so that a sanitizer sees any step outside them.
 *
 * usage: driver ISA THREADS [interrupt]
 * With a third argument every trial is interrupted at some point, and the digests mean nothing.
 */
#include <stdio.h>

#include "fused.h"
#include "rnn.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static uint64_t seed = 1, arithmetic = 0xcbf29ce484222325, training = 0xcbf29ce484222325;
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

static void mix(uint64_t *digest, const void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        *digest = (*digest ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3;
}

static void record(float *y, size_t count)
{
    canonicalize_nans(y, count, threads);
    mix(&arithmetic, y, count * sizeof(float));
}

static void record_training(float *y, size_t count)
{
    canonicalize_nans(y, count, threads);
    mix(&training, y, count * sizeof(float));
}

static void check(bool done)
{
    if (!done && !interrupted())
        abort();
}

/* y = operation(a, b), where `b` may be NULL. */
static void map(Operation operation, const float *a, const float *b, float *y, size_t rows,
                size_t columns)
{
    const Link links[] = {
        {DO_load, .slot = 0, .output = -1, .operands = {0, -1, -1}},
        {DO_load, .slot = 1, .output = -1, .operands = {1, -1, -1}},
        {operation, .output = 0, .operands = {0, b ? 1 : -1, -1}},
    };
    Chain chain = {.links = links, .length = COUNT(links), .slots = 2, .cost = 64,
                   .layout = {2, 2, {rows, columns}, {{columns, 1}, {columns, 1}}},
                   .inputs = {(const char *)a, (const char *)(b ? b : a)}, .outputs = {(char *)y},
                   .keeps_rows = operation == DO_softmax || operation == DO_log_softmax};
    check(run_chain(&chain, threads) == FUSED_DONE);
}

static void try_functions(int round)
{
    const Operation functions[] = {DO_exp,     DO_log, DO_log1p, DO_expm1, DO_tanh,
                                   DO_sigmoid, DO_erf, DO_sin,   DO_cos,   DO_relu};
    size_t count = below(round % 8 ? 40 : 30000);
    float *x = round % 3 ? noise(count, round % 3 == 1 ? 4 : 110) : wild(count), *y = blank(count);
    for (size_t i = 0; i < COUNT(functions); i++) {
        map(functions[i], x, NULL, y, 1, count);
        record(y, count);
    }
    map(DO_power, x, noise(count, 3), y, 1, count);
    record(y, count);
}

static void try_reductions(int round)
{
    size_t outer = below(9), terms = below(300), inner = round % 2 ? 1 : below(300);
    size_t count = outer * terms * inner;
    float *x = noise(count, round % 5 ? 9 : 0x1p-125f);
    float *y = blank(count), *totals = blank(outer * inner);
    check(reduce(&(Reduction){REDUCE_sum, false, x, totals, outer, terms, inner}, threads));
    record(totals, outer * inner);
    check(reduce(&(Reduction){REDUCE_cumsum, false, x, y, outer, terms, inner}, threads));
    record(y, count);
    map(round % 4 < 2 ? DO_log_softmax : DO_softmax, x, NULL, y, outer * inner, terms);
    record(y, count);
}

static Matrix matrix(const float *at, size_t rows, size_t columns, bool transposed)
{
    return (Matrix){at, rows, columns, transposed ? rows : columns, transposed};
}

static float *packed_noise(size_t batch, size_t depth, size_t columns, bool transposed)
{
    float *packed = blank(batch * packed_size(depth, columns));
    float *matrices = noise(batch * depth * columns, 1);
    for (size_t i = 0; i < batch; i++)
        pack_matrix(matrix(matrices + i * depth * columns, depth, columns, transposed),
                    packed + i * packed_size(depth, columns), threads);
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
    for (size_t i = 0; i < batch; i++)
        matmul(matrix(a + i * rows * depth, rows, depth, false), b + i * packed_size(depth, columns),
               c + i * rows * columns, columns, finish, threads);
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

    float *dx = blank(pixels * w.channels), *dkernel = blank(depth * w.filters);
    pool_gradient(&w, image, round % 3 == 0 ? NULL : pooled, pooled, dx, threads);
    record_training(dx, pixels * w.channels);
    check(conv_kernel_gradient(&w, image, features, dkernel, threads));
    record_training(dkernel, depth * w.filters);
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
    int64_t *lengths = (int64_t *)blank(2 * l.batch);
    for (size_t row = 0; row < l.batch; row++)
        lengths[row] = (int64_t)below(l.steps + 1);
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
    check(rnn_backward(&l, &weights, &g, threads));
    record_training(g.dx, g.dx ? places * l.inputs : 0);
    record_training(g.dh, states);
    record_training(g.dc, states);
    record_training(g.weights.w, columns * l.inputs);
    record_training(g.weights.r, columns * l.units);
    record_training(g.weights.w_bias, columns);
    record_training(g.weights.r_bias, columns);
}

/* Huge terms that cancel, among small ones: even a sum in float64 then shows its order. */
static float *cancelling(size_t rows, size_t terms, size_t inner)
{
    float *x = noise(rows * terms * inner, 1);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < terms / 2 * inner; i += 97)
            x[(row * terms + terms / 2) * inner + i] = -(x[row * terms * inner + i] *= 0x1p40f);
    return x;
}

static void try_long_sums(int round)
{
    size_t outer = below(4), terms = below(1100), inner = round % 2 ? 1 : below(round % 8 ? 40 : 300);
    float *x = cancelling(outer, terms, inner), *y = blank(outer * terms * inner);
    float *totals = blank(outer * inner);
    check(reduce(&(Reduction){REDUCE_blocked_sum, false, x, totals, outer, terms, inner}, threads));
    record_training(totals, outer * inner);
    check(reduce(&(Reduction){REDUCE_reverse_cumsum, false, x, y, outer, terms, inner}, threads));
    record_training(y, outer * terms * inner);
}

static void try_lookups(int round)
{
    size_t outer = below(3), size = 1 + below(9), count = below(60), width = below(round % 4 ? 9 : 600);
    int64_t *indices = (int64_t *)blank(2 * count);
    for (size_t i = 0; i < count; i++)
        indices[i] = (int64_t)below(size);
    float *table = noise(outer * size * width, 1), *chosen = noise(outer * count * width, 1);
    Lookup lookup = {table, chosen, indices, outer, size, count, width * sizeof(float)};
    scatter_add(&lookup, threads);
    record_training(table, outer * size * width);
    take(&lookup, threads);
    record_training(chosen, outer * count * width);
}

static void try_transposed_products(int round)
{
    size_t batch = below(4), rows = below(round % 3 ? 14 : 70), columns = below(70);
    size_t depth = below(round % 5 ? 40 : 700);
    Matrix a = matrix(noise(batch * rows * depth, round % 7 ? 1 : 0x1p-127f), rows, depth, round % 4);
    Matrix b = matrix(noise(batch * depth * columns, 1), depth, columns, round % 2);
    Layout layout = {2, 2, {batch, 1}, {{rows * depth}, {round % 3 ? depth * columns : 0}}};
    float *c = blank(batch * rows * columns);
    check(batched_matmul(&layout, a, b, c, threads));
    record_training(c, batch * rows * columns);
}

/* A kernel's gradient over enough windows for several blocks. */
static void try_many_windows(int round)
{
    size_t side = 5 + below(20), channels = 1 + below(5), filters = 1 + below(20);
    Axis axis = {side, side, .taps = round % 3 ? 3 : 1, .stride = 1, .dilation = 1, round % 3 != 0};
    Windows w = {1 + round % 3, channels, filters, axis, axis};
    float *image = noise(w.batch * image_size(&w), 1), *dy = noise(w.batch * side * side * filters, 1);
    float *gradient = blank(axis.taps * axis.taps * channels * filters);
    check(conv_kernel_gradient(&w, image, dy, gradient, threads));
    record_training(gradient, axis.taps * axis.taps * channels * filters);
}

/* With x read backwards or transposed, a scale for each column, and a shift for each row:
 *   t = x * scale;  total = blocked_sum(t);  d = t - (total + shift)
 *   y = where(d < scale, tanh(d), sqrt(abs(d)));  n = int16(d) */
static void try_chains(int round)
{
    size_t rows = below(round % 2 ? 200 : 9), columns = below(round % 2 ? 20 : 1200);
    size_t count = rows * columns;
    const bool is_transposed = round % 3 == 0;
    const float *x = noise(count, round % 5 ? 900 : 0x1p-125f), *scale = noise(columns, 2);
    const float *shift = noise(rows, 1);
    float *y = blank(count), *totals = blank(rows);
    int16_t *n = buffers[buffer_count++] = malloc(count * sizeof(int16_t));
    const Link links[] = {
        /*  0 */ {DO_load, TYPE_float32, false, 0, -1, {0, -1, -1}},
        /*  1 */ {DO_load, TYPE_float32, false, 1, -1, {1, -1, -1}},
        /*  2 */ {DO_load, TYPE_float32, true, 2, -1, {2, -1, -1}},
        /*  3 */ {DO_multiply, TYPE_float32, false, 3, -1, {0, 1, -1}},
        /*  4 */ {DO_blocked_sum, TYPE_float32, true, 0, 1, {3, -1, -1}},
        /*  5 */ {DO_add, TYPE_float32, true, 4, -1, {4, 2, -1}},
        /*  6 */ {DO_expand, TYPE_float32, false, 5, -1, {5, -1, -1}},
        /*  7 */ {DO_subtract, TYPE_float32, false, 4, -1, {3, 6, -1}},
        /*  8 */ {DO_less, TYPE_boolean, false, 3, -1, {7, 1, -1}},
        /*  9 */ {DO_tanh, TYPE_float32, false, 5, -1, {7, -1, -1}},
        /* 10 */ {DO_abs, TYPE_float32, false, 6, -1, {7, -1, -1}},
        /* 11 */ {DO_sqrt, TYPE_float32, false, 7, -1, {10, -1, -1}},
        /* 12 */ {DO_where, TYPE_float32, false, 0, 0, {8, 9, 11}},
        /* 13 */ {DO_float_to_int, TYPE_int16, false, 3, -1, {7, -1, -1}},
        /* 14 */ {DO_store, TYPE_int16, false, 0, 2, {13, -1, -1}},
    };
    const ptrdiff_t down = is_transposed ? 1 : -(ptrdiff_t)columns;
    const ptrdiff_t across = is_transposed ? (ptrdiff_t)rows : -1;
    x += is_transposed || !count ? 0 : count - 1;
    Chain chain = {.links = links, .length = COUNT(links), .slots = 8, .cost = 1000,
                   .layout = {2, 3, {rows, columns}, {{down, across}, {0, 1}, {1, 0}}},
                   .inputs = {(const char *)x, (const char *)scale, (const char *)shift},
                   .outputs = {(char *)y, (char *)totals, (char *)n}, .keeps_rows = true};
    check(run_chain(&chain, threads) == FUSED_DONE);
    record_training(y, count);
    record_training(totals, rows);
    mix(&training, n, count * sizeof(int16_t));
}

static bool count_down(void *looks) { return --*(int *)looks < 0; }

static void run_trials(void (*trials[])(int), int rounds, bool interrupts)
{
    for (int round = 0; round < rounds; round++)
        for (int i = 0; trials[i]; i++) {
            int looks = round;
            Watch watch = {.should_stop = count_down, .context = &looks};
            if (interrupts)
                start_watch(&watch);
            trials[i](round);
            end_watch(&watch);
            while (buffer_count)
                free(buffers[--buffer_count]);
        }
}

int main(int count, char **arguments)
{
    check(count >= 3 && select_isa(arguments[1]));
    threads = atoi(arguments[2]);
    enter_float_mode();
    /* All trials draw from one stream, so a new one goes into a list after these. */
    void (*forward[])(int) = {try_functions, try_reductions, try_matmul, try_images, try_rnn, NULL};
    void (*backward[])(int) = {try_long_sums,    try_lookups, try_transposed_products,
                               try_many_windows, try_chains,  NULL};
    run_trials(forward, 70, count > 3);
    run_trials(backward, 30, count > 3);
    printf("%016llx %016llx\n", (unsigned long long)arithmetic, (unsigned long long)training);
    return 0;
}
