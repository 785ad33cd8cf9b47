#include "call.h"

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
    if (call_after_fork(after_fork) && !Py_AddPendingCall(adopt_this_thread, NULL))
        return 0;
    PyErr_SetString(PyExc_ImportError, "the kernel could not register its callbacks");
    return -1;
}

static void leave_python(Call *call)
{
    call->thread = PyEval_SaveThread();
    call->float_mode = enter_float_mode();
}

static void enter_python(Call *call)
{
    set_float_mode(call->float_mode);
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
    if (!call->failed && threads < 1)
        call->failed = !PyErr_Format(PyExc_ValueError, "threads must be at least 1");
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
