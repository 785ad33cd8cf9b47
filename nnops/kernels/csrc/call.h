/* A call from Python: buffers are borrowed and checked, then the work runs without the GIL. */
#ifndef NNOPS_CALL_H
#define NNOPS_CALL_H

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

enum { MAX_BUFFERS = 17 }; /* as many as rnn_backward takes */

typedef struct {
    Py_buffer views[MAX_BUFFERS];
    int count;
    bool failed; /* an exception is set, and later checks do nothing */
    PyThreadState *thread;
    uint64_t float_mode; /* the caller's */
    const volatile char *stop_flag;
    Watch watch;
} Call;

enum { READ = 0, WRITE = 1, OPTIONAL = 2, INT64 = 4 };

/* A size that the first buffer to have it will settle, and that later ones must match. */
#define UNKNOWN SIZE_MAX
#define SIZE(n) (&(size_t){n})

/* BORROW(call, object, flags, &rows, &columns) gives the data of a C-contiguous float32 array. */
#define BORROW(call, object, flags, ...)                            \
    borrow(call, object, #object, flags, (size_t *[]){__VA_ARGS__}, \
           sizeof((size_t *[]){__VA_ARGS__}) / sizeof(size_t *))

void *borrow(Call *, PyObject *object, const char *name, int flags, size_t **shape, int rank);
void require(Call *, bool condition, const char *message);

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

/* Undoes all of the above, and returns None or raises. */
PyObject *end_call(Call *, bool enough_memory);

#endif
