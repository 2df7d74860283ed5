"""Exporters: which evaluated checkpoints become exports, and how many of those are kept."""

import abc
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torchest.checkpoint import codec
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.checks import check_choice, check_int
from torchest.core.errors import (
    CheckpointError,
    ConfigError,
    ConfigTypeError,
    CorruptCheckpointError,
    ExportError,
    suggest,
)
from torchest.estimator.estimator import Estimator
from torchest.export import folder
from torchest.export.receivers import ReceiverFn
from torchest.export.writing import Assets

Metrics = Mapping[str, Any]

BEST = "best.json"
BEST_VERSION = 1


class Exporter(abc.ABC):
    """Is offered each evaluated checkpoint, on one process, and may export it."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of its folder in `<model_dir>/export`."""

    @abc.abstractmethod
    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> str | None:
        """Returns the path of the checkpoint's export below `export_path`, or None to pass.

        A checkpoint may be offered again: after a crash, or when it turns out to be the last.
        """

    def rehearse(self, estimator: Estimator) -> None:  # noqa: B027
        """Raises before training starts what `export` would raise later. It writes nothing."""


class StockExporter(Exporter):
    """An exporter that calls `Estimator.export_saved_model`, once for a checkpoint."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn | None,
        assets_extra: Assets | None,
        exports_to_keep: int | None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\.][^/\\]*", name):
            raise ConfigError(f"name must be the name of a folder, such as 'best', not {name!r}.")
        if not (serving_input_receiver_fn is None or callable(serving_input_receiver_fn)):
            raise ConfigTypeError(
                f"serving_input_receiver_fn must be a function, but is a "
                f"{type(serving_input_receiver_fn).__name__}. Build one with "
                "te.export.build_raw_serving_input_receiver_fn(example_features)."
            )
        check_int("exports_to_keep", exports_to_keep, optional=True)
        self._name, self._keep = name, exports_to_keep
        self.serving_input_receiver_fn, self.assets_extra = serving_input_receiver_fn, assets_extra

    @property
    def name(self) -> str:
        return self._name

    def rehearse(self, estimator: Estimator) -> None:
        estimator._rehearse_export(self.serving_input_receiver_fn, self.assets_extra)

    def _export_once(self, estimator: Estimator, base: str, checkpoint: Checkpoint) -> str | None:
        path = _export_of(base, checkpoint.step, checkpoint.weights_id)
        path = path or estimator.export_saved_model(
            base, self.serving_input_receiver_fn, self.assets_extra, checkpoint_path=checkpoint.path
        )
        if path is not None:
            folder.prune(base, self._keep)
        return path


class LatestExporter(StockExporter):
    """Exports every evaluated checkpoint.

    Args:
        name: Exports go into `<model_dir>/export/<name>`.
        serving_input_receiver_fn: As for `Estimator.export_saved_model`.
        assets_extra: As for `Estimator.export_saved_model`.
        exports_to_keep: Older exports are removed. None keeps all.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
        *,
        exports_to_keep: int | None = 5,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, exports_to_keep)

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> str | None:
        return self._export_once(estimator, export_path, Checkpoint(checkpoint_path))


