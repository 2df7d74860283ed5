"""Finding input files, and reading their bytes a block at a time."""

import glob
import hashlib
import os
import posixpath
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from torchest.core import files
from torchest.core.errors import ConfigTypeError, InputError, suggest

Patterns = files.PathLike | Iterable[files.PathLike]

BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"
WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}

_SAMPLED_FILES = 32
_SAMPLED_BYTES = 64 << 10
_VERSION_KEYS = ("mtime", "ETag", "generation", "LastModified", "last_modified", "created")


class File(NamedTuple):
    """An input file, as it was when it was found."""

    path: str
    size: int
    version: str

    def open(self) -> IO[bytes]:
        """Opens the file, which must not have changed: rows are found by their place in it."""
        now = _describe(self.path)
        if now is None or now.size != self.size:
            raise InputError(
                f"{self.path} has changed or gone since this dataset was made. Leave input files "
                "as they are while they are read, or make the dataset again."
            )
        return files.open_file(self.path)

    def head(self, size: int) -> bytes:
        """The first `size` bytes, as they are stored."""
        with self.open() as stream:
            return stream.read(size)

    def blocks(self, compression: str, offset: int = 0) -> Iterator[bytes]:
        """The content from `offset` on. `compression` is "GZIP", "ZLIB" or ""."""
        with self.open() as stream:
            if offset and not compression:
                stream.seek(offset)
            stored = iter(lambda: stream.read(BLOCK_BYTES), b"")
            yield from skip(self._inflate(stored, compression), offset) if compression else stored

    def _inflate(self, stored: Iterator[bytes], compression: str) -> Iterator[bytes]:
        inflater, offset = None, 0
        try:
            for data in stored:
                while data:
                    if inflater is None or inflater.eof:  # `cat a.gz b.gz` is a valid file
                        inflater = zlib.decompressobj(WINDOW_BITS[compression])
                    block = inflater.decompress(data, BLOCK_BYTES)
                    data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                    offset += len(block)
                    yield block
        except zlib.error as error:
            raise InputError(
                f"{self.path}, after offset {offset}: this is not valid {compression} data "
                f"({error}). The file is corrupt, or is compressed in another way."
            ) from None
        if inflater is not None and not inflater.eof:
            raise InputError(
                f"{self.path}, offset {offset}: the {compression} data is cut short. "
                "Copy or write the file again."
            )


def skip(blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """`blocks` without their first `size` bytes."""
    for block in blocks:
        if size < len(block):
            yield block[size:]
        size = max(0, size - len(block))


def checksum(found: Sequence[File]) -> str:
    """A checksum of the files' names below their common folder, their sizes and some content.

    A copy of the files in another folder has the same. The content is the first and the last
    64 KiB of up to 32 files, spread evenly over the list.
    """
    paths = ["/" + files.locate(file.path)[1] for file in found]
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    listed = [(posixpath.relpath(p, folder), f.size) for p, f in zip(paths, found, strict=True)]
    digest = hashlib.blake2b(ascii(listed).encode(), digest_size=8)
    last = len(found) - 1
    for number in sorted({last * step // (_SAMPLED_FILES - 1) for step in range(_SAMPLED_FILES)}):
        with found[number].open() as stream:
            digest.update(stream.read(_SAMPLED_BYTES))
            stream.seek(max(stream.tell(), found[number].size - _SAMPLED_BYTES))
            digest.update(stream.read(_SAMPLED_BYTES))
    return digest.hexdigest()


def find(patterns: Patterns) -> list[File]:
    """The files that paths, URLs, folders or glob patterns name. Each one's matches are sorted."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed: list[Any] = list(patterns) if several else [patterns]  # type: ignore[arg-type]
    if not listed or not all(isinstance(pattern, (str, os.PathLike)) for pattern in listed):
        raise ConfigTypeError(
            f"files must be a path, a URL, a pattern or a list of them, but is {patterns!r:.80}."
        )
    if isinstance(patterns, (set, frozenset)):
        listed.sort(key=os.fspath)  # or each process would have an order of its own
    return [file for pattern in listed for file in _matches(os.fspath(pattern))]


def _matches(pattern: str) -> list[File]:
    if file := _describe(pattern):  # before any matching, since a name may hold brackets
        return [file]
    fs, inner = files.locate(pattern)
    if fs.isdir(inner):
        # Spark and its kin leave _SUCCESS and .crc files beside the data.
        names = [name for name in files.list_names(pattern) if not name.startswith((".", "_"))]
        paths = [files.join(pattern, name) for name in names]
        if nested := [path for path in paths if fs.isdir(files.locate(path)[1])]:
            raise InputError(
                f"{pattern} holds the folder {nested[0]}. Name the files with a pattern, such as "
                f"{files.join(pattern, '**', '*.parquet')!r}."
            )
    elif not glob.has_magic(pattern):
        folder, name = files.split(pattern)
        others = files.list_names(folder)
        raise InputError(f"There is no file {pattern}. {suggest(name, others) if others else ''}")
    elif files.is_local(pattern):
        paths = glob.glob(
            inner if "://" in pattern else os.path.expanduser(pattern), recursive=True
        )
    else:
        root = pattern.removesuffix(inner.lstrip("/"))  # keeps the protocol and the host
        paths = [
            fs.unstrip_protocol(path) if root == pattern or not root else root + path.lstrip("/")
            for path in fs.glob(inner)
        ]
    found = [file for path in sorted(paths) if (file := _describe(path))]
    if not found:
        raise InputError(f"No file matches {pattern}. Check the folder and the pattern.")
    return found


def _describe(path: str) -> File | None:
    fs, inner = files.locate(path)
    try:
        info = fs.info(os.path.realpath(inner) if files.is_local(path) else inner)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if info["type"] != "file":
        return None
    version = next((str(info[key]) for key in _VERSION_KEYS if key in info), "")
    return File(path, info["size"] or 0, version)
