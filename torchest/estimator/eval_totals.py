"""The statistics of an evaluation: those of one replica, and the results of all together."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchest.core.errors import ModelFnError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys, loss_weight
from torchest.metrics.metric import CollectedRows, Metric, Sums
from torchest.metrics.readback import Readback, now, readback_for

_RESERVED = ("loss", "global_step")


@dataclass
class EvalTotals:
    """One replica's statistics. Under a `Readback`, the loss and its weight may be tensors."""

    loss: Any = 0.0
    weight: Any = 0.0
    batches: int = 0
    stopped: bool = False
    abandoned: bool = False
    metrics: dict[str, list[Metric]] = field(default_factory=dict)

    def add(self, spec: EstimatorSpec, rows: int, place: tuple[int, ...]) -> None:
        """Adds a micro-batch of `rows` rows, which is at `place` in the input."""
        self._add_loss(spec, rows)
        for name, metric in spec.eval_metric_ops.items():
            if name in _RESERVED:
                raise ModelFnError(
                    f"Every evaluation has a {name!r}. Give the metric another name."
                )
            if not isinstance(metric, Metric):
                raise ModelFnError(
                    f"eval_metric_ops[{name!r}] must come from te.metrics, but is a "
                    f"{type(metric).__name__}. For a mean over rows, use te.metrics.mean(values)."
                )
            parts = self.metrics.setdefault(name, [])
            parts.append(metric.placed(place) if isinstance(metric, CollectedRows) else metric)
            if len(parts) > 256:
                parts[:] = [parts[0].merge(_merged(parts[1:]))]

    def compact(self, readback: Readback | None) -> None:
        """Merges the parts of each metric, and fetches the totals with all else that waits."""
        self.metrics = {name: [_merged(parts)] for name, parts in self.metrics.items()}
        if readback is None:
            return

        def fetch(value: Any) -> Any:
            if isinstance(value, Sums) and value.totals.device == readback.device:
                return readback.later(lambda t: dataclasses.replace(value, totals=t), value.totals)
            return readback.later(float, value) if isinstance(value, torch.Tensor) else value

        loss, weight = fetch(self.loss), fetch(self.weight)
        metrics = {name: fetch(metric) for name, (metric,) in self.metrics.items()}
        readback.read()
        self.loss, self.weight = now(loss), now(weight)
        self.metrics = {name: [now(metric)] for name, metric in metrics.items()}

    def _add_loss(self, spec: EstimatorSpec, rows: int) -> None:
        loss: Any = spec.loss
        weight: Any = spec.loss_weight
        is_summed = spec.loss_reduction == "sum"
        if (readback := readback_for(loss)) is None:
            loss = float(loss)
        else:
            loss = loss.detach().double()
            if torch.is_tensor(weight) and weight.numel() == 1 and readback_for(weight):
                readback.later(_check_weight, weight)
                weight = weight.detach().double().reshape(())
                self.loss += torch.where(weight == 0, 0.0, loss if is_summed else loss * weight)
                self.weight += weight
                return
        if weight := loss_weight(spec, rows):
            self.loss += loss if is_summed else loss * weight
            self.weight += weight


def results_of(all_totals: list[EvalTotals]) -> dict[str, Any]:
    """The metrics and the loss of all replicas' rows."""
    metrics: dict[str, list[Metric]] = {}
    for totals in all_totals:
        for name, parts in totals.metrics.items():
            metrics.setdefault(name, []).extend(parts)
    weight = sum(totals.weight for totals in all_totals)
    loss = sum(totals.loss for totals in all_totals) / weight if weight else math.nan
    results = {name: _plain(_merged(parts).result()) for name, parts in metrics.items()}
    return {**results, "loss": math.nan if heads_had_no_weight(all_totals) else loss}


def heads_had_no_weight(all_totals: list[EvalTotals]) -> bool:
    """A head divides its loss by the rows, so with weights of 0 it would look perfect."""
    means = [
        part
        for totals in all_totals
        for name, parts in totals.metrics.items()
        for part in parts
        if name.partition("/")[0] == "average_loss" and isinstance(part, Sums)
    ]
    return bool(means) and not any(mean.totals[1] for mean in means)


def _check_weight(weight: torch.Tensor) -> None:
    loss_weight(EstimatorSpec(ModeKeys.EVAL, loss=torch.zeros(()), loss_weight=weight), 0)


def _merged(parts: list[Metric]) -> Metric:
    return functools.reduce(lambda total, part: total.merge(part), parts)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.cpu().numpy()
    return value.item() if isinstance(value, (np.ndarray, np.generic)) and not value.ndim else value
