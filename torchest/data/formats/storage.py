"""Finding input files, and reading their bytes a block at a time."""

import contextlib
import fnmatch
import glob
import gzip
import hashlib
import itertools
import os
import posixpath
import re
import urllib.parse
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from torchest.core import files
from torchest.core.errors import ConfigTypeError, InputError, RecordError, suggest
from torchest.data.formats.once import warn_once

Patterns = files.PathLike | Iterable[files.PathLike]

BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"

_SAMPLED_FILES = 32
_SAMPLED_BYTES = 64 << 10
_VERSION_KEYS = ("mtime", "ETag", "generation", "LastModified", "last_modified", "created")
# What Spark, Hadoop and Dask keep beside the data.
_NOT_DATA = re.compile(
    r"\..*|_(SUCCESS|temporary|delta_log|(common_|spark_)?metadata|(started|committed)_.*)"
)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    """An input file, as it was when it was found. Saved positions rely on its `repr`.

    Attributes:
        source: The path, folder or pattern that it was found by, which names its file system.
        inner: Its path within that file system.
        depth: How many of its parent folders were discovered rather than named in `source`.
    """

    path: str
    size: int
    version: str
    source: str = field(default="", repr=False)
    inner: str = field(default="", repr=False)
    depth: int = field(default=0, repr=False)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file, which must not have changed: rows are found by their place in it."""
        self.check_unchanged()
        with files.locate(self.source)[0].open(self.inner, "rb") as stream:
            yield stream
        self._check_open_file()

    def _check_open_file(self) -> None:
        if files.is_local(self.source) and os.path.exists(self.inner):
            self.check_unchanged()  # a local file can be modified while it is open

    def check_unchanged(self) -> None:
        """Raises if the file is not as it was found. Call it before blaming its content."""
        if _describe(self.source, self.inner) != (self.size, self.version):
            raise InputError(
                f"{self.path} has changed or gone since this dataset was made. Leave input files "
                "as they are while they are read, or make the dataset again."
            )

    def head(self, size: int) -> bytes:
        """The first `size` bytes, as they are stored."""
        with self.open() as stream:
            return stream.read(size)

    def blocks(self, compression: str, offset: int = 0) -> Iterator[bytes]:
        """The content from `offset` on. `compression` is "GZIP", "ZLIB" or "".

        Blocks end at the same places whatever `offset` is, so a resumed job gets the same chunks.
        """
        with self.open() as stream:
            if not compression:
                if offset:
                    stream.seek(offset)
                size = BLOCK_BYTES - offset % BLOCK_BYTES
                while block := stream.read(size):
                    self._check_open_file()  # or rows of two versions would be mixed
                    yield block
                    size = BLOCK_BYTES
                return
            inflated = _gunzip(stream) if compression == "GZIP" else _inflate(stream)
            try:
                for block in skip(inflated, offset):
                    yield block
                    offset += len(block)
            except EOFError:
                self.check_unchanged()
                raise RecordError(
                    f"{self.path}, after offset {offset}: the {compression} data is cut short. "
                    "Copy or write the file again."
                ) from None
            except (zlib.error, gzip.BadGzipFile) as error:
                self.check_unchanged()
                raise RecordError(
                    f"{self.path}, after offset {offset}: this is not valid {compression} data "
                    f"({error}). The file is corrupt, or is compressed in another way."
                ) from None

    def partition(self, *, found_only: bool = False) -> dict[str, str | None]:
        """The values in the names of the folders above it, such as `day=1`."""
        folders = self.inner.split("/")[-1 - self.depth if found_only else 0 : -1]
        pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in folders if "=" in name)
        return {key: None if value == _NULL_PARTITION else value for key, value in pairs if key}


def _gunzip(stream: IO[bytes]) -> Iterator[bytes]:
    """The content of GZIP data. If it is cut short, all that precedes the cut comes first."""
    content, block = gzip.GzipFile(fileobj=stream, mode="rb"), bytearray()
    try:
        while data := content.read1(BLOCK_BYTES - len(block)):
            block += data
            if len(block) == BLOCK_BYTES:
                yield bytes(block)
                block.clear()
    except EOFError:
        yield bytes(block)
        raise
    yield bytes(block)


def _inflate(stream: IO[bytes]) -> Iterator[bytes]:
    """The content of ZLIB data, for which Python has no file class."""
    inflater = None
    while data := stream.read(BLOCK_BYTES):
        while data:
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj()
            yield inflater.decompress(data, BLOCK_BYTES)
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if inflater is not None and not inflater.eof:
        raise EOFError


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
    paths = ["/" + file.inner for file in found]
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
    fs, inner = files.locate(pattern)
    if described := _describe(pattern, inner):  # before any matching: a name may hold brackets
        return [File(pattern, *described, pattern, inner)]
    root = inner.rstrip("/").split("/")
    listed: dict[str, dict[str, Any] | None] = {}
    if fs.isdir(inner):
        listed = dict(_in_folder(pattern))
        paths = {path: files.locate(path)[1] for path in listed}
    elif glob.has_magic(pattern):
        root = list(itertools.takewhile(lambda name: not glob.has_magic(name), root))
        paths = _expand(pattern, len(root))
    else:
        folder, name = files.split(pattern)
        others = files.list_names(folder)
        raise InputError(f"There is no file {pattern}. {suggest(name, others) if others else ''}")
    found = [
        File(path, *described, pattern, inner, max(inner.count("/") - len(root), 0))
        for path, inner in sorted(paths.items())
        if (described := _describe(pattern, inner, listed.get(path)))
    ]
    if not found:
        raise InputError(f"No file matches {pattern}. Check the folder and the pattern.")
    return found


def _in_folder(folder: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """The files in `folder` and its partition folders, with what an object store lists of them."""
    fs = files.locate(folder)[0]
    details = {} if files.is_local(folder) else files.list_details(folder)
    for name in details or files.list_names(folder):
        path, info = files.join(folder, name), details.get(name, {})
        is_object = info.get("type") == "file" and ("ETag" in info or "generation" in info)
        is_folder = not is_object and fs.isdir(files.locate(path)[1])
        if "=" in name and not name.startswith(".") and is_folder:
            yield from _in_folder(path)
        elif not name.startswith((".", "_")):
            if is_folder:
                raise InputError(
                    f"{folder} holds the folder {path}. Name the files with a pattern, such as "
                    f"{files.join(folder, '**', '*.parquet')!r}."
                )
            yield path, info if is_object else None


def _expand(pattern: str, fixed: int) -> dict[str, str]:
    """The inner path of each match. The first `fixed` names of the pattern have no wildcard."""
    fs, inner = files.locate(pattern)
    if files.is_local(pattern):  # fsspec's glob does not follow links to folders
        local = inner if "://" in pattern else os.path.expanduser(pattern)
        paths = {path: os.path.abspath(path) for path in glob.glob(local, recursive=True)}
    else:
        paths = {fs.unstrip_protocol(path): path for path in fs.glob(inner)}
    asked = [name for name in inner.split("/") if name.startswith((".", "_"))]

    def is_data(path: str) -> bool:
        names = path.split("/")[fixed:]
        for level, name in enumerate(names, 1):
            if any(fnmatch.fnmatchcase(name, wanted) for wanted in asked):
                continue
            if _NOT_DATA.fullmatch(name):
                return False
            if name.startswith("_") and "=" not in name and level < len(names):
                warn_once(
                    pattern,
                    f"{pattern} leaves out the folder {name}, whose name starts with '_'. To read "
                    "it, give a pattern that spells its name out.",
                )
                return False
        return True

    return {path: inner for path, inner in paths.items() if is_data(inner)}


def _describe(
    source: str, inner: str, info: dict[str, Any] | None = None
) -> tuple[int, str] | None:
    """The size and the version of a file, or None if there is no such file."""
    fs = files.locate(source)[0]
    try:
        info = info or fs.info(os.path.realpath(inner) if files.is_local(source) else inner)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if info["type"] != "file":
        return None
    return info["size"] or 0, next((str(info[key]) for key in _VERSION_KEYS if key in info), "")
