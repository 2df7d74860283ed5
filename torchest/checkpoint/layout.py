"""The checkpoint format: a folder of safetensors files, and a manifest that is written last.

Tensors belong to sections, and no file mixes sections, so loading a model reads no optimizer state.
A tensor is stored as slices of rows, which different processes may have written.
State that changes after the commit goes into an amendment, beside the manifest.
Frozen tensors are in files of `model_dir/shared`, which any number of manifests may name. So are
the rows of dynamic tables, as `row_links` describes.
"""

import os
import re
from dataclasses import dataclass, field

from typing_extensions import NotRequired, TypedDict

from torchest.core import files

FORMAT_VERSION = 5
MANIFEST, AMENDMENT = "manifest.json", "amendment.json"
MODEL, OPTIMIZER, STATE = "model", "optimizer", "state"
AVERAGE = "model_average"  # its files count as the model's
ROW_IDS, ROW_VALUES, ROW_SLOTS = ROW_SECTIONS = "model_ids", "model_rows", "optimizer_rows"
SHARED, ABANDONED = "shared", "abandoned"  # folders in `model_dir`
_NAME = re.compile(r"model\.ckpt-(\d+)")


def checkpoint_path(model_dir: str, step: int) -> str:
    """Where the checkpoint of `step` is."""
    return files.join(model_dir, f"model.ckpt-{step}")


def step_of(path: str) -> int | None:
    """The step in a checkpoint's name, or None if `path` is not named like one."""
    match = _NAME.fullmatch(files.split(path)[1])
    return int(match[1]) if match else None


def model_dir_of(path: str) -> str:
    """The `model_dir` of the checkpoint at `path`, which a rollback may have set aside."""
    parent = files.split(os.path.realpath(path) if os.path.exists(path) else path)[0]
    outer, name = files.split(files.split(parent)[0])
    return outer if name == ABANDONED else parent


def is_shared(file: str) -> bool:
    """Whether a file that a manifest names is in the `SHARED` folder."""
    return file.startswith(f"{SHARED}/")


def is_complete(path: str) -> bool:
    """Whether a checkpoint was committed at `path`."""
    return files.exists(files.join(path, MANIFEST))


class Slice(TypedDict):
    """Rows `start` to `stop` of a tensor, stored as `key` in `file`. A scalar is one row.

    A shared slice also has a `digest` of its content, by which a later save recognises it.
    """

    file: str
    key: str
    start: int
    stop: int
    digest: NotRequired[str]


class Entry(TypedDict):
    """One tensor."""

    dtype: str
    shape: list[int]
    slices: list[Slice]


@dataclass
class Index:
    """What was written: each file's size and checksum, and each section's tensors."""

    files: dict[str, dict[str, int]] = field(default_factory=dict)
    tensors: dict[str, dict[str, Entry]] = field(default_factory=dict)

    def add(self, other: "Index") -> None:
        """Merges in the index of another writer."""
        self.files.update(other.files)
        for section, entries in other.tensors.items():
            ours = self.tensors.setdefault(section, {})
            for name, entry in entries.items():
                earlier = ours[name]["slices"] if name in ours else []
                ours[name] = {**entry, "slices": [*earlier, *entry["slices"]]}
