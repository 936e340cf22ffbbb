#include <Python.h>

#include "sum.h"

static PyObject *add(PyObject *module, PyObject *arguments) {
    int a, b;
    return PyArg_ParseTuple(arguments, "ii", &a, &b) ? PyLong_FromLong(sum_over_two_ranks(a, b)) : NULL;
}

static PyMethodDef methods[] = {{"add", add, METH_VARARGS, "Add by all-reduce."}, {NULL}};
static PyModuleDef summer = {PyModuleDef_HEAD_INIT, "summer", NULL, -1, methods};

PyMODINIT_FUNC PyInit_summer(void) { return PyModule_Create(&summer); }
