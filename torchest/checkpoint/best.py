"""The record of a job's best checkpoint, which is never pruned."""

import dataclasses

from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import CheckpointError, CorruptCheckpointError

BEST = "best"  # the alias for that checkpoint in a path
FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class BestCheckpoint:
    """The best checkpoint, and the metric that it won on.

    Attributes:
        step: Its step.
        weights: Its `Checkpoint.weights_id`.
        metric: The name of the metric that decided.
        mode: Whether that metric's `"min"` or `"max"` is best.
        value: The metric's value.
        data: The identity of the input that it was measured on, if that has one.
        evaluation: The folder of the set that it was measured on. Version 1 does not say.
    """

    step: int
    weights: str
    metric: str
    mode: str
    value: float
    data: str | None
    evaluation: str | None


def best_path(model_dir: str) -> str:
    """The path of the record."""
    return files.join(model_dir, "state", "best.json")


def read_best(model_dir: str) -> BestCheckpoint | None:
    """The record in `model_dir`, or None."""
    try:
        saved = read_document(best_path(model_dir), "best_checkpoint", FORMAT_VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except CorruptCheckpointError as error:
        raise CheckpointError(
            f"{error} Restore it, or remove it to rank the remaining checkpoints again."
        ) from None
    saved.setdefault("evaluation", None)
    return BestCheckpoint(**{f.name: saved[f.name] for f in dataclasses.fields(BestCheckpoint)})


def write_best(model_dir: str, best: BestCheckpoint) -> None:
    """Replaces the record."""
    with naming_write_errors(path := best_path(model_dir)):
        write_document(path, "best_checkpoint", FORMAT_VERSION, dataclasses.asdict(best))
