// The ids of many hashed and crossed columns of text, as rows of one table, side by side.
#include "fingerprints.h"

enum { MOST_KEYS = 64, TILE = 32 };  // the text and the ids of a tile of rows stay in the cache

// A feature. Without `offsets`, each row has `width` strings. With them, it has at most so many.
typedef struct { Spans text; const uint8_t *offsets; size_t width; } Key;

typedef struct {
    Key *keys;
    size_t key_count, width;
    unsigned long long buckets, inverse, seed, first_row;
    int crossed;
} Bag;

static inline uint64_t bucket_of(const Bag *bag, uint64_t hash) {
#ifdef __SIZEOF_INT128__
    // A division costs more than the hash. This quotient is at most 1 too small.
    uint64_t rest = hash - (uint64_t)((unsigned __int128)hash * bag->inverse >> 64) * bag->buckets;
    return bag->first_row + (rest < bag->buckets ? rest : rest - bag->buckets);
#else
    return bag->first_row + hash % bag->buckets;
#endif
}

// TensorFlow's FingerprintCat64.
static inline uint64_t joined(uint64_t left, uint64_t right) {
    const uint64_t factor = 0xC6A4A7935BD1E995;
    return fold(fold((left ^ factor ^ fold(right * factor) * factor) * factor) * factor);
}

// Finds which strings a row has. Returns false if the offsets are wrong.
static inline bool strings_of(const Key *key, size_t row, uint64_t *first, uint64_t *count) {
    *first = key->offsets ? load64(key->offsets + 8 * row) : row * key->width;
    *count = key->offsets ? load64(key->offsets + 8 * row + 8) - *first : key->width;
    return *first <= key->text.count && *count <= key->text.count - *first && *count <= key->width;
}

static bool hash_rows(const Bag bag, size_t row, size_t stop, uint64_t *out, size_t stride) {
    const Key key = *bag.keys;
    for (out += row * stride; row < stop; row++, out += stride) {
        uint64_t first, count;
        View text;
        if (!strings_of(&key, row, &first, &count)) return false;
        for (size_t i = 0; i < count; i++) {
            if (!span_at(&key.text, first + i, &text)) return false;
            if (size_of(text) || key.offsets) out[i] = bucket_of(&bag, fingerprint(text));
        }
    }
    return true;
}

// Crosses a row's keys from number `next` on. Those before gave `hash`, as choice number `place`.
static bool cross_row(const Bag *bag, size_t next, size_t row, uint64_t hash, size_t place,
                      uint64_t *out) {
    const Key *key = bag->keys + next;
    uint64_t first, count;
    View text;
    if (!strings_of(key, row, &first, &count)) return false;
    for (size_t i = 0; i < count; i++) {
        if (!span_at(&key->text, first + i, &text)) return false;
        uint64_t longer = joined(hash, fingerprint(text));
        size_t choice = place * key->width + i;
        if (next + 1 == bag->key_count) out[choice] = bucket_of(bag, longer);
        else if (!cross_row(bag, next + 1, row, longer, choice, out)) return false;
    }
    return true;
}

static bool fill(const Bag *bags, size_t count, size_t start, size_t stop, uint64_t *out,
                 size_t stride) {
    for (const Bag *bag = bags; bag < bags + count; out += bag++->width) {
        if (!bag->crossed && !hash_rows(*bag, start, stop, out, stride)) return false;
        for (size_t row = start; bag->crossed && bag->width && row < stop; row++)
            if (!cross_row(bag, 0, row, bag->seed, 0, out + row * stride)) return false;
    }
    return true;
}

static bool read_key(PyObject *given, Key *key, size_t rows) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(given, "O&z#", to_spans, &key->text, &key->offsets, &size)) return false;
    if (key->offsets ? (size_t)size / 8 != rows + 1 : key->text.count % rows)
        return value_error("A key has another number of rows.");
    key->width = key->offsets ? 0 : key->text.count / rows;
    for (size_t row = 0; key->offsets && row < rows; row++) {
        uint64_t count = load64(key->offsets + 8 * row + 8) - load64(key->offsets + 8 * row);
        if (count > key->width) key->width = count;
    }
    return key->width <= key->text.count || span_error();
}

// Widths stop growing at `most`, which no array could have.
static bool read_bag(PyObject *given, Bag *bag, size_t rows, size_t most) {
    PyObject *keys;
    if (!PyArg_ParseTuple(given, "O!KKK", &PyTuple_Type, &keys, &bag->buckets, &bag->seed,
                          &bag->first_row))
        return false;
    bag->key_count = (size_t)PyTuple_Size(keys);
    if (!bag->buckets || !bag->key_count || bag->key_count > MOST_KEYS)
        return value_error("A column needs buckets, and 1 to 64 keys.");
    if (!(bag->keys = calloc(bag->key_count, sizeof(Key)))) return PyErr_NoMemory();
    bag->inverse = UINT64_MAX / bag->buckets;
    bag->crossed = bag->key_count > 1;
    bag->width = 1;
    for (size_t i = 0; i < bag->key_count; i++) {
        if (!read_key(PyTuple_GetItem(keys, (Py_ssize_t)i), bag->keys + i, rows)) return false;
        size_t width = bag->keys[i].width;
        bag->width = width > 1 && bag->width > most / width ? most : bag->width * width;
    }
    return true;
}

static PyObject *ids_of(PyObject *given, Bag *bags, size_t count, size_t rows, uint64_t padding,
                        Vector *widths) {
    size_t stride = 0, most = PY_SSIZE_T_MAX / 16 / rows;
    for (size_t i = 0; i < count; i++) {
        if (!read_bag(PyTuple_GetItem(given, (Py_ssize_t)i), bags + i, rows, most)) return NULL;
        if ((stride += bags[i].width) >= most) return PyErr_NoMemory();
        append64(widths, bags[i].width);
    }
    PyObject *ids = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(rows * stride * 8));
    if (!ids || !stride) return ids;
    uint64_t *out = (uint64_t *)PyByteArray_AsString(ids);
    PyThreadState *thread = release_for(rows * stride);
    bool filled = true;
    for (size_t start = 0; filled && start < rows; start += TILE) {
        size_t stop = rows - start < TILE ? rows : start + TILE;
        for (size_t at = start * stride; at < stop * stride; at++) out[at] = padding;
        filled = fill(bags, count, start, stop, out, stride);
    }
    if (thread) PyEval_RestoreThread(thread);
    if (filled) return ids;
    Py_DECREF(ids);
    return span_error();
}

PyObject *bucket_text(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given;
    Py_ssize_t rows;
    unsigned long long padding;
    if (!PyArg_ParseTuple(args, "O!nK", &PyTuple_Type, &given, &rows, &padding)) return NULL;
    if (rows < 1) return value_error("There must be a row.");
    size_t count = (size_t)PyTuple_Size(given);
    Bag *bags = calloc(count + 1, sizeof(Bag));
    if (!bags) return PyErr_NoMemory();
    Vector widths = {0};
    PyObject *ids = ids_of(given, bags, count, (size_t)rows, padding, &widths);
    PyObject *result = ids ? Py_BuildValue("NO&", ids, to_bytearray, &widths) : NULL;
    for (size_t i = 0; i < count; i++) free(bags[i].keys);
    free(bags);
    free(widths.data);
    return result;
}
