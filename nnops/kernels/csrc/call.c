#include "call.h"

#include <pthread.h>

/* Each look at the signals may wait 5 ms for the GIL, if another thread is running Python. */
enum { SIGNAL_INTERVAL_NS = 50000000 };

static unsigned long main_thread; /* the only one on which Python runs signal handlers */
static unsigned forks;
static _Thread_local const volatile char *stop_flag;

static int adopt_this_thread(void *unused)
{
    main_thread = PyThread_get_thread_ident();
    return 0;
}

static void after_fork(void)
{
    adopt_this_thread(NULL);
    forks++;
}

int find_main_thread(void)
{
    /* The import may be on any thread, but pending calls run on the main one. */
    if (!pthread_atfork(NULL, NULL, after_fork) && !Py_AddPendingCall(adopt_this_thread, NULL))
        return 0;
    PyErr_SetString(PyExc_ImportError, "the kernel could not register its callbacks");
    return -1;
}

void require(Call *call, bool condition, const char *message)
{
    if (!call->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, message);
        call->failed = true;
    }
}

void *borrow(Call *call, PyObject *object, const char *name, int flags, size_t **shape, int rank)
{
    if (call->failed || (flags & OPTIONAL && object == Py_None))
        return NULL;
    call->failed = true; /* until proven otherwise */
    Py_buffer *view = &call->views[call->count];
    int request = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (flags & WRITE ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, view, request))
        return NULL;
    call->count++;
    if ((flags & INT64 ? !strchr("lq", *view->format) || view->itemsize != 8 : strcmp(view->format, "f")) ||
        (view->len && (uintptr_t)view->buf % view->itemsize))
        return PyErr_Format(PyExc_TypeError, "%s must be an aligned %s array, got format '%s'",
                            name, flags & INT64 ? "int64" : "float32", view->format);
    if (view->ndim != rank)
        return PyErr_Format(PyExc_ValueError, "%s must have %d axes, got %d", name, rank,
                            view->ndim);
    for (int axis = 0; axis < rank; axis++) {
        size_t size = (size_t)view->shape[axis];
        if (*shape[axis] != UNKNOWN && *shape[axis] != size)
            return PyErr_Format(PyExc_ValueError, "axis %d of %s must have size %zu, got %zu", axis,
                                name, *shape[axis], size);
        *shape[axis] = size;
    }
    call->failed = false;
    return view->buf;
}

static void leave_python(Call *call)
{
    call->thread = PyEval_SaveThread();
    call->float_mode = enter_float_mode();
}

static void enter_python(Call *call)
{
    restore_float_mode(call->float_mode);
    PyEval_RestoreThread(call->thread);
}

static bool a_handler_raises(Call *call)
{
    unsigned forks_before = forks;
    enter_python(call);
    call->failed = PyErr_CheckSignals() < 0;
    if (!call->failed && forks != forks_before) { /* the workers' tasks stayed in the parent */
        PyErr_SetString(PyExc_RuntimeError, "a process forked by a signal handler cannot finish "
                                            "the kernel call that the signal interrupted");
        call->failed = true;
    }
    leave_python(call);
    return call->failed;
}

static bool should_stop(void *context)
{
    Call *call = context;
    if (call->stop_flag && *call->stop_flag)
        return true;
    return PyThread_get_thread_ident() == main_thread && a_handler_raises(call);
}

PyObject *call_until(const volatile char *flag, PyObject *function, PyObject *arguments)
{
    const volatile char *outer = stop_flag;
    stop_flag = flag;
    PyObject *result = PyObject_CallObject(function, arguments);
    stop_flag = outer;
    return result;
}

bool begin_work(Call *call, int threads)
{
    require(call, threads >= 1, "threads must be at least 1");
    if (call->failed)
        return false;
    call->stop_flag = stop_flag;
    call->watch.should_stop = should_stop;
    call->watch.context = call;
    call->watch.interval_ns = SIGNAL_INTERVAL_NS;
    if (stop_flag && *stop_flag)
        call->watch.stopped = true;
    start_watch(&call->watch);
    leave_python(call);
    return true;
}

bool end_work(Call *call)
{
    if (call->thread) {
        end_watch(&call->watch);
        enter_python(call);
    }
    if (!call->failed && call->watch.stopped)
        PyErr_SetString(PyExc_RuntimeError, "the kernel call was interrupted");
    return !call->failed && !call->watch.stopped;
}

PyObject *end_call(Call *call, bool enough_memory)
{
    const bool finished = end_work(call);
    while (call->count)
        PyBuffer_Release(&call->views[--call->count]);
    return !finished ? NULL : enough_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}
