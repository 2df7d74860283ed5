"""Reading a text file as UTF-8, whatever its encoding and compression."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress

from torchest.core.errors import ConfigError, InputError
from torchest.data.formats import storage
from torchest.data.formats.storage import File
from torchest.data.formats.text import encoding_of

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}

# Bytes that are invalid in another encoding become invalid UTF-8, and so spoil only their own row.
_KEEP_INVALID = "torchest.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udcff", error.end))


def check_encoding(encoding: str | None) -> None:
    """Refuses a name that Python has no codec for."""
    try:
        codecs.lookup(encoding or "utf-8")
    except (LookupError, TypeError):
        raise ConfigError(f"There is no encoding {encoding!r}. Try 'utf-8' or 'cp1252'.") from None


def is_utf8(text: bytes) -> bool:
    """Whether `text` can be decoded."""
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


class TextFile:
    """A file that should hold `form`, such as "CSV". Without a `compression`, gzip is detected.

    Attributes:
        bom: The bytes that a UTF-8 file has before its text.
    """

    def __init__(
        self, file: File, form: str, encoding: str | None, compression: str | None = None
    ) -> None:
        self.file, head = file, file.head(8)
        if compression is None:
            compression = "GZIP" if head.startswith(storage.GZIP_MAGIC) else ""
        self._compression = compression
        if compression == "GZIP":  # `utf8` reports damage
            with file.open() as stream, suppress(EOFError, zlib.error, gzip.BadGzipFile):
                head = gzip.open(stream).read(8)  # noqa: SIM115
        elif compression:
            head = next(file.blocks(compression), b"")
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise InputError(f"{file.path} is {kind}. Save it as {form}, plain or with gzip.")
        declared = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
        self._encoding = encoding_of(head, declared)
        self.bom = len(codecs.BOM_UTF8) if self._encoding == "utf-8-sig" else 0
        if self._encoding == "utf-8" and head[:4].count(0) > 1:
            raise InputError(
                f"{file.path} is not UTF-8 text. If it is UTF-16, pass encoding='utf-16-le' or "
                "'utf-16-be'."
            )

    def utf8(self, offset: int) -> Iterator[bytes]:
        """The text from `offset` on, without a byte-order mark. Check it with `is_utf8`."""
        if self._encoding.startswith("utf-8"):
            return self.file.blocks(self._compression, offset + self.bom)
        return storage.skip(self._transcoded(), offset)

    def invalid(self, line: int) -> str:
        """The message for a line that is not `is_utf8`."""
        encoding = "UTF-8" if self._encoding.startswith("utf-8") else self._encoding
        return (
            f"{self.file.path}, line {line}: this is not {encoding} text. Pass the file's "
            "encoding, such as encoding='cp1252' for one that Excel saved in western Europe or "
            "America."
        )

    def _transcoded(self) -> Iterator[bytes]:
        blocks = self.file.blocks(self._compression)
        try:
            for text in codecs.iterdecode(blocks, self._encoding, _KEEP_INVALID):
                yield text.encode(errors="surrogatepass")
        except UnicodeError:  # UTF-16 or UTF-32 without a byte-order mark
            raise InputError(self.invalid(1)) from None
