/* nnops.kernels._native. See _native.pyi. */
#include "call.h"

#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
#define PARSE(...)                             \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) \
    return NULL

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

#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(select_isa), ENTRY(isa), ENTRY(address), ENTRY(call_until), {NULL, NULL, 0, NULL}};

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
