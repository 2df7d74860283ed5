// tf.Example and tf.SequenceExample, as protobuf libraries write them, parsed into columns.
//
// A function that returns false declines the whole batch: a record is unusual or wrong, or does not
// fit its columns. The NumPy parser then gives the answer or the error.
#include "fingerprints.h"

enum { BYTES = 1, FLOATS = 2, INTEGERS = 3 };  // the fields of a Feature

typedef struct {
    View name;
    uint64_t key;     // see key_of
    int kind;
    int listed;       // whether it is one of the feature_lists, with a cell for each step
    Py_ssize_t size;  // a cell has this many values, or, unless `fixed`, any multiple of that
    int fixed;
    View fallback;    // the value list or feature list for a record that has none, or NULL

    size_t rows, cells, count;  // of records, of cells and of values so far
    size_t named;               // the last record that named it, counted from 1
    Vector values;              // float32, int64, or the bytes of all strings
    Vector ends;                // offsets into `values`, by string
    Vector cell_ends;           // offsets into the values, by cell, unless `fixed`
    Vector row_ends;            // offsets into the cells, by record, if `listed`
} Column;

typedef struct {
    Column *columns, **slots;  // the slots are a hash table by name, which is never full
    size_t count, mask;
    int sequences;
} Table;

static inline bool take_varint(View *from, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && from->at < from->end; shift += 7) {
        *value |= (uint64_t)(*from->at & 0x7F) << shift;
        if (*from->at++ < 0x80) return true;
    }
    return false;
}

static inline bool starts_with(View from, int number) {
    return from.at < from.end && *from.at == 8 * number + 2;
}

// Takes the next field, which must have this number and hold bytes.
static inline bool take_field(View *from, int number, View *content) {
    if (size_of(*from) < 2 || !starts_with(*from, number)) return false;
    uint64_t size = from->at[1];
    if (size < 0x80) {
        from->at += 2;
    } else {
        from->at++;
        if (!take_varint(from, &size)) return false;
    }
    if (size > size_of(*from)) return false;
    *content = (View){from->at, from->at + size};
    from->at = content->end;
    return true;
}

// Finds the value list of a Feature. Its kind is 0 if it has none.
static inline bool open_feature(View feature, int *kind, View *list) {
    *list = feature;
    *kind = size_of(feature) ? *feature.at >> 3 : 0;
    if (!size_of(feature)) return true;
    bool known = *kind >= BYTES && *kind <= INTEGERS;
    return known && take_field(&feature, *kind, list) && !size_of(feature);
}

// Adds one string, or some packed numbers. The bytes up to `end` may be read.
HOT bool add_item(Column *column, View item, const uint8_t *end, size_t *count) {
    if (column->kind == INTEGERS) {
        for (uint64_t number; size_of(item); ++*count) {
            if (!take_varint(&item, &number)) return false;
            append64(&column->values, number);
        }
        return true;
    }
    append_view(&column->values, item, end);
    if (column->kind == BYTES) append64(&column->ends, column->values.size);
    *count += column->kind == BYTES ? 1 : size_of(item) / 4;
    return column->kind == BYTES || size_of(item) % 4 == 0;
}

HOT bool end_cell(Column *column, size_t count) {
    size_t size = (size_t)column->size;
    column->cells++;
    column->count += count;
    if (column->fixed) return count == size;
    append64(&column->cell_ends, column->count);
    return size < 2 || count % size == 0;
}

HOT bool add_cell(Column *column, View list) {
    size_t count = 0;
    for (View item; size_of(list);)  // numbers that are not packed are declined here
        if (!take_field(&list, 1, &item) || !add_item(column, item, list.end, &count)) return false;
    return end_cell(column, count);
}

// Adds a record's value list or, to a `listed` column, its feature list.
static inline bool add_row(Column *column, View content) {
    column->rows++;
    if (!column->listed) return add_cell(column, content);
    for (View feature, list; size_of(content);) {
        int kind;
        if (!take_field(&content, 1, &feature) || !open_feature(feature, &kind, &list)) return false;
        if ((kind && kind != column->kind) || !add_cell(column, list)) return false;
    }
    append64(&column->row_ends, column->cells);
    return true;
}

// A name of under eight bytes as a number, or a longer one's hash. The bytes up to `end` may be read.
HOT uint64_t key_of(View name, const uint8_t *end) {
    uint64_t word = 0;
    if (size_of(name) >= 8) return fingerprint(name);
    if (end - name.at >= 8) return load64(name.at) & ~(UINT64_MAX << 8 * size_of(name));
    memcpy(&word, name.at, size_of(name));
    return word;
}

// The slot that holds a column, or the empty one where it belongs.
HOT Column **slot_of(const Table *table, View name, uint64_t key, int listed) {
    size_t size = size_of(name);
    for (size_t at = key * 0x9E3779B97F4A7C15 >> 40;; at++) {
        Column **slot = table->slots + (at & table->mask), *held = *slot;
        if (!held) return slot;
        bool alike = held->key == key && held->listed == listed && size_of(held->name) == size;
        if (alike && (size < 8 || !memcmp(held->name.at, name.at, size))) return slot;
    }
}

// Takes the commonest entry of a map of features at one look: under 128 bytes, with one item.
HOT bool take_small_entry(View *map, View *name, int *kind, View *item) {
    if (size_of(*map) < 12) return false;
    const uint8_t *at = map->at;
    uint64_t size = at[1], name_size = at[3];
    if ((load32(at) & 0x80FF80FF) != 0x000A000A || size < name_size + 8 || size + 2 > size_of(*map))
        return false;
    // Three nested fields follow the name, each with a tag and a size. Only the second tag varies.
    uint64_t heads = load64(at + name_size + 2) >> 16, item_size = size - name_size - 8;
    *kind = heads >> 19 & 3;
    uint64_t expected = 0x000A02020412 + item_size * 0x010001000100 + ((uint64_t)*kind << 19);
    if (heads != expected || !*kind) return false;
    *name = (View){at + 4, at + 4 + name_size};
    *item = (View){at + name_size + 10, at + size + 2};
    map->at = item->end;
    return true;
}

