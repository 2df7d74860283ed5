"""Telling a `model_dir` from other folders."""

import os

from torchest.checkpoint import layout
from torchest.checkpoint.folder import STATE_FILE, steps_on_disk
from torchest.cluster.health.task_reports import reports_folder
from torchest.core import files
from torchest.core.errors import ConfigError, listing

_MOST_LOOKED_AT = 100


def check_model_dir(given: files.PathLike) -> str:
    """`given` as text. If no job has run there, the error says what is there instead."""
    path = os.fspath(given)
    if _is_model_dir(path):
        return path
    names = files.list_names(path)
    inner = (files.join(path, name) for name in names[:_MOST_LOOKED_AT])
    if layout.is_complete(path):
        found = f"It is one checkpoint. Give its model_dir, {layout.model_dir_of(path)}."
    elif below := [own for own in inner if _is_model_dir(own)]:
        found = f"These in it are: {listing(below, 12)}."
    elif any(name.endswith(".index") for name in names):
        found = "Its checkpoints are TensorFlow's. A job can start from them, by warm_start_from."
    elif names:
        found = f"It holds {listing(names, 12)}."
    else:
        found = "It is empty, or no folder." if files.exists(path) else "It does not exist."
    raise ConfigError(f"{path} is no model_dir. {found}")


def kept_steps(model_dir: str) -> list[int]:
    """The steps that have a whole checkpoint, in order."""
    steps = steps_on_disk(model_dir)
    return [step for step in steps if layout.is_complete(layout.checkpoint_path(model_dir, step))]


def _is_model_dir(path: str) -> bool:
    has_state = files.exists(files.join(path, STATE_FILE)) and bool(steps_on_disk(path))
    return has_state or bool(kept_steps(path) or files.list_names(reports_folder(path)))