class FinalExporter(StockExporter):
    """Exports the checkpoint with which training ends. See `LatestExporter` for the arguments."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, None)

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> str | None:
        if not is_the_final_export:
            return None
        return self._export_once(estimator, export_path, Checkpoint(checkpoint_path))


class BestExporter(StockExporter):
    """Exports each checkpoint that beats all before it, so its newest export is the best.

    The best result is stored with the exports, and a restarted job goes on from it. See
    `LatestExporter` for the other arguments.

    Args:
        metric: The metric that decides; `"loss"` by default. A NaN never wins.
        mode: Whether the best is its `"min"` or its `"max"`. Any metric but the loss needs one.
        compare_fn: Decides in place of those two. It is given the best result and the current
            one, and returns whether the current one is better.
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
        *,
        metric: str | None = None,
        mode: str | None = None,
        compare_fn: Callable[[Metrics, Metrics], bool] | None = None,
        exports_to_keep: int | None = 5,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, exports_to_keep)
        if compare_fn is not None and (metric, mode) != (None, None):
            raise ConfigError("compare_fn decides in place of metric and mode. Give only one.")
        if not (compare_fn is None or callable(compare_fn)):
            raise ConfigTypeError(f"compare_fn must be a function, but is {compare_fn!r}.")
        if mode is None and metric not in (None, "loss", "average_loss"):
            raise ConfigError(f"metric {metric!r} needs a mode: 'max' if more is better, or 'min'.")
        check_choice("mode", mode or "min", ("min", "max"))
        self._metric, self._compare_fn = metric or "loss", compare_fn
        self._sign = 1 if mode == "max" else -1

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> str | None:
        checkpoint = Checkpoint(checkpoint_path)
        best = self._recall(estimator, export_path)
        if not self._beats(best and codec.decode(best["metrics"]), eval_result):
            return _export_of(export_path, checkpoint.step, checkpoint.weights_id)
        winner = {
            "checkpoint": checkpoint.path,
            "step": checkpoint.step,
            "weights": checkpoint.weights_id,
            "metrics": codec.encode_lossily(eval_result),
        }
        # Announced first: after a crash, no export may exist whose result is unknown.
        _write_standing(export_path, best, pending=winner)
        path = self._export_once(estimator, export_path, checkpoint)
        _write_standing(export_path, winner)
        return path

    def _recall(self, estimator: Estimator, base: str) -> dict[str, Any] | None:
        """The best so far, once an export that a crash interrupted has been seen through."""
        best, pending = _read_standing(base)
        if pending is None:
            return best
        if (checkpoint := _surviving(pending)) is not None:
            self._export_once(estimator, base, checkpoint)
        if _export_of(base, pending["step"], pending["weights"]):
            best = pending
        _write_standing(base, best)
        return best

    def _beats(self, best: Metrics | None, current: Metrics) -> bool:
        if self._compare_fn is not None:
            return best is None or bool(self._compare_fn(best, current))
        score = self._score(current)
        if best is None or self._metric not in best:
            return not math.isnan(score)
        return score > self._score(best)

    def _score(self, result: Metrics) -> float:
        what = f"The exporter {self.name!r} compares the metric {self._metric!r}"
        if self._metric not in result:
            raise ConfigError(f"{what}, which evaluation lacks. {suggest(self._metric, result)}")
        try:
            return self._sign * float(result[self._metric])
        except (TypeError, ValueError):
            raise ConfigError(f"{what}, which is not one number. Give a compare_fn.") from None


def _export_of(base: str, step: int, weights: str) -> str | None:
    """The export in `base` of the checkpoint with that step and those weights, if there is one."""
    for path in reversed(folder.list_exports(base)):
        try:
            signature = folder.read_signature(path)
        except ExportError:
            continue
        if (signature["global_step"], signature["weights"]) == (step, weights):
            return path
    return None


def _surviving(entry: dict[str, Any]) -> Checkpoint | None:
    try:
        checkpoint = Checkpoint(entry["checkpoint"])
    except CheckpointError:
        return None
    return checkpoint if checkpoint.weights_id == entry["weights"] else None


def _read_standing(base: str) -> tuple[Any, Any]:
    try:
        saved = read_document(files.join(base, BEST), "best_export", BEST_VERSION)
    except FileNotFoundError:
        return None, None
    except CorruptCheckpointError as error:
        raise ExportError(f"{error} Restore it, or remove it to forget the best result.") from None
    return saved["best"], saved["pending"]


def _write_standing(base: str, best: Any, pending: Any = None) -> None:
    with naming_write_errors(path := files.join(base, BEST)):
        write_document(path, "best_export", BEST_VERSION, {"best": best, "pending": pending})
