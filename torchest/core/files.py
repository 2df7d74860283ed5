"""File access through fsspec, so that a path may be a URL. Paths are never read as patterns.

Only a file system's own answer means that a file is absent. Any other failure is raised, after the
retries of `outages`.
"""

import base64
import contextlib
import errno
import hashlib
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from torchest.core.errors import ConfigError
from torchest.core.outages import is_mounted, is_outage, retried

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> tuple[Any, str]:
    """The file system that holds `path`, and the path within it."""
    path = os.fspath(path)
    if "://" not in path:
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    # Other processes write to the same folders, so a cached listing would be stale.
    # SFTP caches none, and would hand the option on to its connection.
    options = {} if path.startswith(("sftp://", "ssh://")) else {"use_listings_cache": False}
    try:
        return fsspec.core.url_to_fs(path, **options)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"Cannot open {path}: {error}. Install fsspec's package for it."
        ) from error


def is_local(path: PathLike) -> bool:
    """Whether `path` is on a file system that this machine has mounted."""
    return is_mounted(os.fspath(path))


def poll_secs(path: PathLike) -> float:
    """How long to pause between looks at `path`. A remote store limits and bills requests."""
    return 0.05 if is_local(path) else 1.0


def _has_folders(fs: Any) -> bool:
    """Whether `fs` has real folders and its own rename. An object store has neither."""
    return not fs.async_impl and type(fs).mv is not AbstractFileSystem.mv


def join(folder: PathLike, *names: str) -> str:
    """`names` below `folder`."""
    return posixpath.join(os.fspath(folder), *names)


def split(path: PathLike) -> tuple[str, str]:
    """The folder of `path`, and its last name."""
    protocol, separator, rest = os.fspath(path).rpartition("://")
    folder, name = posixpath.split(rest.rstrip("/"))
    return protocol + separator + folder or ".", name


@retried
def exists(path: PathLike) -> bool:
    """Whether there is a file or a folder at `path`."""
    fs, inner = locate(path)
    try:
        # fsspec's exists() answers no to every error.
        os.stat(inner) if isinstance(fs, LocalFileSystem) else fs.info(inner)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@retried
def list_names(folder: PathLike) -> list[str]:
    """The sorted names in `folder`; none if it does not exist."""
    if not is_local(folder):
        return list(list_details(folder))
    try:
        return sorted(os.listdir(locate(folder)[1]))  # ls() fails if an entry is deleted meanwhile
    except (FileNotFoundError, NotADirectoryError):
        return []


@retried
def list_details(folder: PathLike) -> dict[str, dict[str, Any]]:
    """What fsspec tells of each name in `folder`, in order, from one listing."""
    fs, inner = locate(folder)
    try:
        entries = fs.ls(inner, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    # A console marks a folder with an empty object of the folder's own name.
    found = {split(e["name"])[1]: e for e in entries if e["name"].strip("/") != inner.strip("/")}
    return dict(sorted(found.items()))


@retried
def make_folder(folder: PathLike) -> None:
    """Makes `folder` and its parents. An object store has no folders, and needs none."""
    fs, inner = locate(folder)
    if _has_folders(fs):
        fs.makedirs(inner, exist_ok=True)


@contextlib.contextmanager
def open_file(path: PathLike, mode: str = "rb") -> Iterator[IO[bytes]]:
    """Opens `path` in a binary mode. After an error in the block, no object is uploaded."""
    fs, inner = locate(path)
    with fs.open(inner, mode) as file:
        try:
            yield file
        except GeneratorExit:  # its owner has dropped it, which closes a file as usual
            raise
        except BaseException:
            if mode != "rb" and isinstance(file, AbstractBufferedFile):
                file.closed = True  # closing would commit what has been written
                with contextlib.suppress(Exception):
                    file.discard()
            raise


@retried
def read(path: PathLike) -> bytes:
    """All of the file at `path`."""
    fs, inner = locate(path)
    return fs.cat_file(inner)


@retried
def write(path: PathLike, *chunks: bytes | memoryview) -> None:
    """Writes a file and syncs it to disk. It is not atomic: see `publish`."""
    if not is_local(path):
        make_folder(split(path)[0])
    with open_file(path, "wb") as file:
        for chunk in chunks:
            file.write(chunk)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())


def copy(source: PathLike, target: PathLike) -> None:
    """Copies a file in bounded memory, also between file systems."""

    @retried
    def stream(_: PathLike) -> None:
        with open_file(source) as reader, open_file(target, "wb") as writer:
            shutil.copyfileobj(reader, writer)

    make_folder(split(target)[0])
    stream(source if is_local(target) else target)


@retried
def create(path: PathLike, data: bytes) -> bool:
    """Writes a file unless it exists, and tells whether it now holds `data`.

    Of several callers only one succeeds, if the file system can write on a condition, as S3 can.
    """
    fs, inner = locate(path)
    make_folder(split(path)[0])
    try:
        fs.pipe_file(inner, data, mode="create")
    except Exception as error:  # stores differ in how they refuse, and some lack the mode
        if is_outage(error, os.fspath(path)):
            raise
        if not exists(path):
            write(path, data)
    return read(path) == data


@retried
def publish(path: PathLike, data: bytes) -> None:
    """Writes or replaces a file atomically."""
    (fs, inner), (folder, name) = locate(path), split(path)
    if not _has_folders(fs):
        _put_object(path, data)  # object stores write atomically, and their rename is a copy
        return
    make_folder(folder)
    draft = join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        write(draft, data)
        if isinstance(fs, LocalFileSystem):
            os.replace(locate(draft)[1], inner)
        else:
            with contextlib.suppress(FileExistsError):
                fs.mv(locate(draft)[1], inner)
            if exists(draft):  # its rename does not replace a file
                remove(path)
                fs.mv(locate(draft)[1], inner)
    except BaseException:
        with contextlib.suppress(Exception):
            remove(draft)
        raise
    sync_folder(folder)


def _put_object(path: PathLike, data: bytes) -> None:
    """Uploads with an MD5 if S3 takes one, or SeaweedFS would keep a broken upload as empty."""
    fs, inner = locate(path)
    if "s3" in fs.protocol:
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest())
        try:
            return fs.pipe_file(inner, data, ContentMD5=digest.decode())
        except OSError as error:  # R2 refuses it beside the client's own checksum
            if error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
    return write(path, data)


@retried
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


@retried
def move(source: PathLike, target: PathLike) -> None:
    """Moves a file or a folder within its file system."""
    (fs, old), new = locate(source), locate(target)[1]
    make_folder(split(target)[0])
    if not _has_folders(fs):
        entries = fs.find(old)
        for entry in entries:
            fs.cp_file(entry, new + entry.removeprefix(old))
        for entry in entries:
            fs.rm_file(entry)
    elif exists(source) or not exists(target):  # or else a try has succeeded unheard
        (os.rename if isinstance(fs, LocalFileSystem) else fs.mv)(old, new)


@retried
def remove(path: PathLike) -> None:
    """Removes a file, or a folder with all that it holds. A missing one is no error."""
    fs, inner = locate(path)
    with contextlib.suppress(FileNotFoundError):
        if isinstance(fs, LocalFileSystem):
            fs.rm(inner, recursive=True)
        elif not _has_folders(fs):
            for entry in fs.find(inner):
                fs.rm_file(entry)
        elif fs.info(inner)["type"] == "directory":
            for name in list_names(path):
                remove(join(path, name))
            fs.rmdir(inner)
        else:
            fs.rm_file(inner)
