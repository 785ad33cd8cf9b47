/* The `Plan` type: a planned program as a Python callable. See _native.pyi. */
#include "call.h"
#include "fused.h"
#include "program.h"

static PyObject *ndarray, *private_copy, *block_type;

/* Memory that a run has made, for an array to own. */
typedef struct {
    PyObject_HEAD
    void *memory;
    Py_ssize_t length;
} Block;

static int lend_block(PyObject *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, self, ((Block *)self)->memory, ((Block *)self)->length, 0, flags);
}

static void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static void free_block(PyObject *self)
{
    free_aligned(((Block *)self)->memory);
    free_object(self);
}

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* keeps the rest alive */
    const int32_t *code, *ranks, *results;
    const int64_t *registers;
    Py_ssize_t length, given, register_count, buffer_count;
    PyObject *dtypes, *callbacks;
    uint64_t last_shapes; /* a hash of those for which ... */
    size_t last_peak;     /* ... this much scratch was needed */
} Plan;

static PyObject *new_plan(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Plan *plan = (Plan *)PyType_GenericAlloc(type, 0);
    PyObject *constants;
    Py_ssize_t unused;
    if (plan && !PyArg_ParseTuple(args, "y#y#y#y#nO!O!O", &plan->code, &plan->length,
                                  &plan->registers, &plan->register_count, &plan->ranks,
                                  &plan->given, &plan->results, &unused, &plan->buffer_count,
                                  &PyTuple_Type, &plan->dtypes, &PyTuple_Type, &plan->callbacks,
                                  &constants))
        Py_CLEAR(plan);
    if (plan) {
        plan->arguments = Py_NewRef(args);
        plan->length /= sizeof(int32_t);
        plan->given /= sizeof(int32_t);
        plan->register_count /= sizeof(int64_t);
    }
    return (PyObject *)plan;
}

static void free_plan(PyObject *self)
{
    Py_XDECREF(((Plan *)self)->arguments);
    free_object(self);
}

typedef struct {
    Plan *plan;
    Call call;
    Py_buffer *views;
    Py_ssize_t borrowed;
    uint64_t shapes;
    Run run;
} State;

/* Puts each array's address and sizes in the next registers. A list stands for its one item. */
static bool borrow_all(State *s, PyObject *arrays, int64_t **next)
{
    for (Py_ssize_t i = 0, count = PyList_Size(arrays); i < count; i++) {
        PyObject *array = PyList_GetItem(arrays, i);
        Py_buffer *view = s->views + s->borrowed;
        if (PyList_CheckExact(array) && !(array = PyList_GetItem(array, 0)))
            return false;
        if (PyObject_GetBuffer(array, view, PyBUF_STRIDES))
            return false;
        if (!PyBuffer_IsContiguous(view, 'C') || (uintptr_t)view->buf & (view->itemsize - 1)) {
            PyBuffer_Release(view);
            PyObject *copy = PyObject_CallFunctionObjArgs(private_copy, array, NULL);
            int failed = !copy || PyObject_GetBuffer(copy, view, PyBUF_STRIDES);
            Py_XDECREF(copy);
            if (failed)
                return false;
        }
        if (view->ndim != s->plan->ranks[s->borrowed++])
            return PyErr_Format(PyExc_ValueError, "an array has the wrong rank");
        *(*next)++ = (intptr_t)view->buf;
        for (int axis = 0; axis < view->ndim; axis++)
            s->shapes = (s->shapes ^ (*(*next)++ = view->shape[axis])) * 0x9E3779B97F4A7C15;
    }
    return true;
}

