"""The kinds of file that weights can come from, behind one interface."""

import abc
import os
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from torchest.checkpoint import layout
from torchest.checkpoint.best import BEST
from torchest.checkpoint.folder import latest_checkpoint, open_checkpoint
from torchest.checkpoint.row_reader import RowReader
from torchest.checkpoint.tensorflow import TensorFlowCheckpoint, is_tensorflow_checkpoint
from torchest.core import files
from torchest.core.errors import CheckpointError, CorruptCheckpointError
from torchest.nn.descriptions import COLUMNS


class Stored(NamedTuple):
    """A variable in a source: the rows from `first_row` of the tensor `key`, or a dynamic table."""

    key: str
    shape: tuple[int, ...]
    first_row: int = 0
    is_dynamic: bool = False


class WeightSource(abc.ABC):
    """Named tensors on disk. It pickles as its path, so each parameter server opens it itself.

    Attributes:
        path: Its absolute path or URL.
        variables: What it holds, by name.
    """

    path: str
    variables: dict[str, Stored]

    @abc.abstractmethod
    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        """Rows `start` to `stop` of a tensor. A scalar is one row."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)


class TorchestSource(WeightSource):
    """A checkpoint of torchest's, or the newest one in a `model_dir`."""

    def __init__(self, path: str) -> None:
        self.checkpoint = open_checkpoint(path)
        self.path = self.checkpoint.path
        entries = self.checkpoint.entries(layout.MODEL)
        self.variables = {key: Stored(key, tuple(e["shape"])) for key, e in entries.items()}
        for key, like in RowReader(self.checkpoint).tables.items():
            self.variables[key] = Stored(key, tuple(like.shape), is_dynamic=True)
        for name, (key, start, stop) in (self.checkpoint.state(COLUMNS) or {}).items():
            whole = self.variables[key]
            self.variables[name] = whole._replace(
                shape=(stop - start, *whole.shape[1:]), first_row=start
            )

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        return torch.atleast_1d(self.checkpoint.tensor(layout.MODEL, key, start, stop))


class TensorFlowSource(WeightSource):
    """A checkpoint of TensorFlow's. A checksum covers a whole variable, so one is read whole."""

    def __init__(self, path: str) -> None:
        self._checkpoint = checkpoint = TensorFlowCheckpoint(path)
        self.path = checkpoint.prefix
        self.variables = {name: Stored(name, checkpoint.shape(name)) for name in checkpoint.names}
        self._last: dict[str, torch.Tensor] = {}

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        if key not in self._last:
            self._last.clear()
            self._last[key] = torch.atleast_1d(self._checkpoint.read(key))
        return self._last[key][start:stop]

    def partitions(self, key: str) -> list[int]:
        """The number of rows in each of a variable's partitions."""
        return self._checkpoint.partitions(key)


class SafetensorsSource(WeightSource):
    """A safetensors file. A local one is mapped, and any other is read whole."""

    def __init__(self, path: str) -> None:
        self.path = path
        load_file, load = safetensors.torch.load_file, safetensors.torch.load
        try:
            self._tensors = load_file(path) if files.is_local(path) else load(files.read(path))
        except safetensors.SafetensorError as error:
            raise CorruptCheckpointError(
                f"{path} is damaged, or is no safetensors file ({error}). A pickle from torch.save "
                "is never read: convert it with safetensors.torch.save_model."
            ) from None
        self.variables = {key: Stored(key, tuple(t.shape)) for key, t in self._tensors.items()}

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        return torch.atleast_1d(self._tensors[key])[start:stop]


def open_source(given: files.PathLike) -> WeightSource:
    """Whatever kind of source is at `given`."""
    system, inner = files.locate(given)
    path = inner if files.is_local(given) else os.fspath(given)
    if files.split(path)[1] == BEST and not files.exists(path):
        path = open_checkpoint(path).path
    if is_tensorflow_checkpoint(path):
        return TensorFlowSource(path)
    if system.isfile(inner):
        return SafetensorsSource(path)
    if layout.is_complete(path) or latest_checkpoint(path) is not None:
        return TorchestSource(path)
    raise CheckpointError(
        f"There is nothing to warm-start from at {os.fspath(given)}. Give a torchest or TensorFlow "
        "checkpoint, the model_dir that holds one, or a safetensors file."
    )
