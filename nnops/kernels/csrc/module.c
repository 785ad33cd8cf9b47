/* nnops.kernels._native. Every size is read from the buffers themselves; see _native.pyi. */
#include "call.h"
#include "rnn.h"

#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
#define PARSE(...)                             \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) \
    return NULL
#define PANELS(columns) SIZE(ceil_div(columns, PANEL))

/* The place of `name` in a list that ends with NULL. */
static int look_up(Call *call, const char *name, const char *const *names)
{
    for (int i = 0; names[i]; i++)
        if (!strcmp(name, names[i]))
            return i;
    require(call, false, "the kernel has no function or mode of that name");
    return 0;
}

FUNCTION(select_isa)
{
    const char *cap;
    PARSE("s", &cap);
    return PyBool_FromLong(select_isa(cap));
}

FUNCTION(isa) { return PyUnicode_FromString(isa->name); }

FUNCTION(address)
{
    Py_buffer view;
    PARSE("y*", &view);
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

FUNCTION(call_until)
{
    Py_buffer flag;
    PyObject *function, *arguments;
    PARSE("w*OO!", &flag, &function, &PyTuple_Type, &arguments);
    PyObject *result = flag.len == 1 ? call_until(flag.buf, function, arguments)
                                     : PyErr_Format(PyExc_ValueError, "the flag must be one byte");
    PyBuffer_Release(&flag);
    return result;
}

/* Converts (taps, stride, dilation, pad). */
static int parse_axis(PyObject *tuple, Axis *axis)
{
    Py_ssize_t taps, stride, dilation, pad;
    if (!PyArg_Parse(tuple, "(nnnn)", &taps, &stride, &dilation, &pad))
        return 0;
    /* The upper bound keeps the position of every tap from overflowing. */
    if (taps < 1 || stride < 1 || dilation < 1 || pad < 0 ||
        (taps | stride | dilation | pad) >> 30) {
        PyErr_SetString(PyExc_ValueError,
                        "taps, stride and dilation start at 1, pad at 0, and all are below 2**30");
        return 0;
    }
    *axis = (Axis){UNKNOWN, UNKNOWN, taps, stride, dilation, pad};
    return 1;
}

#define UNKNOWN_WINDOWS {.batch = UNKNOWN, .channels = UNKNOWN, .filters = UNKNOWN}
#define IMAGE_SHAPE(w) &w.batch, &w.y.pixels, &w.x.pixels, &w.channels
#define FEATURES_SHAPE(w, last) &w.batch, &w.y.windows, &w.x.windows, &w.last

FUNCTION(max_pool_gradient)
{
    PyObject *image, *peaks, *dy, *dx;
    Windows w = UNKNOWN_WINDOWS;
    int threads;
    PARSE("OOOOO&O&i", &image, &peaks, &dy, &dx, parse_axis, &w.y, parse_axis, &w.x, &threads);
    Call call = {0};
    const float *x = BORROW(&call, image, READ, IMAGE_SHAPE(w));
    const float *y = BORROW(&call, peaks, READ, FEATURES_SHAPE(w, channels));
    const float *from = BORROW(&call, dy, READ, FEATURES_SHAPE(w, channels));
    float *to = BORROW(&call, dx, WRITE, IMAGE_SHAPE(w));
    if (begin_work(&call, threads))
        pool_gradient(&w, x, y, from, to, threads);
    return end_call(&call, true);
}

static const char *const MODES[] = {
    [RNN_RELU] = "rnn_relu", [RNN_TANH] = "rnn_tanh", [LSTM] = "lstm", [GRU] = "gru", NULL};

/* Converts (w, r, w_bias, r_bias) to four objects. */
static int parse_weights(PyObject *tuple, PyObject **four)
{
    return PyArg_UnpackTuple(tuple, "weights", 4, 4, four, four + 1, four + 2, four + 3);
}

static Weights borrow_weights(Call *call, PyObject **four, int flags, Layer *layer)
{
    PyObject *w = four[0], *r = four[1], *w_bias = four[2], *r_bias = four[3];
    size_t columns = UNKNOWN;
    Weights weights;
    weights.w = BORROW(call, w, flags, &columns, &layer->inputs);
    weights.r = BORROW(call, r, flags, &columns, &layer->units);
    weights.w_bias = BORROW(call, w_bias, flags, &columns);
    weights.r_bias = BORROW(call, r_bias, flags, &columns);
    require(call, columns && columns == gate_count(layer->mode) * layer->units,
            "the weights must have a row for each gate of each unit");
    return weights;
}

static float *borrow_packed_rnn(Call *call, PyObject *packed, int flags, const Layer *layer)
{
    return BORROW(call, packed, flags, SIZE(layer->inputs + layer->units + 2),
                  PANELS(gate_count(layer->mode) * layer->units), SIZE(PANEL));
}

/* Borrows (mode, direction, x, lengths, h0, y, record). The caller frees `lengths`, which is a
 * copy so that no other thread can change it once it is checked. */
static Layer borrow_layer(Call *call, PyObject *tuple, int flags)
{
    const char *mode;
    int direction;
    PyObject *x, *lengths, *h0, *y, *record;
    Layer l = {.batch = UNKNOWN, .steps = UNKNOWN, .inputs = UNKNOWN, .units = UNKNOWN,
               .y_width = UNKNOWN};
    call->failed =
        !PyArg_ParseTuple(tuple, "siOOOOO", &mode, &direction, &x, &lengths, &h0, &y, &record);
    if (call->failed)
        return l;
    l.mode = look_up(call, mode, MODES);
    l.reverse = direction == 1;
    l.x = BORROW(call, x, READ, &l.batch, &l.steps, &l.inputs);
    l.h0 = BORROW(call, h0, READ, &l.batch, &l.units);
    l.y = BORROW(call, y, flags, &l.batch, &l.steps, &l.y_width);
    l.record = BORROW(call, record, flags == WRITE ? WRITE | OPTIONAL : READ, &l.steps, &l.batch,
                      SIZE(record_width(l.mode, l.units)));
    require(call, l.inputs && l.units, "there must be at least one input and one unit");
    require(call, (direction == 0 || direction == 1) && l.y_width >= (direction + 1u) * l.units,
            "y has no columns for this direction");
    const int64_t *given = BORROW(call, lengths, INT64 | OPTIONAL, &l.batch);
    if (call->failed)
        return l;
    l.y += direction * l.units;
    if (given) {
        int64_t *copy = (int64_t *)allocate_floats(2 * l.batch);
        call->failed = !copy && !PyErr_NoMemory();
        for (size_t row = 0; copy && row < l.batch; row++) {
            copy[row] = given[row];
            require(call, copy[row] >= 0 && (size_t)copy[row] <= l.steps,
                    "a length is out of range");
        }
        l.lengths = copy;
    }
    return l;
}

FUNCTION(pack_rnn)
{
    const char *mode;
    PyObject *four[4], *packed;
    int threads;
    PARSE("sO&Oi", &mode, parse_weights, four, &packed, &threads);
    Call call = {0};
    Layer l = {.mode = look_up(&call, mode, MODES), .inputs = UNKNOWN, .units = UNKNOWN};
    Weights weights = borrow_weights(&call, four, READ, &l);
    float *to = borrow_packed_rnn(&call, packed, WRITE, &l);
    if (begin_work(&call, threads))
        pack_rnn(l.mode, l.inputs, l.units, &weights, to, threads);
    return end_call(&call, true);
}

FUNCTION(rnn_forward)
{
    PyObject *layer, *packed, *h, *c;
    int threads;
    PARSE("O!OOOi", &PyTuple_Type, &layer, &packed, &h, &c, &threads);
    Call call = {0};
    Layer l = borrow_layer(&call, layer, WRITE);
    const float *weights = borrow_packed_rnn(&call, packed, READ, &l);
    float *state = BORROW(&call, h, WRITE, &l.batch, &l.units);
    float *cell = BORROW(&call, c, l.mode == LSTM ? WRITE : OPTIONAL, &l.batch, &l.units);
    bool done = begin_work(&call, threads) && rnn_forward(&l, weights, state, cell, threads);
    free((void *)l.lengths);
    return end_call(&call, done);
}

FUNCTION(rnn_backward)
{
    PyObject *layer, *values[4], *dy, *dh, *dc, *dx, *gradients[4];
    int threads;
    PARSE("O!O&OOOOO&i", &PyTuple_Type, &layer, parse_weights, values, &dy, &dh, &dc, &dx,
          parse_weights, gradients, &threads);
    Call call = {0};
    Layer l = borrow_layer(&call, layer, READ);
    Weights weights = borrow_weights(&call, values, READ, &l);
    Gradients g;
    g.dy = BORROW(&call, dy, READ, &l.batch, &l.steps, &l.y_width);
    g.dh = BORROW(&call, dh, WRITE, &l.batch, &l.units);
    g.dc = BORROW(&call, dc, l.mode == LSTM ? WRITE : OPTIONAL, &l.batch, &l.units);
    g.dx = BORROW(&call, dx, WRITE | OPTIONAL, &l.batch, &l.steps, &l.inputs);
    g.weights = borrow_weights(&call, gradients, WRITE, &l);
    bool done = false;
    if (begin_work(&call, threads)) {
        g.dy += l.reverse ? l.units : 0;
        done = rnn_backward(&l, &weights, &g, threads);
    }
    free((void *)l.lengths);
    return end_call(&call, done);
}

#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(select_isa), ENTRY(isa), ENTRY(address), ENTRY(call_until), ENTRY(max_pool_gradient),
    ENTRY(pack_rnn), ENTRY(rnn_forward), ENTRY(rnn_backward),
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "nnops.kernels._native",
    .m_doc = "Fixed-order float32 kernels. Use them through nnops.kernels.",
    .m_methods = functions,
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, add_plan_type}, {0}},
};

PyMODINIT_FUNC PyInit__native(void)
{
    return find_main_thread() ? NULL : PyModuleDef_Init(&definition);
}