/* The callback gets copies and gives arrays, so that no Python object points into the arena. */
static bool call_back(Plan *plan, Arguments *in, int count)
{
    PyObject *callback = PyTuple_GetItem(plan->callbacks, NEXT(in));
    const Py_ssize_t size_count = NEXT(in), input_count = NEXT(in);
    PyObject *given = PyTuple_New(size_count + input_count), *results = NULL;
    bool done = given != NULL;
    for (Py_ssize_t i = 0; done && i < size_count + input_count; i++) {
        const int64_t first = NEXT(in);
        PyObject *item = i < size_count ? PyLong_FromLongLong(first)
                                        : PyBytes_FromStringAndSize((char *)(intptr_t)first, NEXT(in));
        done = item && !PyTuple_SetItem(given, i, item);
    }
    done = done && (results = PyObject_CallObject(callback, given));
    for (Py_ssize_t i = 0; done && i < (count - 3 - size_count) / 2 - input_count; i++) {
        void *to = NEXT_ADDRESS(in);
        PyObject *array = PyList_GetItem(results, i);
        Py_buffer view;
        if ((done = array && !PyObject_GetBuffer(array, &view, PyBUF_STRIDES))) {
            done = !PyBuffer_ToContiguous(to, &view, NEXT(in), 'C'); /* which checks the length */
            PyBuffer_Release(&view);
        }
    }
    Py_XDECREF(given);
    Py_XDECREF(results);
    return done;
}

static bool run_on_host(Run *run, int count)
{
    State *s = run->context;
    PyEval_RestoreThread(s->call.thread); /* still in the kernel's floating-point mode */
    s->call.failed = !call_back(s->plan, &run->arguments, count);
    s->call.thread = PyEval_SaveThread();
    return !s->call.failed;
}

/* Each result is: its buffer, its place among `held` or -1, the register of its length, its rank,
 * and its sizes' registers. */
static PyObject *collect(State *s, PyObject *held)
{
    const Py_ssize_t count = PyTuple_Size(s->plan->dtypes);
    PyObject *outputs = PyList_New(0);
    const int32_t *x = s->plan->results;
    for (Py_ssize_t i = 0; outputs && i < count; i++, x += 4 + x[3]) {
        Block *block = (Block *)PyType_GenericAlloc((PyTypeObject *)block_type, 0);
        PyObject *shape = block ? PyTuple_New(x[3]) : NULL, *array = NULL;
        for (int axis = 0; shape && axis < x[3]; axis++) {
            PyObject *size = PyLong_FromLongLong(s->run.registers[x[4 + axis]]);
            if (!size || PyTuple_SetItem(shape, axis, size))
                Py_CLEAR(shape);
        }
        if (shape) {
            block->memory = s->run.buffers[x[0]].owned;
            block->length = s->run.registers[x[2]];
            s->run.buffers[x[0]].owned = NULL;
            array = PyObject_CallFunctionObjArgs(ndarray, shape, PyTuple_GetItem(s->plan->dtypes, i),
                                                 block, NULL);
        }
        if (!array || (x[1] < 0 ? PyList_Append(outputs, array)
                                : PyList_SetItem(PyList_GetItem(held, x[1]), 0, Py_NewRef(array))))
            Py_CLEAR(outputs);
        Py_XDECREF(array);
        Py_XDECREF(shape);
        Py_XDECREF((PyObject *)block);
    }
    return outputs;
}

/* Callback 0 takes the failures that are not the planner's own. */
static void raise_failure(const Plan *plan, Failure f)
{
    const long long v[] = {f.values[0], f.values[1], f.values[2]};
    PyObject *callback = PyTuple_GetItem(plan->callbacks, MAX(f.error, 0));
    PyObject *error = f.error < 0 ? PyObject_CallFunction(callback, "LLL", (long long)f.error, v[0], v[1])
                                  : PyObject_CallFunction(callback, "LLL", v[0], v[1], v[2]);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
}

