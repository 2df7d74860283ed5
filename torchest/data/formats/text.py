"""Turning bytes into text, for CSV files, vocabularies and job files."""

import codecs
import re

LINE_END = re.compile(r"\r\n|\r|\n")

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(head: bytes, unmarked: str = "utf-8") -> str:
    """The codec for the text that starts with `head`: its byte-order mark's, or `unmarked`."""
    return next((name for bom, name in _BYTE_ORDER_MARKS.items() if head.startswith(bom)), unmarked)


def line_of(error: UnicodeDecodeError) -> int:
    """The line, counting from 1, on which decoding failed."""
    return len(LINE_END.findall(error.object[: error.start].decode(error.encoding, "ignore"))) + 1
