// Moving arrays between Python and the loops.
#include "loops.h"

bool grow(Vector *vector, size_t more) {
    size_t capacity = 2 * (vector->size + more) + 32;
    uint8_t *data = more < SIZE_MAX / 4 - vector->size ? realloc(vector->data, capacity) : NULL;
    if (!data) {
        vector->failed = true;
        return false;
    }
    vector->data = data;
    vector->capacity = capacity;
    return true;
}

PyObject *to_bytearray(const Vector *vector) {
    if (vector->failed) return PyErr_NoMemory();
    return PyByteArray_FromStringAndSize((const char *)vector->data, (Py_ssize_t)vector->size);
}

// An "O&" converter for a tuple (data, starts, stops). Py_buffer joined the stable ABI only in
// Python 3.11, and "y#" reads both bytes and contiguous NumPy arrays.
int to_spans(PyObject *arrays, void *spans) {
    const char *data, *starts, *stops;
    Py_ssize_t size, starts_size, stops_size;
    if (!PyArg_ParseTuple(arrays, "y#y#y#", &data, &size, &starts, &starts_size, &stops, &stops_size))
        return 0;
    if (starts_size != stops_size || starts_size % 8) {
        PyErr_SetString(PyExc_ValueError, "starts and stops must be int64, and equally many.");
        return 0;
    }
    *(Spans *)spans = (Spans){
        view_of(data, size), (const uint8_t *)starts, (const uint8_t *)stops, (size_t)starts_size / 8};
    return 1;
}

PyObject *value_error(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

PyObject *span_error(void) { return value_error("A span lies outside its buffer."); }

// Adds the size of the strings to `*size`, up to `room`. Unless `out` is NULL, copies them there.
static bool copy(const Spans *pieces, size_t count, char *out, size_t room, size_t *size) {
    View text;
    for (const Spans *piece = pieces; piece < pieces + count; piece++) {
        for (size_t i = 0; i < piece->count; i++) {
            if (!span_at(piece, i, &text) || size_of(text) > room - *size) return false;
            if (out && size_of(text)) memcpy(out + *size, text.at, size_of(text));
            *size += size_of(text);
        }
    }
    return true;
}

static PyObject *gathered(const Spans *pieces, size_t count) {
    size_t size = 0, copied = 0;
    if (!copy(pieces, count, NULL, PY_SSIZE_T_MAX, &size)) return span_error();
    PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!result) return NULL;
    char *out = PyBytes_AsString(result);
    Py_BEGIN_ALLOW_THREADS
    copy(pieces, count, out, size, &copied);
    Py_END_ALLOW_THREADS
    if (copied == size) return result;
    Py_DECREF(result);  // another thread has changed the spans
    return span_error();
}

PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &given)) return NULL;
    Py_ssize_t count = PyTuple_Size(given), read = 0;
    Spans *pieces = calloc((size_t)count + 1, sizeof(Spans));
    if (!pieces) return PyErr_NoMemory();
    while (read < count && to_spans(PyTuple_GetItem(given, read), pieces + read)) read++;
    PyObject *result = read == count ? gathered(pieces, (size_t)count) : NULL;
    free(pieces);
    return result;
}
