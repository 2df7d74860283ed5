"""Evaluation and export results, stored in `model_dir` so that a restart can skip them."""

import logging
import math
import os
from dataclasses import dataclass, field
from typing import Any

from torchest.checkpoint import codec
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import CorruptCheckpointError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_INSIDE = "{model_dir}/"


@dataclass
class EvalRecord:
    """The evaluation of one checkpoint.

    Attributes:
        step: The checkpoint's step.
        weights: That checkpoint's `weights_id`, which is unique even within a step.
        metrics: The result.
        exports: For each exporter, the path of its export, or None if it skipped the checkpoint.
        final: Whether the exporters have been told that it is the job's last.
        data: The identity of the input that it was measured on, if that has one.
    """

    step: int
    weights: str
    metrics: dict[str, Any]
    exports: dict[str, str | None] = field(default_factory=dict)
    final: bool = False
    data: str | None = None


def is_same_data(first: str | None, second: str | None) -> bool:
    """Whether results on these two inputs are comparable. An unknown identity matches any."""
    return first is None or second is None or first == second


def stored_metrics(metrics: Any, version: int) -> dict[str, Any]:
    """Decodes a result. Format version 1 gave an empty evaluation a loss of 0."""
    decoded = codec.decode(metrics)
    was_empty = version == 1 and decoded.keys() == {"loss", "global_step"} and not decoded["loss"]
    return {**decoded, "loss": math.nan} if was_empty else decoded


class EvalResultStore:
    """The records of one evaluation name. Each has its own file, so a write stays small."""

    def __init__(self, eval_dir: str) -> None:
        model_dir, self.name = files.split(eval_dir)
        self.folder = files.join(model_dir, "state", self.name)
        self._root = files.join(model_dir, "")  # exports are stored without it, so that it can move

    def steps(self) -> list[int]:
        """The steps that have a record, in rising order."""
        stems = (name.removesuffix(".json") for name in files.list_names(self.folder))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read(self, step: int, weights: str | None = None) -> EvalRecord | None:
        """The record of `step`, unless there is none or it is of other `weights`."""
        try:
            saved = read_document(self._path(step), "evaluation", FORMAT_VERSION)
        except FileNotFoundError:
            return None
        except CorruptCheckpointError as error:
            logger.warning("%s That step counts as not evaluated.", error)
            return None
        metrics = stored_metrics(saved["metrics"], saved["version"])
        exports = {name: path and self._absolute(path) for name, path in saved["exports"].items()}
        if weights not in (None, saved["weights"]):
            return None
        return EvalRecord(
            step, saved["weights"], metrics, exports, saved["final"], saved.get("data")
        )

    def write(self, record: EvalRecord) -> None:
        """Stores `record`."""
        with naming_write_errors(path := self._path(record.step)):
            exports = {name: made and self._relative(made) for name, made in record.exports.items()}
            metrics = codec.encode_lossily(record.metrics)
            content = {**vars(record), "exports": exports, "metrics": metrics}
            write_document(path, "evaluation", FORMAT_VERSION, content)

    def _path(self, step: int) -> str:
        return files.join(self.folder, f"{step}.json")

    def _relative(self, path: files.PathLike) -> str:
        path = os.fspath(path)
        return _INSIDE + path.removeprefix(self._root) if path.startswith(self._root) else path

    def _absolute(self, path: str) -> str:
        return self._root + path.removeprefix(_INSIDE) if path.startswith(_INSIDE) else path
