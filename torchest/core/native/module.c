// The module torchest.core.native._loops. Its signatures are in _loops.pyi.
#include "loops.h"

#define FUNCTION(name, doc) {#name, name, METH_VARARGS, doc}

static PyMethodDef functions[] = {
    FUNCTION(gather, "The strings of all pieces, one after another."),
    FUNCTION(record_bounds, "The bounds of the whole TFRecord records that data starts with."),
    FUNCTION(count_intact, "How many records come before the first with a wrong checksum."),
    FUNCTION(parse_examples, "The columns of some examples, or None if one is not regular."),
    FUNCTION(fingerprint_text, "FarmHash's Fingerprint64 of each string."),
    FUNCTION(fingerprint_integers, "FarmHash's Fingerprint64 of each int64, as decimal text."),
    FUNCTION(bucket_text, "The table rows of hashed and crossed columns, and each one's width."),
    FUNCTION(cell_marks, "-1 and the offsets of delimiters and line feeds, and the number of lines."),
    FUNCTION(cell_integers, "The integers in some cells, and which columns have nothing else."),
    FUNCTION(probe_ids, "The slot of each id in an id-to-row map, or -1."),
    FUNCTION(place_ids, "Puts consecutive rows into the free slots of their ids."),
    {0},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_loops", .m_methods = functions};

PyMODINIT_FUNC PyInit__loops(void) {
    fill_crc_tables();
    return PyModule_Create(&module);
}
