/* Each kernel as an instruction. The planner's rows give the arguments in the order read here. */
#include "fused.h"
#include "program.h"
#include "rnn.h"

#define ENTRY(name) static void run_##name(Arguments *in)
#define SIZE(name) const size_t name = NEXT(in)
#define ARRAY(type, name) type *name = NEXT_ADDRESS(in)

static void needs_memory(Arguments *in, bool was_enough)
{
    if (!was_enough)
        in->failure.error = NO_MEMORY;
}

/* The rank, the sizes, and then each operand's strides. */
static void read_layout(Arguments *in, Layout *layout, size_t operands)
{
    layout->operands = operands;
    layout->rank = NEXT(in);
    for (size_t axis = 0; axis < layout->rank; axis++)
        layout->sizes[axis] = NEXT(in);
    for (size_t i = 0; i < operands; i++)
        for (size_t axis = 0; axis < layout->rank; axis++)
            layout->strides[i][axis] = NEXT(in);
}

static Matrix read_matrix(Arguments *in)
{
    ARRAY(const float, at);
    SIZE(rows); SIZE(columns); SIZE(stride); SIZE(is_transposed);
    return (Matrix){at, rows, columns, stride, is_transposed};
}

static Finish read_finish(Arguments *in)
{
    ARRAY(const float, bias);
    return (Finish){bias, NEXT(in)};
}

static Axis read_axis(Arguments *in)
{
    SIZE(pixels); SIZE(windows); SIZE(taps); SIZE(stride); SIZE(dilation); SIZE(pad);
    return (Axis){pixels, windows, taps, stride, dilation, pad};
}

static Windows read_windows(Arguments *in)
{
    SIZE(batch); SIZE(channels); SIZE(filters);
    Axis y = read_axis(in);
    return (Windows){batch, channels, filters, y, read_axis(in)};
}

ENTRY(store)
{
    ARRAY(void, to);
    SIZE(bytes);
    const int64_t value = NEXT(in);
    bytes == 4 ? memcpy(to, &(int32_t){(int32_t)value}, 4) : memcpy(to, &value, 8);
}

ENTRY(arange)
{
    ARRAY(int64_t, y);
    SIZE(count);
    EACH_SPAN(first, last, count)
        for (size_t i = first; i < last; i++)
            y[i] = i;
}

ENTRY(copy)
{
    ARRAY(void, to); ARRAY(const void, from);
    SIZE(bytes);
    Layout layout;
    read_layout(in, &layout, 2);
    copy(&layout, to, from, bytes, in->threads);
}

ENTRY(fused)
{
    Chain chain;
    chain.links = NEXT_ADDRESS(in);
    chain.length = NEXT(in);
    chain.slots = NEXT(in);
    chain.cost = NEXT(in);
    chain.keeps_rows = NEXT(in);
    SIZE(inputs); SIZE(outputs);
    for (size_t i = 0; i < inputs; i++)
        chain.inputs[i] = NEXT_ADDRESS(in);
    for (size_t i = 0; i < outputs; i++)
        chain.outputs[i] = NEXT_ADDRESS(in);
    read_layout(in, &chain.layout, inputs);
    Outcome outcome = run_chain(&chain, in->threads);
    if (outcome != FUSED_DONE)
        in->failure.error = outcome == FUSED_NO_MEMORY ? NO_MEMORY : DIVISION_BY_ZERO;
}

ENTRY(canonicalize)
{
    ARRAY(float, x);
    canonicalize_nans(x, NEXT(in), in->threads);
}

ENTRY(reduce)
{
    ARRAY(void, y); ARRAY(const void, x);
    SIZE(kind); SIZE(on_integers); SIZE(outer); SIZE(terms); SIZE(inner);
    needs_memory(in, reduce(&(Reduction){kind, on_integers, x, y, outer, terms, inner}, in->threads));
}

/* Fails with the least value, the greatest and the limit, unless all are from 0 to below that. */
ENTRY(check_range)
{
    ARRAY(const int64_t, x);
    SIZE(count);
    const int64_t limit = NEXT(in), error = NEXT(in);
    int64_t low = INT64_MAX, high = INT64_MIN;
    EACH_SPAN(first, last, count)
        for (size_t i = first; i < last; i++) {
            low = MIN(low, x[i]);
            high = MAX(high, x[i]);
        }
    if (low < 0 || high >= limit)
        in->failure = (Failure){error, {low, high, limit}};
}

static Lookup read_lookup(Arguments *in)
{
    ARRAY(void, table); ARRAY(void, chosen); ARRAY(const int64_t, indices);
    SIZE(outer); SIZE(size); SIZE(count); SIZE(width);
    return (Lookup){table, chosen, indices, outer, size, count, width};
}

ENTRY(take)
{
    Lookup lookup = read_lookup(in);
    take(&lookup, in->threads);
}

ENTRY(scatter_add)
{
    Lookup lookup = read_lookup(in);
    scatter_add(&lookup, in->threads);
}

ENTRY(scatter_add_integers)
{
    Lookup lookup = read_lookup(in);
    scatter_add_integers(&lookup);
}

ENTRY(argsort)
{
    ARRAY(int64_t, y); ARRAY(const void, x);
    SIZE(on_integers); SIZE(descending); SIZE(rows); SIZE(terms); SIZE(count);
    const Sorting sorting = {y, x, on_integers, descending, rows, terms, count};
    needs_memory(in, argsort(&sorting, in->threads));
}

ENTRY(random)
{
    ARRAY(float, y); ARRAY(const uint64_t, key);
    draw_uniform(key, y, NEXT(in), in->threads);
}

