"""File access through fsspec, so that a path may be a URL. Paths are never read as patterns."""

import contextlib
import os
import posixpath
import uuid
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from torchest.core.errors import ConfigError

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> tuple[Any, str]:
    """The file system that holds `path`, and the path within it."""
    path = os.fspath(path)
    if "://" not in path:
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    # Other processes write to the same folders, so a cached listing would be stale.
    try:
        return fsspec.core.url_to_fs(path, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"Cannot open {path}: {error}. Install fsspec's package for it."
        ) from error


def is_local(path: PathLike) -> bool:
    """Whether `path` is on a file system that this machine has mounted."""
    return isinstance(locate(path)[0], LocalFileSystem)


def join(folder: PathLike, *names: str) -> str:
    """`names` below `folder`."""
    return posixpath.join(os.fspath(folder), *names)


def split(path: PathLike) -> tuple[str, str]:
    """The folder of `path`, and its last name."""
    folder, name = posixpath.split(os.fspath(path).rstrip("/"))
    return folder or ".", name


def exists(path: PathLike) -> bool:
    """Whether there is a file or a folder at `path`."""
    fs, inner = locate(path)
    return bool(fs.exists(inner))


def list_names(folder: PathLike) -> list[str]:
    """The sorted names in `folder`; none if it does not exist."""
    fs, inner = locate(folder)
    try:
        if isinstance(fs, LocalFileSystem):
            return sorted(os.listdir(inner))  # ls() fails if an entry is deleted meanwhile
        return sorted({split(entry)[1] for entry in fs.ls(inner, detail=False) if entry != inner})
    except (FileNotFoundError, NotADirectoryError):
        return []


def make_folder(folder: PathLike) -> None:
    """Makes `folder` and its parents. An object store has no folders, and needs none."""
    fs, inner = locate(folder)
    if isinstance(fs, LocalFileSystem):
        fs.makedirs(inner, exist_ok=True)


def open_file(path: PathLike, mode: str = "rb") -> IO[bytes]:
    """Opens `path` in a binary mode."""
    fs, inner = locate(path)
    return fs.open(inner, mode)


def read(path: PathLike) -> bytes:
    """All of the file at `path`."""
    fs, inner = locate(path)
    return fs.cat_file(inner)


def write(path: PathLike, *chunks: bytes | memoryview) -> None:
    """Writes a file and syncs it to disk. It is not atomic: see `publish`."""
    with open_file(path, "wb") as file:
        for chunk in chunks:
            file.write(chunk)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def publish(path: PathLike, data: bytes) -> None:
    """Writes or replaces a file atomically."""
    folder, name = split(path)
    if not is_local(path):
        write(path, data)  # object stores write atomically, and their rename is a copy
        return
    make_folder(folder)
    draft = join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        write(draft, data)
        os.replace(locate(draft)[1], locate(path)[1])
    except BaseException:
        remove(draft)
        raise
    sync_folder(folder)


def sync_folder(folder: PathLike) -> None:
    """Syncs the entries of a local folder to disk, so that they survive a power failure."""
    if not is_local(folder):
        return
    descriptor = os.open(locate(folder)[1], os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: PathLike, target: PathLike) -> None:
    """Moves a file or a folder within its file system."""
    (fs, old), new = locate(source), locate(target)[1]
    make_folder(split(target)[0])
    if isinstance(fs, LocalFileSystem):
        os.rename(old, new)
        return
    for entry in fs.find(old):
        fs.cp_file(entry, new + entry.removeprefix(old))
    remove(source)


def remove(path: PathLike) -> None:
    """Removes a file, or a folder with all that it holds. A missing one is no error."""
    fs, inner = locate(path)
    with contextlib.suppress(FileNotFoundError):
        if isinstance(fs, LocalFileSystem):
            fs.rm(inner, recursive=True)
            return
        for entry in fs.find(inner):
            fs.rm_file(entry)
