"""Heads that choose among classes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchest import metrics
from torchest.canned.head import (
    LINK,
    SUM_OVER_BATCH_SIZE,
    Features,
    LossFn,
    Metrics,
    SingleHead,
    WeightColumn,
    check_range,
    check_thresholds,
    numeric_labels,
)
from torchest.core.checks import check_choice, check_int
from torchest.core.errors import ConfigError, InputError, suggest
from torchest.data.formats.labels import encode_labels
from torchest.feature_column.description import summarize
from torchest.feature_column.raw import read_cells
from torchest.feature_column.vocabulary import check_vocabulary, decode
from torchest.metrics.curves import BINS
from torchest.metrics.metric import Sums
from torchest.metrics.readback import warn_if
from torchest.nn.descriptions import Description

_USE_VOCABULARY = "Give label_vocabulary, the list of the classes' names."
_COUNT_FROM_0 = "Count from 0, or raise n_classes."
_PLAIN_LABELS = (torch.int64, torch.int32, torch.float32, torch.bool)


class _Classes:
    """The class names, and the conversion from labels to class ids."""

    def __init__(self, count: int, vocabulary: Sequence[str] | None) -> None:
        check_int("n_classes", count, 2)
        given = None if vocabulary is None else check_vocabulary("label_vocabulary", vocabulary)
        if given is not None and (len(given) != count or not isinstance(given[0], str)):
            raise ConfigError(
                f"label_vocabulary must hold {count} strings, one for each class, but is "
                f"{list(given)}. Fix it, or n_classes."
            )
        self.named = given is not None
        self.names = np.array(list(map(str, given or range(count))), object)
        self.ids = {name: number for number, name in enumerate(self.names)}

    def describe(self, link: str) -> Description:
        """The description of a head with these classes. Unnamed ones may be named later."""
        names = {"label_vocabulary": summarize(self.names.tolist())} if self.named else {}
        return {"": {LINK: link, **names}}

    def to_class_ids(self, labels: Any, logits: torch.Tensor) -> torch.Tensor:
        """Labels that name one class for each row, as numbers."""
        if self.named:
            ids = encode_labels(read_cells(labels, "The labels").values, self.ids)
            labels = ids.reshape(labels.shape) if getattr(labels, "ndim", 1) > 1 else ids
        elif not isinstance(labels, torch.Tensor):
            cells = read_cells(labels, "The labels")
            if cells.kind == "text" and cells.present.any():
                raise InputError(f"The labels are text, such as {labels[0]!r}. {_USE_VOCABULARY}")
        return numeric_labels(labels, logits, 1)

    def all_class_ids(self, logits: torch.Tensor) -> torch.Tensor:
        """The ids of all classes, for each row."""
        ids = torch.arange(len(self.names), dtype=torch.int32, device=logits.device)
        return ids.repeat(*logits.shape[:-1], 1)

    def predictions(self, chosen: torch.Tensor) -> dict[str, Any]:
        """The class that was chosen for each row, and all classes, as ids and as names."""
        every = self.all_class_ids(chosen)
        return {
            "class_ids": chosen,
            "classes": decode(chosen, self.names),
            "all_class_ids": every,
            "all_classes": decode(every, self.names),
        }


def _curve_metrics(true: torch.Tensor, logits: torch.Tensor, weights: Any, bins: str) -> Metrics:
    # float32 has only a few probabilities near 1, and would tie the most confident rows.
    scores = logits if bins == "exact" else logits.double().sigmoid()
    return {
        "auc": metrics.auc(true, scores, weights, bins=bins),
        "auc_precision_recall": metrics.auc(true, scores, weights, curve="PR", bins=bins),
    }


def _threshold_metrics(
    true: torch.Tensor, probabilities: torch.Tensor, weights: Any, thresholds: Sequence[float]
) -> Metrics:
    found = {}
    for threshold in thresholds:
        at, positive = f"positive_threshold_{threshold:g}", probabilities > threshold
        found[f"accuracy/{at}"] = metrics.accuracy(true, positive, weights)
        found[f"precision/{at}"] = metrics.precision(true, positive, weights)
        found[f"recall/{at}"] = metrics.recall(true, positive, weights)
    return found


def _positive_labels(targets: torch.Tensor) -> torch.Tensor:
    true = targets != 0
    warn_if(
        true & (targets != 1),
        __name__,
        "Some labels lie between 0 and 1. The losses and the means take them as they are, but "
        "accuracy, precision, recall and auc need labels of 0 and 1, and mean nothing here. "
        "Evaluate on such labels, or use LogisticRegressionHead.",
    )
    return true


def _share_of_majority(totals: torch.Tensor) -> float:
    positives, total = totals.tolist()
    return max(positives, total - positives) / total if total > 0 else math.nan


class BinaryClassHead(SingleHead):
    """Two classes from one logit, with sigmoid cross-entropy. A logit of 0 is class 0.

    Args:
        weight_column: The feature that weights each row: its name, or a `numeric_column`.
        thresholds: Probabilities at which to also report accuracy, precision and recall.
        label_vocabulary: The classes' names, if the labels are text. Otherwise labels are numbers
            from 0 to 1.
        loss_reduction: `"sum_over_batch_size"` divides the weighted sum by the number of losses,
            whatever their weights are. `"sum"` does not divide.
        loss_fn: Replaces the loss. It may take `labels`, `logits` and `features`, and returns a
            loss for each row.
        name: A suffix for the name of each metric. `MultiHead` needs it.
        auc_bins: How `auc` and `auc_precision_recall` count scores; see `metrics.auc`. Choose
            `"logit"` for rare events.
    """

    def __init__(
        self,
        weight_column: WeightColumn = None,
        thresholds: Sequence[float] | None = None,
        label_vocabulary: Sequence[str] | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: LossFn | None = None,
        name: str | None = None,
        *,
        auc_bins: str = "uniform",
    ) -> None:
        super().__init__(1, weight_column, loss_reduction, loss_fn, name)
        check_choice("auc_bins", auc_bins, BINS)
        self._auc_bins = auc_bins
        self._classes = _Classes(2, label_vocabulary)
        self._thresholds = check_thresholds(thresholds)

    def describe(self) -> Description:
        return self._classes.describe("logit")

    def _loss_and_gradient(
        self, labels: Any, logits: torch.Tensor, features: Features
    ) -> tuple[torch.Tensor, np.ndarray]:
        scores, targets = logits.numpy(), self._target_array(labels, logits)
        losses = np.maximum(scores, 0) - scores * targets + np.log1p(np.exp(-abs(scores)))
        gradient = 1 / (1 + np.exp(-scores)) - targets
        if (weights := self._weights(features, logits)) is not None:
            losses, gradient = losses * weights.numpy(), gradient * weights.numpy()
        count = 1 if self.loss_reduction == "sum" else len(scores)
        return torch.from_numpy(np.array(losses.sum() / count)), gradient / count

    def _target_array(self, labels: Any, logits: torch.Tensor) -> np.ndarray:
        """`_targets`, without its calls of torch for the usual labels."""
        is_usual = type(labels) is torch.Tensor and labels.dtype in _PLAIN_LABELS
        if is_usual and not (self._classes.named or labels.is_sparse):
            given = labels.numpy(force=True)
            if (
                given.shape in (logits.shape, logits.shape[:1])
                and 0 <= given.min() <= given.max() <= 1
            ):
                return given.astype(np.float32).reshape(-1, 1)
        return self._targets(labels, logits).numpy()

    def _targets(self, labels: Any, logits: torch.Tensor) -> torch.Tensor:
        targets = self._classes.to_class_ids(labels, logits)
        if not self._classes.named:
            check_range(targets, 1, "For more than two classes, set n_classes.")
        return targets.to(logits.dtype)

    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")

    def _metrics(self, targets: torch.Tensor, logits: torch.Tensor, weights: Any) -> Metrics:
        true, probabilities, positive = _positive_labels(targets), logits.sigmoid(), logits > 0
        label_mean = metrics.mean(targets, weights)
        assert isinstance(label_mean, Sums)
        return {
            "accuracy": metrics.accuracy(targets, positive, weights),
            "accuracy_baseline": Sums(label_mean.totals, _share_of_majority),
            "precision": metrics.precision(true, positive, weights),
            "recall": metrics.recall(true, positive, weights),
            "label/mean": label_mean,
            "prediction/mean": metrics.mean(probabilities, weights),
            **_curve_metrics(true, logits, weights, self._auc_bins),
            **_threshold_metrics(true, probabilities, weights, self._thresholds),
        }

    def _predictions(self, logits: torch.Tensor) -> dict[str, Any]:
        return {
            "logits": logits,
            "logistic": logits.sigmoid(),
            "probabilities": torch.cat([-logits, logits], -1).sigmoid(),
            **self._classes.predictions((logits > 0).long()),
        }


class MultiClassHead(SingleHead):
    """One of `n_classes` classes, with softmax cross-entropy.

    Labels are integers from 0, or names from `label_vocabulary`. See `BinaryClassHead` for the
    other arguments.
    """

    def __init__(
        self,
        n_classes: int,
        weight_column: WeightColumn = None,
        label_vocabulary: Sequence[str] | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: LossFn | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(n_classes, weight_column, loss_reduction, loss_fn, name)
        self._classes = _Classes(n_classes, label_vocabulary)

    def describe(self) -> Description:
        return self._classes.describe("softmax")

    def _targets(self, labels: Any, logits: torch.Tensor) -> torch.Tensor:
        targets = self._classes.to_class_ids(labels, logits)
        if targets.is_floating_point():
            raise InputError(f"The labels must be integers, but are {targets.dtype}. Convert them.")
        if not self._classes.named:
            check_range(targets, self.logits_dimension - 1, _COUNT_FROM_0)
        return targets.long()

    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return -logits.log_softmax(-1).gather(-1, targets)

    def _metrics(self, targets: torch.Tensor, logits: torch.Tensor, weights: Any) -> Metrics:
        best, chosen = logits.max(-1, keepdim=True)
        # A NaN logit predicts no class.
        chosen = chosen.double().masked_fill(best.isnan(), math.nan)
        return {"accuracy": metrics.accuracy(targets, chosen, weights)}

    def _predictions(self, logits: torch.Tensor) -> dict[str, Any]:
        chosen = self._classes.predictions(logits.argmax(-1, keepdim=True))
        return {"logits": logits, "probabilities": logits.softmax(-1), **chosen}


class MultiLabelHead(SingleHead):
    """Any number of `n_classes` classes, with the mean of their sigmoid cross-entropies.

    Labels are a multi-hot tensor or array, or for each row a list of class ids or of names from
    `label_vocabulary`. The classes in `classes_for_class_based_metrics`, ids or names, get metrics
    of their own. See `BinaryClassHead` for the other arguments.
    """

    def __init__(
        self,
        n_classes: int,
        weight_column: WeightColumn = None,
        thresholds: Sequence[float] | None = None,
        label_vocabulary: Sequence[str] | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: LossFn | None = None,
        classes_for_class_based_metrics: Sequence[int | str] | None = None,
        name: str | None = None,
        *,
        auc_bins: str = "uniform",
    ) -> None:
        super().__init__(n_classes, weight_column, loss_reduction, loss_fn, name)
        check_choice("auc_bins", auc_bins, BINS)
        self._auc_bins = auc_bins
        self._classes = _Classes(n_classes, label_vocabulary)
        self._thresholds = check_thresholds(thresholds)
        self._watched: list[int] = []
        names = self._classes.names.tolist()
        for watched in classes_for_class_based_metrics or ():
            if watched not in (*names, *range(n_classes)):
                raise ConfigError(
                    f"classes_for_class_based_metrics holds {watched!r}, which is no class. "
                    f"{suggest(watched, names)}"
                )
            self._watched.append(names.index(watched) if isinstance(watched, str) else watched)

    def describe(self) -> Description:
        return self._classes.describe("logit")

    def _targets(self, labels: Any, logits: torch.Tensor) -> torch.Tensor:
        numeric_array = isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf"
        if not (numeric_array or isinstance(labels, torch.Tensor)):
            labels = self._multi_hot(labels)
        targets = numeric_labels(labels, logits, self.logits_dimension)
        check_range(targets, 1, "A tensor is multi-hot: give class ids as a list for each row.")
        return targets.to(logits.dtype)

    def _multi_hot(self, labels: Any) -> np.ndarray:
        cells = read_cells(labels, "The labels")
        rows, ids = cells.present.nonzero()[0], cells.values[cells.present]
        if self._classes.named or not ids.size:
            ids = encode_labels(ids, self._classes.ids)
        elif cells.kind == "text":
            raise InputError(f"The labels are text, such as {ids[0]!r}. {_USE_VOCABULARY}")
        hot = np.zeros((len(labels), self.logits_dimension), np.float32)
        if ids.dtype == np.int64:
            check_range(torch.from_numpy(ids), hot.shape[1] - 1, _COUNT_FROM_0)
            hot[rows, ids] = 1
        if not self._classes.named and np.count_nonzero(hot) != len(ids):
            raise InputError(
                "Labels that are lists must hold distinct class ids in each row, but these do "
                "not. If they are multi-hot, give them as a tensor or an array."
            )
        return hot

    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return each.mean(-1, keepdim=True)

    def _metrics(self, targets: torch.Tensor, logits: torch.Tensor, weights: Any) -> Metrics:
        true, probabilities = _positive_labels(targets), logits.sigmoid()
        found = _curve_metrics(true, logits, weights, self._auc_bins)
        found |= _threshold_metrics(true, probabilities, weights, self._thresholds)
        for number in self._watched:
            at = (..., [number])
            own = _curve_metrics(true[at], logits[at], weights, self._auc_bins)
            own["probability_mean"] = metrics.mean(probabilities[at], weights)
            label = self._classes.names[number] if self._classes.named else f"class{number}"
            found |= {f"{name}/{label}": metric for name, metric in own.items()}
        return found

    def _predictions(self, logits: torch.Tensor) -> dict[str, Any]:
        classes = decode(self._classes.all_class_ids(logits), self._classes.names)
        return {"logits": logits, "probabilities": logits.sigmoid(), "classes": classes}