static PyObject *run_plan(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    Plan *plan = (Plan *)self;
    if (count != 3 || !PyList_Check(args[0]) || !PyList_Check(args[1]) ||
        PyList_Size(args[0]) + PyList_Size(args[1]) != plan->given)
        return PyErr_Format(PyExc_TypeError, "a plan takes %zd arrays in two lists", plan->given);
    const int threads = (int)PyLong_AsLong(args[2]);
    State s = {.plan = plan, .shapes = 1};
    s.run = (Run){plan->code, plan->length, .host = run_on_host, .context = &s,
                  .arguments.threads = threads, .register_count = plan->register_count,
                  .buffer_count = plan->buffer_count};
    if (!(s.views = malloc(plan->given * sizeof(Py_buffer) + run_state_bytes(&s.run))))
        return PyErr_NoMemory();
    set_run_state(&s.run, s.views + plan->given, plan->registers);

    int64_t *next = s.run.registers;
    s.call.failed = PyErr_Occurred() || !borrow_all(&s, args[0], &next) || !borrow_all(&s, args[1], &next);
    if (!s.call.failed && plan->last_shapes != s.shapes) {
        plan->last_shapes = s.shapes;
        plan->last_peak = measure(&s.run);
    }
    const size_t peak = plan->last_peak;
    if (begin_work(&s.call, threads)) {
        open_arena(&s.run.arena, peak);
        execute(&s.run);
        close_arena(&s.run.arena);
    }
    PyObject *outputs = NULL;
    if (end_work(&s.call) && s.run.arguments.failure.error == NO_FAILURE)
        outputs = collect(&s, args[1]);
    else if (!PyErr_Occurred())
        raise_failure(plan, s.run.arguments.failure);
    free_buffers(&s.run);
    while (s.borrowed)
        PyBuffer_Release(s.views + --s.borrowed);
    free(s.views);
    return outputs;
}

static int add_names(PyObject *module, const char *title, const char *const *names, size_t count)
{
    PyObject *numbers = PyDict_New();
    for (size_t i = 0; numbers && i < count; i++) {
        PyObject *number = PyLong_FromSize_t(i);
        if (!number || PyDict_SetItemString(numbers, names[i], number))
            Py_CLEAR(numbers);
        Py_XDECREF(number);
    }
    int failed = PyModule_AddObjectRef(module, title, numbers);
    Py_XDECREF(numbers);
    return failed;
}

int add_plan_type(PyObject *module)
{
#define NAME(name) #name,
    const char *instructions[128] = {EACH_CONTROL(NAME)}, *operations[] = {EACH_OPERATION(NAME)};
    const char *reductions[] = {EACH_REDUCTION(NAME)}, *types[] = {EACH_TYPE(NAME)};
    const char *modes[] = {[RNN_RELU] = "rnn_relu", [RNN_TANH] = "rnn_tanh", [LSTM] = "lstm", [GRU] = "gru"};
    size_t count = CONTROLS;
    for (const Entry *entry = ENTRIES; entry->name; entry++)
        instructions[count++] = entry->name;

    static PyMethodDef methods[] = {{"run", (PyCFunction)(void (*)(void))run_plan, METH_FASTCALL}, {0}};
    static PyType_Slot plan_slots[] = {
        {Py_tp_new, new_plan}, {Py_tp_dealloc, free_plan}, {Py_tp_methods, methods}, {0}};
    static PyType_Slot block_slots[] = {
        {Py_bf_getbuffer, lend_block}, {Py_tp_dealloc, free_block}, {0}};
    static PyType_Spec plan = {"nnops.kernels._native.Plan", sizeof(Plan), 0, 0, plan_slots};
    static PyType_Spec block = {"nnops.kernels._native.Block", sizeof(Block), 0,
                                Py_TPFLAGS_DISALLOW_INSTANTIATION, block_slots};
    PyObject *numpy = PyImport_ImportModule("numpy"), *plan_type = NULL;
    int failed = !numpy || !(ndarray = PyObject_GetAttrString(numpy, "ndarray")) ||
                 !(private_copy = PyObject_GetAttrString(ndarray, "copy")) ||
                 !(block_type = PyType_FromSpec(&block)) || !(plan_type = PyType_FromSpec(&plan)) ||
                 PyModule_AddObjectRef(module, "Plan", plan_type) ||
                 add_names(module, "INSTRUCTIONS", instructions, count) ||
                 add_names(module, "OPERATIONS", operations, OPERATIONS) ||
                 add_names(module, "REDUCTIONS", reductions, REDUCTIONS) ||
                 add_names(module, "MODES", modes, GRU + 1) ||
                 add_names(module, "TYPES", types, TYPES);
    Py_XDECREF(numpy);
    Py_XDECREF(plan_type);
    return -failed;
}
