// The id-to-row map of id_index.py, which explains its layout.
#include "loops.h"

enum { EMPTY, DELETED, FIRST_ROW };
enum { AHEAD = 16 };  // a large map is not in the cache, so its memory is asked for this early

#ifdef __GNUC__
#define prefetch __builtin_prefetch
#else
#define prefetch(address) ((void)0)
#endif

typedef struct { uint32_t *slots; size_t size; } Slots;

static int to_slots(PyObject *array, void *slots) {
    Py_ssize_t bytes = PyByteArray_Check(array) ? PyByteArray_Size(array) : 0;
    if (bytes < 4 || (uint64_t)bytes / 4 > UINT32_MAX) {
        value_error("The slots must be a bytearray of 1 to 2**32 - 1 uint32.");
        return 0;
    }
    *(Slots *)slots = (Slots){(uint32_t *)PyByteArray_AsString(array), (size_t)bytes / 4};
    return 1;
}

// The first slot to try for id number `i`. The mixing is that of `scramble`.
HOT size_t home(Slots map, const char *ids, size_t i) {
    uint64_t x = load64((const uint8_t *)ids + 8 * i);
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (size_t)(((x ^ x >> 31) >> 32) * map.size >> 32);
}

PyObject *probe_ids(PyObject *Py_UNUSED(module), PyObject *args) {
    Slots map;
    const char *held, *ids;
    Py_ssize_t held_bytes, bytes;
    if (!PyArg_ParseTuple(args, "O&y#y#", to_slots, &map, &held, &held_bytes, &ids, &bytes))
        return NULL;
    size_t rows = (size_t)held_bytes / 8, count = (size_t)bytes / 8;
    PyObject *result = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(8 * count));
    if (!result) return NULL;
    int64_t *places = (int64_t *)PyByteArray_AsString(result);
    for (size_t i = 0; i < count; i++) {
        if (i + 2 * AHEAD < count) {
            prefetch(map.slots + home(map, ids, i + 2 * AHEAD));
            size_t row = (size_t)map.slots[home(map, ids, i + AHEAD)] - FIRST_ROW;
            if (row < rows) prefetch(held + 8 * row);
        }
        places[i] = -1;
        size_t at = home(map, ids, i);
        for (size_t tries = 0; tries < map.size && map.slots[at] != EMPTY; tries++) {
            size_t row = (size_t)map.slots[at] - FIRST_ROW;  // huge for a deleted one
            if (row < rows && !memcmp(held + 8 * row, ids + 8 * i, 8)) {
                places[i] = (int64_t)at;
                break;
            }
            if (++at == map.size) at = 0;
        }
    }
    return result;
}

PyObject *place_ids(PyObject *Py_UNUSED(module), PyObject *args) {
    Slots map;
    const char *ids;
    Py_ssize_t bytes;
    unsigned int first_row;
    if (!PyArg_ParseTuple(args, "O&y#I", to_slots, &map, &ids, &bytes, &first_row)) return NULL;
    size_t count = (size_t)bytes / 8;
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) prefetch(map.slots + home(map, ids, i + AHEAD));
        size_t at = home(map, ids, i);
        for (size_t tries = 0; map.slots[at] >= FIRST_ROW; tries++) {
            if (tries == map.size) return value_error("No slot is free.");
            if (++at == map.size) at = 0;
        }
        map.slots[at] = (uint32_t)(first_row + i + FIRST_ROW);
    }
    Py_RETURN_NONE;
}
