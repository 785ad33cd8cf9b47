/* nnops.kernels._native. See _native.pyi. */
#include "call.h"

static PyObject *py_select_isa(PyObject *module, PyObject *args)
{
    const char *cap;
    return PyArg_ParseTuple(args, "s", &cap) ? PyBool_FromLong(select_isa(cap)) : NULL;
}

static PyObject *py_isa(PyObject *module, PyObject *args) { return PyUnicode_FromString(isa->name); }

static PyObject *py_address(PyObject *module, PyObject *args)
{
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "y*", &view))
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static PyObject *py_call_until(PyObject *module, PyObject *args)
{
    Py_buffer flag;
    PyObject *function, *arguments;
    if (!PyArg_ParseTuple(args, "w*OO!", &flag, &function, &PyTuple_Type, &arguments))
        return NULL;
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