ENTRY(pack)
{
    ARRAY(float, packed);
    pack_matrix(read_matrix(in), packed, in->threads);
}

ENTRY(matmul)
{
    ARRAY(float, c); ARRAY(const float, packed);
    SIZE(columns);
    Matrix a = read_matrix(in);
    matmul(a, packed, c, columns, read_finish(in), in->threads);
}

ENTRY(batched_matmul)
{
    ARRAY(float, c);
    Matrix a = read_matrix(in), b = read_matrix(in);
    Layout batch;
    read_layout(in, &batch, 2);
    needs_memory(in, batched_matmul(&batch, a, b, c, in->threads));
}

ENTRY(conv)
{
    ARRAY(float, features); ARRAY(const float, image); ARRAY(const float, packed);
    Windows w = read_windows(in);
    needs_memory(in, conv(&w, image, packed, features, read_finish(in), in->threads));
}

ENTRY(conv_pool)
{
    ARRAY(float, pooled); ARRAY(const float, image); ARRAY(const float, packed);
    Windows w = read_windows(in);
    Finish finish = read_finish(in);
    Windows pooling = read_windows(in);
    needs_memory(in, conv_pool(&w, image, packed, finish, &pooling, NEXT(in), pooled, in->threads));
}

ENTRY(conv_transpose)
{
    ARRAY(float, image); ARRAY(const float, features); ARRAY(const float, packed);
    Windows w = read_windows(in);
    needs_memory(in, conv_transpose(&w, features, packed, image, in->threads));
}

ENTRY(conv_kernel_gradient)
{
    ARRAY(float, gradient); ARRAY(const float, image); ARRAY(const float, dy);
    Windows w = read_windows(in);
    needs_memory(in, conv_kernel_gradient(&w, image, dy, gradient, in->threads));
}

ENTRY(depthwise)
{
    ARRAY(float, features); ARRAY(const float, image); ARRAY(const float, kernel);
    Windows w = read_windows(in);
    needs_memory(in, depthwise(&w, image, kernel, features, read_finish(in), in->threads));
}

ENTRY(depthwise_input_gradient)
{
    ARRAY(float, image); ARRAY(const float, dy); ARRAY(const float, kernel);
    Windows w = read_windows(in);
    depthwise_input_gradient(&w, dy, kernel, image, in->threads);
}

ENTRY(depthwise_kernel_gradient)
{
    ARRAY(float, gradient); ARRAY(const float, image); ARRAY(const float, dy);
    Windows w = read_windows(in);
    needs_memory(in, depthwise_kernel_gradient(&w, image, dy, gradient, in->threads));
}

ENTRY(pool)
{
    ARRAY(float, features); ARRAY(const float, image);
    Windows w = read_windows(in);
    pool(&w, image, features, NEXT(in), in->threads);
}

ENTRY(pool_gradient)
{
    ARRAY(float, dx); ARRAY(const float, image); ARRAY(const float, peaks); ARRAY(const float, dy);
    Windows w = read_windows(in);
    pool_gradient(&w, image, peaks, dy, dx, in->threads);
}

static Weights read_weights(Arguments *in)
{
    ARRAY(float, w); ARRAY(float, r); ARRAY(float, w_bias); ARRAY(float, r_bias);
    return (Weights){w, r, w_bias, r_bias};
}

static Layer read_layer(Arguments *in)
{
    SIZE(mode); SIZE(batch); SIZE(steps); SIZE(inputs); SIZE(units); SIZE(reverse); SIZE(y_width);
    ARRAY(const int64_t, lengths); ARRAY(const float, x); ARRAY(const float, h0);
    ARRAY(float, y); ARRAY(float, record);
    return (Layer){mode, batch, steps, inputs, units, reverse, y_width, lengths, x, h0, y, record};
}

ENTRY(pack_rnn)
{
    ARRAY(float, packed);
    SIZE(mode); SIZE(inputs); SIZE(units);
    Weights weights = read_weights(in);
    pack_rnn(mode, inputs, units, &weights, packed, in->threads);
}

ENTRY(rnn_forward)
{
    Layer layer = read_layer(in);
    ARRAY(const float, packed); ARRAY(float, h); ARRAY(float, c);
    needs_memory(in, rnn_forward(&layer, packed, h, c, in->threads));
}

ENTRY(rnn_backward)
{
    Layer layer = read_layer(in);
    Weights weights = read_weights(in);
    ARRAY(const float, dy); ARRAY(float, dh); ARRAY(float, dc); ARRAY(float, dx);
    Gradients gradients = {dy, dh, dc, dx, read_weights(in)};
    needs_memory(in, rnn_backward(&layer, &weights, &gradients, in->threads));
}

#define LISTED(name) {#name, run_##name}

const Entry ENTRIES[] = {
    LISTED(store), LISTED(arange), LISTED(copy), LISTED(fused), LISTED(canonicalize),
    LISTED(reduce), LISTED(check_range), LISTED(take), LISTED(scatter_add), LISTED(random),
    LISTED(pack), LISTED(matmul), LISTED(batched_matmul), LISTED(conv), LISTED(conv_pool),
    LISTED(conv_transpose), LISTED(conv_kernel_gradient), LISTED(pool), LISTED(pool_gradient),
    LISTED(pack_rnn), LISTED(rnn_forward), LISTED(rnn_backward),
    LISTED(scatter_add_integers), LISTED(argsort), LISTED(depthwise),
    LISTED(depthwise_input_gradient), LISTED(depthwise_kernel_gradient), {0}};
