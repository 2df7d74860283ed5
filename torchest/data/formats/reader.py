"""What a file format has to provide, so that a `Dataset` can stream it."""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.data.formats.storage import File, checksum

RowLocator = Callable[[int], str]  # names the location of a row, for an error message


class FilePosition(NamedTuple):
    """A place in a file: the rows before it, its byte offset once decompressed, and its line."""

    row: int = 0
    offset: int = 0
    line: int = 1


class Chunk(NamedTuple):
    """Some consecutive rows of a file. They are counted, but parsed only when loaded.

    Attributes:
        load: Returns the rows as a block: an array of records, with a field for each column.
    """

    mark: FilePosition
    size: int
    load: Callable[[], np.ndarray]

    @property
    def stop(self) -> int:
        """The number of the first row after this chunk."""
        return self.mark.row + self.size


class FormatReader(abc.ABC):
    """Reads some files of one format.

    Attributes:
        label: The column that is returned separately from the features, if any.
        settings: The options that decide where rows start.
    """

    def __init__(self, files: list[File], label: str | None, settings: object = None) -> None:
        self.files, self.label, self.settings = files, label, settings

    @abc.abstractmethod
    def chunks(self, file: File, mark: FilePosition) -> Iterator[Chunk]:
        """The rest of `file`, from `mark` or from some earlier chunk."""

    def as_batch(self, block: np.ndarray) -> Any:
        """A copy of a block's rows, as the user sees them."""
        return batch_of({name: block[name].copy() for name in block.dtype.names or ()}, self.label)

    @functools.cached_property
    def identity(self) -> str:
        """A checksum that tells these files from others, wherever they are kept."""
        return checksum(self.files)


def block_of(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Columns of equal length as one array of records, which moves a row in one operation."""
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    block = np.empty(len(next(iter(columns.values()))), fields)
    for name, column in columns.items():
        block[name] = column
    return block


def batch_of(columns: Mapping[str, np.ndarray], label: str | None) -> Any:
    """The features, or `(features, labels)`: tensors, arrays of text, and lists of lists."""
    features = {name: _leaf(column) for name, column in columns.items()}
    return features if label is None else (features, features.pop(label))


def _leaf(column: np.ndarray) -> Any:
    if not column.dtype.hasobject:
        return torch.from_numpy(column)
    return column.tolist() if len(column) and isinstance(column[0], list) else column
