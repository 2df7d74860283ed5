"""Looking at single values in a checkpoint."""

import numpy as np

from torchest.checkpoint import codec
from torchest.checkpoint.folder import open_checkpoint
from torchest.checkpoint.layout import AVERAGE, MODEL, OPTIMIZER, Entry
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.row_reader import RowReader
from torchest.checkpoint.tensorflow import TensorFlowCheckpoint, is_tensorflow_checkpoint
from torchest.core import files, nest
from torchest.core.errors import NotFoundError, suggest
from torchest.core.keyed.keyed_rows import VALUES

GLOBAL_STEP = "global_step"


def list_variables(ckpt_dir_or_file: files.PathLike) -> list[tuple[str, list[int]]]:
    """The sorted names and shapes of the model's `state_dict` tensors, and `"global_step"`.

    For a checkpoint of TensorFlow's, they are those of its variables that hold numbers.
    """
    if is_tensorflow_checkpoint(ckpt_dir_or_file):
        theirs = TensorFlowCheckpoint(ckpt_dir_or_file)
        return [(name, list(theirs.shape(name))) for name in theirs.names]
    entries = variables_in(open_checkpoint(ckpt_dir_or_file))
    return sorted({GLOBAL_STEP: [], **{name: e["shape"] for name, e in entries.items()}}.items())


def variables_in(checkpoint: Checkpoint) -> dict[str, Entry]:
    """The type and shape of each of the model's tensors. A dynamic table is `weight` and `ids`."""
    entries, reader = dict(checkpoint.entries(MODEL)), RowReader(checkpoint)
    for name, like in reader.tables.items():
        shape = [reader.num_rows(name), like.shape[1]]
        entries[name] = Entry(dtype=codec.dtype_name(like.dtype), shape=shape, slices=[])
        entries[_ids_name(name)] = Entry(dtype="int64", shape=shape[:1], slices=[])
    return entries


def _ids_name(table: str) -> str:
    return f"{table.removesuffix('weight')}ids"


def load_variable(ckpt_dir_or_file: files.PathLike, name: str) -> np.ndarray:
    """A value that `list_variables` names, or optimizer state: `<optimizer>/<parameter>/<slot>`.

    With `ema_decay`, a weight's average is `<parameter>/ExponentialMovingAverage`.
    """
    if is_tensorflow_checkpoint(ckpt_dir_or_file):
        return nest.to_numpy(TensorFlowCheckpoint(ckpt_dir_or_file).read(name))
    checkpoint = open_checkpoint(ckpt_dir_or_file)
    if name == GLOBAL_STEP:
        return np.array(checkpoint.step)
    for section in (MODEL, OPTIMIZER):
        if name in checkpoint.entries(section):
            return nest.to_numpy(checkpoint.tensor(section, name))
    if (weight := name.removesuffix("/ExponentialMovingAverage")) in checkpoint.entries(AVERAGE):
        return nest.to_numpy(checkpoint.tensor(AVERAGE, weight))
    for table in (reader := RowReader(checkpoint)).tables:
        if name == table:
            return nest.to_numpy(reader.read(table).columns[VALUES].tensor())
        if name == _ids_name(table):
            return reader.read(table).ids
    names = [GLOBAL_STEP, *checkpoint.entries(MODEL), *reader.tables]
    raise NotFoundError(f"{checkpoint.path} has no variable {name!r}. {suggest(name, names)}")
