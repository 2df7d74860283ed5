// Delimited text without quotes: where its cells end, and the whole numbers in them.
#include "loops.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { STRIDE = 64 };

// Writes the offset of each delimiter and line feed from `at` up to `stop`, and returns their number.
static size_t mark(const uint8_t *text, size_t at, size_t stop, uint8_t delimiter, int32_t *out,
                   size_t *lines) {
    size_t count = 0;
#ifdef __SSE2__
    if (stop - at == STRIDE) {
        uint64_t feeds = 0, ends = 0;
        for (int n = 0; n < STRIDE; n += 16) {
            __m128i bytes = _mm_loadu_si128((const __m128i *)(text + at + n));
            feeds |= (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('\n'))) << n;
            ends |= (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(delimiter))) << n;
        }
        for (ends |= feeds; ends; ends &= ends - 1) out[count++] = (int32_t)at + __builtin_ctzll(ends);
        for (; feeds; feeds &= feeds - 1) ++*lines;
        return count;
    }
#endif
    for (; at < stop; at++) {
        *lines += text[at] == '\n';
        if (text[at] == '\n' || text[at] == delimiter) out[count++] = (int32_t)at;
    }
    return count;
}

PyObject *cell_marks(PyObject *Py_UNUSED(module), PyObject *args) {
    const uint8_t *text;
    Py_ssize_t given;
    uint8_t delimiter;
    if (!PyArg_ParseTuple(args, "y#b", &text, &given, &delimiter)) return NULL;
    if (given > INT32_MAX) return value_error("The text is too long for offsets of 32 bits.");
    size_t size = (size_t)given, lines = 0;
    Vector marks = {0};
    Py_BEGIN_ALLOW_THREADS
    grow(&marks, size / 2);
    append(&marks, &(int32_t){-1}, 4);
    for (size_t at = 0; at < size; at += STRIDE) {
        if (marks.capacity - marks.size < 4 * STRIDE && !grow(&marks, 4 * STRIDE)) break;
        size_t stop = size - at < STRIDE ? size : at + STRIDE;
        marks.size += 4 * mark(text, at, stop, delimiter, (int32_t *)(marks.data + marks.size), &lines);
    }
    Py_END_ALLOW_THREADS
    PyObject *result = Py_BuildValue("O&n", to_bytearray, &marks, (Py_ssize_t)lines);
    free(marks.data);
    return result;
}

// Reads nothing as 0, or up to eight characters of an integer with no leading zero.
HOT bool read_integer(View text, uint32_t start, uint32_t stop, int32_t *value) {
    size_t size = stop - start;
    if (start > stop || stop > size_of(text) || size > 8) return false;
    uint64_t word = 0;
    if (size_of(text) - start >= 8) word = load64(text.at + start);
    else memcpy(&word, text.at + start, size);
    bool negative = (word & 0xFF) == '-' && size > 1;
    if (negative) word >>= 8;
    bool padded = ((word & 0xFF) == '0') & (size > 1);
    // This drops what follows the digits. It is two shifts, since one of 64 bits is undefined.
    size_t half = 32 - 4 * (size - negative);
    uint64_t digits = word = (word ^ 0x3030303030303030) << half << half;
    word = (word * (10 << 8 | 1)) >> 8 & 0x00FF00FF00FF00FF;
    word = (word * (100 << 16 | 1)) >> 16 & 0x0000FFFF0000FFFF;
    word = (word * (10000ULL << 32 | 1)) >> 32;
    *value = (int32_t)(negative ? -word : word);
    return !padded && !((digits | (digits + 0x7676767676767676)) & 0x8080808080808080);
}

// The spans are int32 in the shape [rows, columns], and the values in the shape [columns, rows].
PyObject *cell_integers(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *data;
    const uint8_t *starts, *stops;
    Py_ssize_t size, spans_size, stops_size, columns;
    if (!PyArg_ParseTuple(args, "y#y#y#n", &data, &size, &starts, &spans_size, &stops, &stops_size,
                          &columns))
        return NULL;
    if (spans_size != stops_size || columns < 1 || columns > INT32_MAX || spans_size / 4 % columns)
        return value_error("starts and stops must be int32, and have these columns.");
    size_t width = (size_t)columns, rows = (size_t)spans_size / 4 / width;
    PyObject *values = PyByteArray_FromStringAndSize(NULL, spans_size / 4 * 4);
    PyObject *flags = values ? PyByteArray_FromStringAndSize(NULL, columns) : NULL;
    if (flags) {
        int32_t *out = (int32_t *)PyByteArray_AsString(values);
        char *is_plain = PyByteArray_AsString(flags);
        View text = view_of(data, size);
        memset(is_plain, true, width);
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0, at = 0; row < rows; row++) {
            for (size_t column = 0; column < width; column++, at += 4) {
                int32_t *value = out + column * rows + row;
                if (!is_plain[column] || !read_integer(text, load32(starts + at), load32(stops + at), value))
                    is_plain[column] = *value = 0;
            }
        }
        Py_END_ALLOW_THREADS
    }
    PyObject *result = flags ? PyTuple_Pack(2, values, flags) : NULL;
    Py_XDECREF(values);
    Py_XDECREF(flags);
    return result;
}
