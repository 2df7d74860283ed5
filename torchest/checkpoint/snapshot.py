"""`Snapshot`: the contents of a checkpoint, in memory."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchest.checkpoint import codec
from torchest.checkpoint.layout import Entry, Index
from torchest.checkpoint.reading import Checkpoint

Sections = Mapping[str, Mapping[str, torch.Tensor]]


@dataclass
class Snapshot:
    """What goes into a checkpoint. It is read like a `Checkpoint`, and readers get copies.

    Attributes:
        step: The global step.
        sections: The tensors of each section. They are the live ones, unless it was deep-copied.
        values: Everything else, in types that `codec` accepts.
        written: What other processes have already written into the checkpoint's folder.
        check: Called with the sections before they are written. It raises to prevent the save.
        path: Where it came from.
        frozen: The names of the model's tensors that are likely to be as they were last time.
        write_rows: Writes what has changed of the dynamic tables into a `model_dir`, in place of
            their sections.
    """

    step: int
    sections: Sections = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    written: Index = field(default_factory=Index)
    check: Callable[[Sections], None] | None = None
    path: str = "in memory"
    frozen: Collection[str] = ()
    write_rows: Callable[[str, int], Index] | None = None

    def entries(self, section: str) -> dict[str, Entry]:
        """See `Checkpoint.entries`."""
        return {
            name: Entry(dtype=codec.dtype_name(tensor.dtype), shape=list(tensor.shape), slices=[])
            for name, tensor in self.sections.get(section, {}).items()
        }

    def state(self, key: str) -> Any:
        """See `Checkpoint.state`."""
        return copy.deepcopy(self.values.get(key))

    def tensor(
        self, section: str, name: str, start: int = 0, stop: int | None = None
    ) -> torch.Tensor:
        """See `Checkpoint.tensor`."""
        whole = self.sections[section][name].detach()
        return (whole[start:stop] if whole.ndim else whole).clone()


SavedState = Checkpoint | Snapshot
