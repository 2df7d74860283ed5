// TFRecord framing. A record is its length, the length's checksum, the data and its checksum.
#include "loops.h"

enum { HEAD = 12, TAIL = 4 };

// tables[n][b] is the CRC-32C step for a byte b that n zero bytes follow.
static uint32_t tables[8][256];

void fill_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int n = 0; n < 8; n++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            tables[n][byte] = crc;
        }
    }
}

#if defined(__x86_64__) && defined(__GNUC__)
// Consumes all but the last word or two, so that the portable code is in use on every machine.
__attribute__((target("sse4.2"))) static uint32_t by_instruction(uint64_t crc, View *data) {
    for (; size_of(*data) >= 16; data->at += 8) crc = __builtin_ia32_crc32di(crc, load64(data->at));
    return (uint32_t)crc;
}
#define HEAD_START(crc, data) (__builtin_cpu_supports("sse4.2") ? by_instruction(crc, data) : crc)
#else
#define HEAD_START(crc, data) crc
#endif

// Whether the four bytes at the end of `data` are the masked CRC-32C of the others.
static bool is_intact(View data) {
    if (size_of(data) < TAIL) return false;
    data.end -= TAIL;
    uint32_t crc = HEAD_START(UINT32_MAX, &data);
    for (; size_of(data) >= 8; data.at += 8) {
        uint64_t word = load64(data.at) ^ crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= tables[7 - n][word >> 8 * n & 0xFF];
    }
    for (; data.at < data.end; data.at++) crc = crc >> 8 ^ tables[0][(crc ^ *data.at) & 0xFF];
    crc = ~crc;
    return (uint32_t)((crc >> 15 | crc << 17) + 0xA282EAD8) == load32(data.end);
}

PyObject *record_bounds(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *data;
    Py_ssize_t size;
    unsigned long long limit;
    if (!PyArg_ParseTuple(args, "y#K", &data, &size, &limit)) return NULL;
    Vector bounds = {0};
    Py_BEGIN_ALLOW_THREADS
    View rest = view_of(data, size);
    append64(&bounds, 0);
    while (size_of(rest) >= HEAD + TAIL && is_intact((View){rest.at, rest.at + HEAD})) {
        uint64_t length = load64(rest.at);
        if (length > limit || length > size_of(rest) - HEAD - TAIL) break;
        rest.at += HEAD + length + TAIL;
        append64(&bounds, (size_t)size - size_of(rest));
    }
    Py_END_ALLOW_THREADS
    PyObject *result = to_bytearray(&bounds);
    free(bounds.data);
    return result;
}

// Each span is a record's data with its checksum.
PyObject *count_intact(PyObject *Py_UNUSED(module), PyObject *args) {
    Spans records;
    if (!PyArg_ParseTuple(args, "O&", to_spans, &records)) return NULL;
    size_t count = 0;
    Py_BEGIN_ALLOW_THREADS
    for (View record; count < records.count; count++)
        if (!span_at(&records, count, &record) || !is_intact(record)) break;
    Py_END_ALLOW_THREADS
    return PyLong_FromSize_t(count);
}
