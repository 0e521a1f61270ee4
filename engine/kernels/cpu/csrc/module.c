// The Python module `_<ISA>`. It passes addresses and sizes through; __init__.py answers for them.
#include <Python.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "codes.h"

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

KERNELS(BIND)

// One recorded call, as ../tape.py packs it.
#define NUMBER(kernel, Arguments) number_of_##kernel,
#define MEMBER(kernel, Arguments) Arguments kernel;
enum { KERNELS(NUMBER) };
typedef struct {
    i64 number;
    union { KERNELS(MEMBER) };
} Call;

static int play(const Call *call, const Call *end) {
    int failed = 0;
    for (const Call *next = call; call < end && !failed; call++) {
        while (next < end && (next <= call || next->number != number_of_linear)) next++;
        const Weight *product = next < end && next->linear.w.matrices == 1 ? &next->linear.w : NULL;
        if (product) expect(product->panels, CEIL_DIV(product->outputs, PANEL), panel_bytes(product));
        else expect(NULL, 0, 0);
#define CASE(kernel, Arguments) case number_of_##kernel: failed = kernel(&call->kernel); break;
        switch (call->number) { KERNELS(CASE) }
    }
    return failed;
}

static PyObject *replay(PyObject *self, PyObject *bytes) {
    const Call *calls = (const Call *)PyBytes_AsString(bytes);
    if (!calls) return NULL;
    const Call *end = calls + PyBytes_Size(bytes) / sizeof(Call);
    PyThreadState *thread = PyEval_SaveThread();
    int failed = play(calls, end);
    PyEval_RestoreThread(thread);
    return failed ? PyErr_NoMemory() : Py_BuildValue("");
}

static PyObject *call_join_board(PyObject *self, PyObject *const *args, Py_ssize_t given) {
    i64 fields[3];
    if (!fill(fields, 3, args, given)) return NULL;
    join_board((Claim *)fields[0], fields[1], fields[2]);
    return Py_BuildValue("");
}

// How many of portable, avx2, avx512, avx512_bf16 and amx this processor runs. Ask the portable build.
static PyObject *levels(PyObject *self, PyObject *unused) {
    int count = 1;
#ifdef __x86_64__
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    count += avx2 + avx512 + (avx512 && __builtin_cpu_supports("avx512bf16"));
#ifdef __linux__
    // A process must ask for the tiles' registers, and is refused if there are none. All AMX has bfloat16.
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    count += count == 4 && !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
#endif
#endif
    return PyLong_FromLong(count);
}

#define METHOD(name, _) {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL},
static PyMethodDef methods[] = {
    KERNELS(METHOD) METHOD(join_board, ) {"replay", replay, METH_O, NULL}, {"levels", levels, METH_NOARGS, NULL}, {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", NULL, 0, methods};

#define PASTE(a, b) a##b
#define INIT(isa) PASTE(PyInit__, isa)
__attribute__((visibility("default"))) PyObject *INIT(ISA)(void) {
    PyObject *module = PyModule_Create(&definition);
#define NAME(kernel, Arguments) #kernel " "
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntConstant(module, "CALL_BYTES", sizeof(Call)) ||
                   PyModule_AddStringConstant(module, "KERNELS", KERNELS(NAME))))
        Py_CLEAR(module);
    return module;
}
