// The fingerprints of longer strings, and of whole arrays.
#include "fingerprints.h"

typedef struct { uint64_t low, high; } Pair;

// Both rounds for texts of 17 to 64 bytes mix four words in this way.
static Pair mix_words(const uint64_t word[4], uint64_t salt, uint64_t factor) {
    uint64_t low = rotate(word[0] + word[1], 43) + rotate(word[2], 30) + word[3];
    return (Pair){low, combine(low, word[0] + rotate(word[1] + salt, 18) + word[2], factor)};
}

static uint64_t up_to_64(const uint8_t *text, uint64_t size) {
    const uint8_t *end = text + size;
    uint64_t factor = K2 + 2 * size, first = load64(text) * (size <= 32 ? K1 : K2);
    uint64_t outer[] = {first, load64(text + 8), load64(end - 8) * factor, load64(end - 16) * K2};
    Pair mixed = mix_words(outer, K2, factor);
    if (size <= 32) return mixed.high;
    uint64_t inner[] = {
        load64(text + 16) * factor,
        load64(text + 24),
        (mixed.low + load64(end - 32)) * factor,
        (mixed.high + load64(end - 24)) * factor,
    };
    return mix_words(inner, first, factor).high;
}

static Pair mix_32_bytes(const uint8_t *text, uint64_t low, uint64_t high) {
    uint64_t first = low + load64(text), last = load64(text + 24);
    uint64_t sum = first + load64(text + 8) + load64(text + 16);
    return (Pair){sum + last, rotate(high + first + last, 21) + rotate(sum, 44) + first};
}

typedef struct { uint64_t x, y, z; Pair v, w; } State;

static State mix_64_bytes(State s, const uint8_t *text, uint64_t factor, uint64_t weight) {
    uint64_t x = rotate(s.x + s.y + s.v.low + load64(text + 8), 37) * factor ^ s.w.high * weight;
    uint64_t y = rotate(s.y + s.v.high + load64(text + 48), 42) * factor;
    uint64_t z = rotate(s.z + s.w.low, 33) * factor;
    y += s.v.low * weight + load64(text + 40);
    Pair v = mix_32_bytes(text, s.v.high * factor, x + s.w.low);
    Pair w = mix_32_bytes(text + 32, z + s.w.high, y + load64(text + 16));
    return (State){z, y, x, v, w};  // x and z change places
}

static uint64_t above_64(const uint8_t *text, uint64_t size) {
    const uint64_t seed = 81, y = seed * K1 + 113;
    State s = {.x = seed * K2 + load64(text), .y = y, .z = fold(y * K2 + 113) * K2};
    for (uint64_t at = 0; at + 64 < size; at += 64) s = mix_64_bytes(s, text + at, K1, 1);
    uint64_t factor = K1 + 2 * (s.z & 0xFF);
    s.w.low += (size - 1) % 64;
    s.v.low += s.w.low;
    s.w.low += s.v.low;
    s = mix_64_bytes(s, text + size - 64, factor, 9);
    uint64_t low = combine(s.v.low, s.w.low, factor) + fold(s.y) * K0 + s.z;
    return combine(low, combine(s.v.high, s.w.high, factor) + s.x, factor);
}

uint64_t above_16(const uint8_t *text, uint64_t size) {
    return size <= 64 ? up_to_64(text, size) : above_64(text, size);
}

static uint64_t fingerprint_decimal(uint64_t bits) {
    uint8_t digits[20], *end = digits + sizeof digits, *at = end;
    bool negative = bits >> 63;
    uint64_t rest = negative ? -bits : bits;
    do *--at = (uint8_t)('0' + rest % 10);
    while (rest /= 10);
    if (negative) *--at = '-';
    return fingerprint((View){at, end});
}

PyObject *fingerprint_text(PyObject *Py_UNUSED(module), PyObject *args) {
    Spans spans;
    if (!PyArg_ParseTuple(args, "O&", to_spans, &spans)) return NULL;
    PyObject *result = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)spans.count * 8);
    if (!result) return NULL;
    uint64_t *hashes = (uint64_t *)PyByteArray_AsString(result);
    size_t done = 0;
    PyThreadState *thread = release_for(spans.count);
    for (View text; done < spans.count && span_at(&spans, done, &text); done++)
        hashes[done] = fingerprint(text);
    if (thread) PyEval_RestoreThread(thread);
    if (done == spans.count) return result;
    Py_DECREF(result);
    return span_error();
}

PyObject *fingerprint_integers(PyObject *Py_UNUSED(module), PyObject *args) {
    const uint8_t *numbers;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &numbers, &size)) return NULL;
    size_t count = (size_t)size / 8;
    PyObject *result = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)count * 8);
    if (!result) return NULL;
    uint64_t *hashes = (uint64_t *)PyByteArray_AsString(result);
    PyThreadState *thread = release_for(count);
    for (size_t i = 0; i < count; i++) hashes[i] = fingerprint_decimal(load64(numbers + 8 * i));
    if (thread) PyEval_RestoreThread(thread);
    return result;
}
