"""Saving and restoring dynamic tables, which checkpoints hold apart from the model's tensors."""

from collections.abc import Mapping

import torch
from torch import nn

from torchest.checkpoint.layout import Index
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.row_links import WHOLE, IdPart, LinkKey, as_sections, counts_store
from torchest.checkpoint.row_reader import RowReader
from torchest.checkpoint.row_writer import RowWriter
from torchest.checkpoint.snapshot import SavedState, Sections
from torchest.core.keyed.keyed_rows import VALUES, KeyedRows
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.nn.dynamic.dynamic_table import DynamicTable
from torchest.state.finite_check import FiniteCheck


class SavedTables:
    """`tables`, by the names of their parameters. They hold `part` of the ids."""

    def __init__(self, tables: Mapping[str, DynamicTable], part: IdPart = WHOLE) -> None:
        self._tables, self._part = tables, part
        self._stores: dict[str, KeyedRows] = {}
        for name, table in tables.items():
            self._stores |= {name: table.rows, counts_store(name): table.counts}
        self._writer = RowWriter(self._stores, part)

    @classmethod
    def of(cls, model: nn.Module) -> "SavedTables":
        """The tables of `model` whose rows are in this process."""
        links = dynamic_tables(model).items()
        return cls({name: link.table for name, link in links if not link.is_remote})

    def __bool__(self) -> bool:
        return bool(self._tables)

    def sections(self) -> Sections:
        """The live tensors, for a `Snapshot`."""
        return as_sections(self._stores)

    def write(self, model_dir: str, step: int) -> Index:
        """Writes what has changed, and returns all that the checkpoint of `step` needs."""
        finite = FiniteCheck({})

        def check(key: LinkKey, values: torch.Tensor) -> None:
            if key.column == VALUES:
                finite(step, {key.store: values}, {})
            else:
                finite(step, {}, {f"{key.store}/{key.column}": values})

        return self._writer.write(model_dir, check)

    def restore(self, saved: SavedState, *, slots: bool) -> None:
        """Loads the rows, counts and ages, and the optimizer's state if `slots`."""
        if not self._tables:
            return
        RowReader(saved).load(self._stores, self._part, slots)
        for table in self._tables.values():
            table.after_load(saved.step)
        self._writer.go_on_from(saved if isinstance(saved, Checkpoint) else None)


def misfits(model: nn.Module, saved: SavedState) -> list[str]:
    """How the dynamic tables of `model` differ from those of `saved`."""
    ours = {name: link.table.weight.shape[1] for name, link in dynamic_tables(model).items()}
    theirs = {name: like.shape[1] for name, like in RowReader(saved).tables.items()}

    def describe(width: int | None) -> str:
        return "no dynamic table" if width is None else f"a dynamic table of width {width}"

    return [
        f"{name} is {describe(theirs.get(name))} there and {describe(ours.get(name))} in the model"
        for name in theirs | ours
        if theirs.get(name) != ours.get(name)
    ]
