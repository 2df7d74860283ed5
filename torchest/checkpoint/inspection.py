"""Looking at single values in a checkpoint."""

import numpy as np

from torchest.checkpoint.folder import open_checkpoint
from torchest.checkpoint.layout import AVERAGE, MODEL, OPTIMIZER
from torchest.checkpoint.tensorflow import TensorFlowCheckpoint, is_tensorflow_checkpoint
from torchest.core import files, nest
from torchest.core.errors import NotFoundError, suggest

GLOBAL_STEP = "global_step"


def list_variables(ckpt_dir_or_file: files.PathLike) -> list[tuple[str, list[int]]]:
    """The sorted names and shapes of the model's `state_dict` tensors, and `"global_step"`.

    For a checkpoint of TensorFlow's, they are those of its variables that hold numbers.
    """
    if is_tensorflow_checkpoint(ckpt_dir_or_file):
        theirs = TensorFlowCheckpoint(ckpt_dir_or_file)
        return [(name, list(theirs.shape(name))) for name in theirs.names]
    entries = open_checkpoint(ckpt_dir_or_file).entries(MODEL)
    return sorted({GLOBAL_STEP: [], **{name: e["shape"] for name, e in entries.items()}}.items())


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
    names = [GLOBAL_STEP, *checkpoint.entries(MODEL)]
    raise NotFoundError(f"{checkpoint.path} has no variable {name!r}. {suggest(name, names)}")
