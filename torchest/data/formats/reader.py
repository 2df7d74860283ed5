"""What a file format has to provide, so that a `Dataset` can stream it."""

import abc
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import flat
from torchest.core.flat import FlatText, Ragged
from torchest.data.formats.storage import File, checksum
from torchest.data.stream_blocks import Part

RowLocator = Callable[[int], str]  # names the location of a row, for an error message
Label = str | tuple[str, ...] | None  # several labels are delivered as a dict
FlatColumn = np.ndarray | FlatText | Ragged


class FilePosition(NamedTuple):
    """A place in a file: the rows before it, its byte offset once decompressed, and its line."""

    row: int = 0
    offset: int = 0
    line: int = 1


class Chunk(NamedTuple):
    """Some consecutive rows of a file. They are counted, but parsed only when loaded.

    Attributes:
        load: Returns the chunk's rows from a start to a stop. If one of those rows is bad, it or
            the part's `check` raises a `RecordError`. It is not called once the next chunk is read.
    """

    mark: FilePosition
    size: int
    load: Callable[[int, int], Part]


class FormatReader(abc.ABC):
    """Reads some files of one format.

    Attributes:
        label: The columns that are returned separately from the features.
        settings: The options that decide where rows start.
    """

    def __init__(self, files: list[File], label: Label, settings: object = None) -> None:
        self.files, self.label, self.settings = files, label, settings

    @abc.abstractmethod
    def chunks(self, file: File, mark: FilePosition) -> Iterator[Chunk]:
        """The rest of `file`, from `mark` or from some earlier chunk.

        A `RecordError` from the iterator itself means that the rest of the file is unreadable.
        """

    @property
    def schema(self) -> Mapping[str, Hashable]:
        """The type of each column that was inferred from the files."""
        return {}

    @functools.cached_property
    def identity(self) -> str:
        """A checksum that tells these files from others, wherever they are kept."""
        return checksum(self.files)


def label_names(label: Label) -> tuple[str, ...]:
    """The columns that `label` names."""
    return (label,) if isinstance(label, str) else label or ()


def batch_of(columns: Mapping[str, FlatColumn], label: Label) -> Any:
    """All rows of `columns`: tensors, and what reads as arrays of text and as lists of lists."""
    features = {name: _leaf(column) for name, column in columns.items()}
    labels = {name: flat.to_objects(features.pop(name)) for name in label_names(label)}
    features = flat.hiding_flat(features)
    if label is None:
        return features
    return features, labels[label] if isinstance(label, str) else labels


def _leaf(column: FlatColumn) -> Any:
    if not isinstance(column, np.ndarray):
        return column
    if not column.dtype.hasobject:
        return torch.from_numpy(column)
    return column.tolist() if len(column) and isinstance(column[0], list) else column