// Notes that record `row` has a column's feature. Returns false if it must not.
HOT bool claim(Column *column, int kind, size_t row) {
    if (column->named > row || (kind && kind != column->kind)) return false;
    column->named = row + 1;
    return true;
}

// Adds the map of features, or of feature lists, of record `row`.
static bool add_map(const Table *table, View map, int listed, size_t row) {
    for (View entry, name, content; size_of(map);) {
        int kind;
        bool is_small = !listed && take_small_entry(&map, &name, &kind, &content);
        if (!is_small) {
            if (!take_field(&map, 1, &entry) || !take_field(&entry, 1, &name)) return false;
            if (!take_field(&entry, 2, &content) || size_of(entry)) return false;
            kind = 0;
            if (!listed && !open_feature(content, &kind, &content)) return false;
        }
        Column *column = *slot_of(table, name, key_of(name, map.end), listed);
        if (!column) continue;
        if (!claim(column, kind, row)) return false;
        if (is_small) {
            size_t count = 0;
            column->rows++;
            if (!add_item(column, content, map.end, &count) || !end_cell(column, count)) return false;
        } else if ((listed || kind) && !add_row(column, content)) {
            return false;
        }
    }
    return true;
}

static bool add_record(const Table *table, View record, size_t row) {
    for (int listed = 0; listed <= table->sequences; listed++) {
        View map;
        if (!starts_with(record, 1 + listed)) continue;
        if (!take_field(&record, 1 + listed, &map) || !add_map(table, map, listed, row)) return false;
    }
    for (Column *column = table->columns; column < table->columns + table->count; column++)
        if (column->rows == row && !(column->fallback.at && add_row(column, column->fallback)))
            return false;
    return !size_of(record);
}

static bool read_column(PyObject *given, Column *column, size_t rows) {
    const char *name, *fallback;
    Py_ssize_t name_size, fallback_size;
    if (!PyArg_ParseTuple(given, "y#ipnpz#", &name, &name_size, &column->kind, &column->listed,
                          &column->size, &column->fixed, &fallback, &fallback_size))
        return false;
    if (column->size < 1) return value_error("A column's size must be at least 1.");
    column->name = view_of(name, name_size);
    column->key = key_of(column->name, column->name.end);
    if (fallback) column->fallback = view_of(fallback, fallback_size);
    grow(&column->values, 4 * rows + 16);
    Vector *offsets[] = {&column->ends, &column->cell_ends, &column->row_ends};
    bool used[] = {column->kind == BYTES, !column->fixed, column->listed};
    for (int i = 0; i < 3; i++)
        if (used[i] && grow(offsets[i], 4 * rows)) append64(offsets[i], 0);
    return true;
}

static PyObject *results_of(const Table *table) {
    PyObject *results = PyList_New((Py_ssize_t)table->count);
    for (size_t i = 0; results && i < table->count; i++) {
        const Column *own = table->columns + i;
        PyObject *arrays = Py_BuildValue(
            "O&O&O&O&", to_bytearray, &own->values, to_bytearray, &own->ends,
            to_bytearray, &own->cell_ends, to_bytearray, &own->row_ends);
        if (!arrays || PyList_SetItem(results, (Py_ssize_t)i, arrays)) Py_CLEAR(results);
    }
    return results;
}

static PyObject *parse(const Table *table, PyObject *wanted, const Spans *records) {
    for (size_t i = 0; i < table->count; i++) {
        Column *column = table->columns + i;
        if (!read_column(PyTuple_GetItem(wanted, (Py_ssize_t)i), column, records->count)) return NULL;
        *slot_of(table, column->name, column->key, column->listed) = column;
    }
    size_t row = 0;
    // For one record, taking the GIL back could cost far more than the parsing.
    PyThreadState *thread = records->count > 1 ? PyEval_SaveThread() : NULL;
    for (View record; row < records->count; row++)
        if (!span_at(records, row, &record) || !add_record(table, record, row)) break;
    if (thread) PyEval_RestoreThread(thread);
    if (row == records->count) return results_of(table);
    Py_INCREF(Py_None);  // from Python 3.12 on, Py_RETURN_NONE may leave this out
    return Py_None;
}

PyObject *parse_examples(PyObject *Py_UNUSED(module), PyObject *args) {
    Spans records;
    PyObject *wanted;
    Table table = {0};
    if (!PyArg_ParseTuple(args, "O&O!p", to_spans, &records, &PyTuple_Type, &wanted, &table.sequences))
        return NULL;
    table.count = (size_t)PyTuple_Size(wanted);
    while (table.mask < 8 * table.count) table.mask = 2 * table.mask + 1;
    table.columns = calloc(table.count + 1, sizeof(Column));
    table.slots = calloc(table.mask + 1, sizeof(Column *));
    PyObject *result = table.columns && table.slots ? parse(&table, wanted, &records) : PyErr_NoMemory();
    for (size_t i = 0; table.columns && i < table.count; i++) {
        free(table.columns[i].values.data);
        free(table.columns[i].ends.data);
        free(table.columns[i].cell_ends.data);
        free(table.columns[i].row_ends.data);
    }
    free(table.columns);
    free(table.slots);
    return result;
}
