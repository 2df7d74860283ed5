"""Exporters: which evaluated checkpoints become exports, and how many of those are kept."""

import abc
import contextlib
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from torchest.checkpoint import codec
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.layout import checkpoint_path as checkpoint_path_of
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import errors, files
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError, ExportError
from torchest.core.ranking import Criterion, is_measured
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.train.set_aside import evaluation_names
from torchest.export import export_dir
from torchest.export.entry_points import Signatures, entry_points
from torchest.export.receivers import ReceiverFn
from torchest.export.write_export import Assets
from torchest.training.eval_results import EvalResultStore, is_same_data, stored_metrics

logger = logging.getLogger(__name__)

Metrics = Mapping[str, Any]

BEST = "best.json"
BEST_VERSION = 2


class Exporter(abc.ABC):
    """Decides for each evaluated checkpoint whether to export it. It runs in one process."""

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
        """Returns the path of the checkpoint's export below `export_path`, or None to skip it.

        A checkpoint may be offered again: after a crash, or when it turns out to be the last.
        """

    def rehearse(self, estimator: Estimator) -> None:  # noqa: B027
        """Raises before training starts what `export` would raise later. It writes nothing."""


class StockExporter(Exporter):
    """An exporter that calls `Estimator.export_saved_model`, once for a checkpoint.

    It skips a checkpoint whose evaluation was empty, or had a loss that is not finite.
    """

    _final_only = False

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
        *,
        exports_to_keep: int | None = 5,
        signatures: Signatures | None = None,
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
        entry_points(serving_input_receiver_fn, signatures)
        self.signatures = signatures
        self._name, self._keep = name, exports_to_keep
        self.serving_input_receiver_fn, self.assets_extra = serving_input_receiver_fn, assets_extra

    @property
    def name(self) -> str:
        return self._name

    def rehearse(self, estimator: Estimator) -> None:
        context_of(estimator).dry_run_export(
            self.serving_input_receiver_fn, self.assets_extra, self.signatures
        )

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> str | None:
        if (self._final_only and not is_the_final_export) or not is_measured(eval_result):
            return None
        return self._export_once(estimator, export_path, Checkpoint(checkpoint_path))

    def _export_once(self, estimator: Estimator, base: str, checkpoint: Checkpoint) -> str | None:
        path = _export_of(base, checkpoint.step, checkpoint.weights_id)
        path = path or export_like(self, estimator, base, checkpoint.path)
        if path is not None:
            check_owner(estimator.model_dir)
            export_dir.prune(base, self._keep)
        return path


def export_like(
    exporter: StockExporter, estimator: Estimator, base: str, checkpoint: str | None
) -> str | None:
    """Exports `checkpoint` into `base`, with the signatures and the assets of `exporter`."""
    # A subclass of Estimator may override the method without this argument.
    more: dict[str, Any] = {"signatures": exporter.signatures} if exporter.signatures else {}
    receiver_fn, assets = exporter.serving_input_receiver_fn, exporter.assets_extra
    return estimator.export_saved_model(
        base, receiver_fn, assets, checkpoint_path=checkpoint, **more
    )


class LatestExporter(StockExporter):
    """Exports every evaluated checkpoint.

    Args:
        name: Exports go into `<model_dir>/export/<name>`.
        serving_input_receiver_fn: As for `Estimator.export_saved_model`.
        assets_extra: As for `Estimator.export_saved_model`.
        exports_to_keep: Older exports are removed. None keeps all.
        signatures: As for `Estimator.export_saved_model`.
    """


class FinalExporter(StockExporter):
    """Exports the checkpoint with which training ends. See `LatestExporter` for the arguments."""

    _final_only = True

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
        *,
        signatures: Signatures | None = None,
    ) -> None:
        super().__init__(
            name,
            serving_input_receiver_fn,
            assets_extra,
            exports_to_keep=None,
            signatures=signatures,
        )


