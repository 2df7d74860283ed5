// What the loops share: checked views of their input, and arrays that grow.
#pragma once

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if PY_BIG_ENDIAN
#error "The loops read little-endian numbers. The NumPy code serves on this machine."
#endif

#ifdef __GNUC__
#define HOT static inline __attribute__((always_inline))
#else
#define HOT static inline
#endif

// The bytes from `at` up to `end`.
typedef struct { const uint8_t *at, *end; } View;

// Strings in one buffer, as in a FlatText. `starts` and `stops` each hold `count` int64.
typedef struct { View data; const uint8_t *starts, *stops; size_t count; } Spans;

// An array that grows without the GIL. After a failed allocation it ignores what it is given.
typedef struct { uint8_t *data; size_t size, capacity; bool failed; } Vector;

static inline size_t size_of(View view) { return (size_t)(view.end - view.at); }
static inline uint32_t load32(const uint8_t *at) { uint32_t v; memcpy(&v, at, 4); return v; }
static inline uint64_t load64(const uint8_t *at) { uint64_t v; memcpy(&v, at, 8); return v; }

// Releases the GIL for many strings. Taking it back from a busy thread costs more than a few do.
static inline PyThreadState *release_for(size_t count) {
    return count > 65536 ? PyEval_SaveThread() : NULL;
}

static inline View view_of(const char *data, Py_ssize_t size) {
    return (View){(const uint8_t *)data, (const uint8_t *)data + size};
}

// Finds string `i`. Returns false if it does not lie within the buffer.
static inline bool span_at(const Spans *spans, size_t i, View *view) {
    uint64_t start = load64(spans->starts + 8 * i), stop = load64(spans->stops + 8 * i);
    if (start > stop || stop > size_of(spans->data)) return false;
    *view = (View){spans->data.at + start, spans->data.at + stop};
    return true;
}

bool grow(Vector *vector, size_t more);

static inline void append(Vector *vector, const void *data, size_t size) {
    if (!size || (size > vector->capacity - vector->size && !grow(vector, size))) return;
    memcpy(vector->data + vector->size, data, size);
    vector->size += size;
}

static inline void append64(Vector *vector, uint64_t value) { append(vector, &value, 8); }

// The bytes up to `end` may be read. A copy of a fixed size is one instruction, and not a call.
HOT void append_view(Vector *vector, View view, const uint8_t *end) {
    if (size_of(view) <= 16 && end - view.at >= 16 && vector->capacity - vector->size >= 16) {
        memcpy(vector->data + vector->size, view.at, 16);
        vector->size += size_of(view);
    } else {
        append(vector, view.at, size_of(view));
    }
}

// arrays.c
PyObject *to_bytearray(const Vector *vector);
int to_spans(PyObject *arrays, void *spans);
PyObject *value_error(const char *message);
PyObject *span_error(void);
PyObject *gather(PyObject *module, PyObject *args);

// records.c
void fill_crc_tables(void);
PyObject *record_bounds(PyObject *module, PyObject *args);
PyObject *count_intact(PyObject *module, PyObject *args);

// examples.c
PyObject *parse_examples(PyObject *module, PyObject *args);

// cells.c
PyObject *cell_marks(PyObject *module, PyObject *args);
PyObject *cell_integers(PyObject *module, PyObject *args);

// buckets.c
PyObject *bucket_text(PyObject *module, PyObject *args);

// fingerprints.c
PyObject *fingerprint_text(PyObject *module, PyObject *args);
PyObject *fingerprint_integers(PyObject *module, PyObject *args);

// ids.c
PyObject *probe_ids(PyObject *module, PyObject *args);
PyObject *place_ids(PyObject *module, PyObject *args);
