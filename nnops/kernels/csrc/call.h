/* A call from Python: the work runs without the GIL, and Ctrl-C can stop it. */
#ifndef NNOPS_CALL_H
#define NNOPS_CALL_H

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

typedef struct {
    bool failed; /* an exception is set, and later checks do nothing */
    PyThreadState *thread;
    uint64_t float_mode; /* the caller's */
    const volatile char *stop_flag;
    Watch watch;
} Call;

/* To be called once, at import. Returns -1 on failure. */
int find_main_thread(void);

/* Calls `function`. Its work fails as soon as `*flag` is set, which any thread may do. */
PyObject *call_until(const volatile char *flag, PyObject *function, PyObject *arguments);

/* If every check passed, releases the GIL, sets the floating-point mode and returns true. On the
 * main thread, signal handlers run during the work, and one that raises interrupts it. */
bool begin_work(Call *, int threads);

/* Takes the GIL again. False if an exception is set. */
bool end_work(Call *);

/* ---- plan.c ---- */

int add_plan_type(PyObject *module);

#endif
