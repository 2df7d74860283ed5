"""Checking that streams which are joined hold elements of one kind."""

from collections.abc import Sequence

from torchest.core.errors import InputError
from torchest.data.stream import Stream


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


def batched_alike(streams: Sequence[Stream]) -> bool | None:
    """Whether the elements of streams that are alike are batches, if any of them knows."""
    return next((stream.batched for stream in streams if stream.batched is not None), None)
