"""Decoding bytes into text, for CSV files, vocabularies and job files."""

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


class DecodeError(ValueError):
    """The bytes on `line` are invalid. The caller names the file and the fix."""

    def __init__(self, line: int) -> None:
        self.line = line


def encoding_of(head: bytes, default: str = "utf-8") -> str:
    """The codec that the byte-order mark in `head` names, or `default` if there is no mark."""
    return next((name for bom, name in _BYTE_ORDER_MARKS.items() if head.startswith(bom)), default)


def decode_file(data: bytes, default: str = "utf-8") -> str:
    """Decodes the whole content of a file strictly, by its byte-order mark or else as `default`."""
    text = ""
    try:
        for piece in codecs.iterdecode([data], encoding_of(data, default)):
            text += piece
    except UnicodeError as error:
        line = 1 + text.count("\n")
        if isinstance(error, UnicodeDecodeError):
            valid = error.object[: error.start].decode(error.encoding, "ignore")
            line += len(LINE_END.findall(valid))
        raise DecodeError(line) from None
    return text
