"""Joining streams, which must hold elements of one kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchest.core.errors import InputError
from torchest.data.stream import Cardinality, Stream


def check_alike(streams: Sequence[Stream], operation: str) -> None:
    """Refuses rows beside batches, and columns that have another type in each stream."""
    if {True, False} <= {stream.batched for stream in streams}:
        raise InputError(
            f"The datasets of {operation} must all hold rows, or all hold batches. Batch them "
            "alike, or batch the result."
        )
    types: dict[str, object] = {}
    for stream in streams:
        for name, own in stream.schema.items():
            if (first := types.setdefault(name, own)) != own:
                raise InputError(
                    f"The datasets of {operation} must agree on their types, but {name!r} is "
                    f"{first} in one and {own} in another. Convert it. A reader infers types from "
                    "its own files, so give it dtypes=, or give all the files to one reader."
                )


@dataclass(frozen=True, eq=False)
class Joined(Stream):
    """A stream of all the elements of `streams`, which are alike."""

    streams: Sequence[Stream] = field(repr=False)

    @property
    def inputs(self) -> Sequence[Stream]:
        return self.streams

    @property
    def batched(self) -> bool | None:
        """Whether the elements are batches, if any of `streams` knows."""
        return next((own.batched for own in self.streams if own.batched is not None), None)

    def cardinality(self, count_files: bool = False) -> Cardinality:
        lengths: list[Any] = [stream.cardinality(count_files) for stream in self.streams]
        return math.inf if math.inf in lengths else None if None in lengths else sum(lengths)
