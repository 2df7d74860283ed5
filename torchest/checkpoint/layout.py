"""The checkpoint format: a folder of safetensors files, and a manifest that is written last.

Tensors belong to sections, and no file mixes sections, so loading a model reads no optimizer state.
A tensor is stored as slices of rows, which different processes may have written.
State that changes after the commit goes into an amendment, beside the manifest.
"""

import re
from dataclasses import dataclass, field
from typing import TypedDict

from torchest.core import files

FORMAT_VERSION = 3
MANIFEST, AMENDMENT = "manifest.json", "amendment.json"
MODEL, OPTIMIZER, STATE = "model", "optimizer", "state"
_NAME = re.compile(r"model\.ckpt-(\d+)")


def checkpoint_path(model_dir: str, step: int) -> str:
    """Where the checkpoint of `step` is."""
    return files.join(model_dir, f"model.ckpt-{step}")


def step_of(path: str) -> int | None:
    """The step in a checkpoint's name, or None if `path` is not named like one."""
    match = _NAME.fullmatch(files.split(path)[1])
    return int(match[1]) if match else None


def is_complete(path: str) -> bool:
    """Whether a checkpoint was committed at `path`."""
    return files.exists(files.join(path, MANIFEST))


class Slice(TypedDict):
    """Rows `start` to `stop` of a tensor, stored as `key` in `file`. A scalar is one row."""

    file: str
    key: str
    start: int
    stop: int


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
