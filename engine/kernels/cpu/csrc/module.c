// The Python module `_<ISA>`. It passes addresses and sizes through; cpu.py answers for them.
#include <Python.h>

#include "kernels.h"
#include "tile.h"

_Static_assert(sizeof(void *) == 8, "arguments are copied as 64-bit fields");

static int fill(void *fields, Py_ssize_t count, PyObject *const *args, Py_ssize_t given) {
    if (given != count) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", count, given);
        return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (PyFloat_CheckExact(args[i])) ((double *)fields)[i] = PyFloat_AsDouble(args[i]);
        else ((i64 *)fields)[i] = PyLong_AsLongLong(args[i]);
    }
    return !PyErr_Occurred();
}

#define BIND(kernel, Arguments)                                                               \
    static PyObject *call_##kernel(PyObject *self, PyObject *const *args, Py_ssize_t given) { \
        Arguments arguments;                                                                  \
        if (!fill(&arguments, sizeof arguments / 8, args, given)) return NULL;                \
        PyThreadState *thread = PyEval_SaveThread();                                          \
        int failed = kernel(&arguments);                                                      \
        PyEval_RestoreThread(thread);                                                         \
        return failed ? PyErr_NoMemory() : Py_BuildValue("");                                 \
    }

BIND(linear, Linear)
BIND(add_norm, AddNorm)
BIND(norm_heads, NormHeads)
BIND(silu_mul, SiluMul)
BIND(mix, Mix)
BIND(attention, Attention)
BIND(checksum, Checksum)
BIND(sample, Sample)

// How many of portable, avx2, avx512 and avx512_bf16 this processor runs. Ask the portable build.
static PyObject *levels(PyObject *self, PyObject *unused) {
    int count = 1;
#ifdef __x86_64__
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    count += avx2 + avx512 + (avx512 && __builtin_cpu_supports("avx512bf16"));
#endif
    return PyLong_FromLong(count);
}

#define METHOD(kernel) {#kernel, (PyCFunction)(void (*)(void))call_##kernel, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    METHOD(linear), METHOD(add_norm), METHOD(norm_heads), METHOD(silu_mul), METHOD(mix), METHOD(attention),
    METHOD(checksum), METHOD(sample), {"levels", levels, METH_NOARGS, NULL}, {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", NULL, 0, methods};

#ifdef _OPENMP
#define THREADED 1
#else
#define THREADED 0
#endif

#define PASTE(a, b) a##b
#define INIT(isa) PASTE(PyInit__, isa)
__attribute__((visibility("default"))) PyObject *INIT(ISA)(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, THREADED))) Py_CLEAR(module);
    return module;
}
