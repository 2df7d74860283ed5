"""A folder of exports. Each is named by its timestamp, and is complete once it has a signature."""

import contextlib
import os
import time
import uuid
import zlib
from collections.abc import Callable
from typing import Any

from torchest.checkpoint.documents import read_document
from torchest.core import files, outages
from torchest.core.errors import CheckpointError, CorruptCheckpointError, ExportError
from torchest.core.logs import warn_once

FORMAT_VERSION = 3
SIGNATURE = "signature.json"
_DRAFT = ".draft-"
_CHUNK_BYTES = 2**24


def is_export(path: files.PathLike) -> bool:
    """Whether an export was completed at `path`."""
    return files.exists(files.join(path, SIGNATURE))


def is_intact(path: files.PathLike) -> bool:
    """Whether there is an export at `path`, and each of its files matches its checksum.

    A failure to read a file that is there is raised, because it says nothing about the file.
    """
    try:
        saved = read_document(files.join(path, SIGNATURE), "export", FORMAT_VERSION)
        return all(checksum(files.join(path, name)) == own for name, own in saved["files"].items())
    except (CorruptCheckpointError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False


@outages.retried
def checksum(path: str) -> dict[str, int]:
    """What a signature records of a file."""
    size = crc = 0
    with files.open_file(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def list_exports(base: files.PathLike) -> list[str]:
    """The paths of the whole exports in `base`, oldest first."""
    return [path for name in _numbered(base) if is_export(path := files.join(base, name))]


def find_export(path: files.PathLike) -> str:
    """`path` if it is an export, or else the newest export in it."""
    if is_export(path):
        return os.fspath(path)
    if exports := list_exports(path):
        warn_of_unfinished(path, exports[-1])
        return exports[-1]
    below = (path, files.join(path, "export"))
    near = (files.join(folder, name) for folder in below for name in files.list_names(folder))
    hint = next((f"Did you mean {other}?" for other in near if list_exports(other)), None)
    versions = (path, *(files.join(path, name) for name in _numbered(path)))
    if any(files.exists(files.join(own, "saved_model.pb")) for own in versions):
        hint = "It holds a SavedModel, which only TensorFlow can run. Port the model and export it."
    raise ExportError(
        f"There is no export in {os.fspath(path)}. "
        + (hint or "Give a folder that an exporter or export_saved_model has written into.")
    )


def warn_of_unfinished(base: files.PathLike, newest: str) -> None:
    """Warns of each numbered folder in `base` that is newer than the export `newest`."""
    for name in _numbered(base):
        path = files.join(base, name)
        if int(name) > int(files.split(newest)[1]) and not is_export(path):
            warn_once(
                __name__,
                f"{path} has no {SIGNATURE}, so it is skipped and an older export is used. Unless "
                "it is still being written or copied, export the model again.",
            )


def read_signature(path: str) -> dict[str, Any]:
    """The document that describes the export at `path`."""
    try:
        return read_document(files.join(path, SIGNATURE), "export", FORMAT_VERSION)
    except (CheckpointError, OSError) as error:
        raise ExportError(f"The export {path} cannot be read. {error}") from None


def intact_signature(path: str) -> dict[str, Any] | None:
    """Like `read_signature`, but None if it is gone or damaged. A failure to read it is raised."""
    try:
        return read_document(files.join(path, SIGNATURE), "export", FORMAT_VERSION)
    except (CheckpointError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def create_export(base: files.PathLike, write: Callable[[str], None]) -> str:
    """Calls `write` on a new folder in `base`, and publishes it. Returns the export's path."""
    base = os.fspath(base)
    # An object store cannot rename a folder. There the signature, written last, publishes it.
    is_local = files.is_local(base)
    path = files.join(base, _DRAFT + uuid.uuid4().hex[:8]) if is_local else _next_path(base)
    try:
        files.make_folder(path)
        write(path)
        return _publish(path, base) if is_local else path
    except BaseException as error:
        with contextlib.suppress(Exception), outages.not_waiting():
            _remove(path)
        if not isinstance(error, OSError):
            raise
        raise ExportError(
            f"Could not write an export into {base}: {error.strerror or error}. Earlier exports "
            "are intact. Check the free space and the permissions there."
        ) from error


def _publish(draft: str, base: str) -> str:
    while True:
        target = _next_path(base)
        try:
            _rename(draft, target)
        except OSError:
            if not files.exists(target):  # otherwise another process has just taken that name
                raise
        else:
            files.sync_folder(base)
            return target


@outages.retried
def _rename(draft: str, target: str) -> None:
    os.rename(files.locate(draft)[1], files.locate(target)[1])


def prune(base: str, keep: int | None) -> None:
    """Removes all but the newest `keep` exports, and whatever a crash left unfinished."""
    drafts = [name for name in files.list_names(base) if name.startswith(_DRAFT)]
    # One listing decides, so that an export which appears meanwhile is not taken for unwanted.
    paths = [files.join(base, name) for name in (*_numbered(base), *drafts)]
    whole = [path for path in paths[: len(paths) - len(drafts)] if is_export(path)]
    kept = whole[-keep if keep else 0 :]
    for path in paths:
        if path not in kept:
            _remove(path)


def _remove(path: str) -> None:
    files.remove(files.join(path, SIGNATURE))  # first, so that no reader trusts what is left
    files.remove(path)


def _numbered(base: files.PathLike) -> list[str]:
    return sorted(filter(str.isdecimal, files.list_names(base)), key=int)


def _next_path(base: str) -> str:
    """A path named by the Unix time, increased if needed so that it sorts last."""
    taken = (int(name) + 1 for name in _numbered(base))
    return files.join(base, str(max([int(time.time()), *taken])))