class BestExporter(StockExporter):
    """Exports each checkpoint that beats all before it, so its newest export is the best.

    The best result is stored with the exports, and a restarted job resumes from it. See
    `LatestExporter` for the other arguments.

    Args:
        metric: The metric that decides; `"loss"` by default. A NaN never wins.
        mode: Whether the best is its `"min"` or its `"max"`. Any metric but the loss needs one.
        compare_fn: Replaces `metric` and `mode`. It is given the best result and the current
            one, and returns whether the current one is better.

    Attributes:
        data: The identity of the evaluation's input. Results on other data are not compared.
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
        signatures: Signatures | None = None,
    ) -> None:
        super().__init__(
            name,
            serving_input_receiver_fn,
            assets_extra,
            exports_to_keep=exports_to_keep,
            signatures=signatures,
        )
        if compare_fn is not None and (metric, mode) != (None, None):
            raise ConfigError("compare_fn decides in place of metric and mode. Give only one.")
        if not (compare_fn is None or callable(compare_fn)):
            raise ConfigTypeError(f"compare_fn must be a function, but is {compare_fn!r}.")
        self._criterion, self._compare_fn = Criterion.of(metric or "loss", mode), compare_fn
        self.data: str | None = None

    def export(
        self,
        estimator: Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> str | None:
        checkpoint = Checkpoint(checkpoint_path)
        best = self._recover_best(estimator, export_path)
        is_rival = best is not None and (best["step"], best["weights"]) != _key(checkpoint)
        if best is not None and not is_same_data(best.get("data"), self.data):
            if is_measured(eval_result):
                logger.warning(
                    "The best export of %r, of step %d, was measured on other data, so the ranking "
                    "starts again. To compare across runs, evaluate them all on one input.",
                    self.name,
                    best["step"],
                )
            is_rival = False
        elif best is not None and not is_rival and repr(best["metrics"]) == repr(dict(eval_result)):
            return self._export_once(estimator, export_path, checkpoint)
        if not self._beats(best["metrics"] if best and is_rival else None, eval_result):
            return _export_of(export_path, *_key(checkpoint))
        winner = {
            "checkpoint": checkpoint.path,
            "step": checkpoint.step,
            "weights": checkpoint.weights_id,
            "metrics": dict(eval_result),
            "data": self.data,
        }
        # Write the intent first, so that a crash never leaves an export with no recorded result.
        _write_best(export_path, best, pending=winner)
        path = self._export_once(estimator, export_path, checkpoint)
        _write_best(export_path, winner)
        return path

    def _recover_best(self, estimator: Estimator, base: str) -> dict[str, Any] | None:
        """The best result so far. If its export was interrupted or lost, it is exported again."""
        stored, pending = _read_best(base)
        for entry in filter(None, (pending, stored)):
            if not _export_of(base, entry["step"], entry["weights"]):
                if (checkpoint := _surviving(estimator.model_dir, entry)) is not None:
                    self._export_once(estimator, base, checkpoint)
                elif entry is pending:
                    continue
                else:
                    logger.warning(
                        "The best export of %r, of step %d, is gone or damaged, and so is its "
                        "checkpoint. The best of the remaining exports counts in its place.",
                        self.name,
                        entry["step"],
                    )
                    break
            if pending is not None:
                _write_best(base, entry)
            return entry
        if stored is None and pending is None:
            return None
        _write_best(base, best := self._newest_export(estimator.model_dir, base))
        return best

    def _newest_export(self, model_dir: str, base: str) -> dict[str, Any] | None:
        """The newest intact export with its result. It was the best when it was made."""
        names = evaluation_names(files.join(model_dir, "state"))
        stores = [EvalResultStore(files.join(model_dir, name)) for name in names]
        for path in filter(export_dir.is_intact, reversed(export_dir.list_exports(base))):
            signature = export_dir.read_signature(path)
            for store in stores:
                record = store.read(signature["global_step"], signature["weights"])
                if record is not None and self.name in record.exports:
                    entry = {k: vars(record)[k] for k in ("step", "weights", "metrics", "data")}
                    return {"checkpoint": checkpoint_path_of(model_dir, record.step), **entry}
        return None

    def _beats(self, best: Metrics | None, current: Metrics) -> bool:
        if not is_measured(current):
            return False
        if best is not None and not is_measured(best):
            best = None
        if self._compare_fn is not None:
            return best is None or bool(self._compare_fn(best, current))
        criterion, reader = self._criterion, f"The exporter {self.name!r}"
        record = criterion.value(best, reader) if best and criterion.metric in best else None
        return criterion.is_better(criterion.value(current, reader), record)


def _key(checkpoint: Checkpoint) -> tuple[int, str]:
    return checkpoint.step, checkpoint.weights_id


def _export_of(base: str, step: int, weights: str) -> str | None:
    """The intact export in `base` of the checkpoint with that step and those weights, if any."""
    for path in reversed(export_dir.list_exports(base)):
        signature = export_dir.intact_signature(path)
        if signature and (signature["global_step"], signature["weights"]) == (step, weights):
            if export_dir.is_intact(path):
                return path
            logger.warning("The export %s is damaged, and does not count.", path)
    return None


def _surviving(model_dir: str, entry: dict[str, Any]) -> Checkpoint | None:
    """The checkpoint of `entry` if it still exists, even if `model_dir` has moved."""
    for path in (checkpoint_path_of(model_dir, entry["step"]), entry["checkpoint"]):
        with contextlib.suppress(errors.CheckpointError):
            if (checkpoint := Checkpoint(path)).weights_id == entry["weights"]:
                return checkpoint
    return None


def _read_best(base: str) -> tuple[Any, Any]:
    try:
        saved = read_document(files.join(base, BEST), "best_export", BEST_VERSION)
    except FileNotFoundError:
        return None, None
    except errors.CorruptCheckpointError as error:
        raise ExportError(f"{error} Restore it, or remove it to forget the best result.") from None
    best, pending = (
        entry and {**entry, "metrics": stored_metrics(entry["metrics"], saved["version"])}
        for entry in (saved["best"], saved["pending"])
    )
    return best, pending


def _write_best(base: str, best: Any, pending: Any = None) -> None:
    with naming_write_errors(path := files.join(base, BEST)):
        entries = {"best": best, "pending": pending}
        content = {
            key: entry and {**entry, "metrics": codec.encode_lossily(entry["metrics"])}
            for key, entry in entries.items()
        }
        write_document(path, "best_export", BEST_VERSION, content)
