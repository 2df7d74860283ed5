"""Telling whether two tasks see the same `model_dir`."""

import uuid

from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import CheckpointError, ConfigError
from torchest.core.polling import poll

_CACHE_SECS = 3.0  # how long a network file system may take to show a new file


def ensure_model_dir_id(model_dir: str) -> str:
    """The random id of `model_dir`, which is created on first use and stored in it."""
    if (known := read_model_dir_id(model_dir)) is None:
        with naming_write_errors(path := files.join(model_dir, "state", "id")):
            files.publish(path, (known := uuid.uuid4().hex).encode())
    return known


def check_shared_model_dir(
    model_dir: str, identity: str, name: str, kind: type[Exception] = ConfigError
) -> None:
    """Raises `kind` unless the `model_dir` that task `name` sees has the chief's id, `identity`."""
    every = files.poll_secs(model_dir)
    if not poll(lambda: read_model_dir_id(model_dir) == identity, _CACHE_SECS, every=every):
        raise kind(
            f"The model_dir {model_dir} that {name} sees is not the chief's. All tasks need "
            "the same one: use a network file system or an object store, and an absolute path."
        )


def read_model_dir_id(model_dir: str) -> str | None:
    """What `ensure_model_dir_id` has returned for `model_dir`, or None."""
    try:
        return files.read(path := files.join(model_dir, "state", "id")).decode() or None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is damaged. Remove it, and start all tasks again.") from None
