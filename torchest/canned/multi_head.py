"""Several tasks on one model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from torchest import metrics
from torchest.canned.head import Features, Head, Metrics
from torchest.core.checks import check_number, instances
from torchest.core.errors import ConfigError, InputError, ModelFnError, listing
from torchest.metrics.metric import Sums
from torchest.nn.descriptions import Description


class MultiHead(Head):
    """The weighted sum of the losses of several named heads.

    Labels are a dict by head name. Logits are such a dict too, or one tensor whose last axis holds
    each head's in turn. A prediction's key is a pair, as in `("price", "predictions")`.
    """

    def __init__(self, heads: Sequence[Head], head_weights: Sequence[float] | None = None) -> None:
        self.heads = instances("heads", heads, Head)  # type: ignore[type-abstract]
        names = [head.name for head in self.heads]
        if not names or not all(names) or len(set(names)) != len(names):
            raise ConfigError(f"MultiHead takes heads with distinct names, but got {names}.")
        if len({head.loss_reduction for head in self.heads}) > 1:
            raise ConfigError("The heads of a MultiHead must all have the same loss_reduction.")
        self._weights = [1.0] * len(names) if head_weights is None else list(head_weights)
        if len(self._weights) != len(names):
            raise ConfigError(f"There are {len(names)} heads, but head_weights is {head_weights}.")
        for weight in self._weights:
            check_number("Each of head_weights", weight, zero=True)
        self.logits_dimension = sum(head.logits_dimension for head in self.heads)
        self.loss_reduction = self.heads[0].loss_reduction

    def describe(self) -> Description:
        return {
            str(head.name): {"position": place, **head.describe().get("", {})}
            for place, head in enumerate(self.heads)
        }

    def loss(self, labels: Any, logits: Any, features: Features | None = None) -> torch.Tensor:
        losses = [head.loss(y, own, features) for head, y, own in self._tasks(labels, logits)]
        pairs = zip(self._weights, losses, strict=True)
        return torch.stack([weight * loss for weight, loss in pairs]).sum()

    def metrics(self, labels: Any, logits: Any, features: Features | None = None) -> Metrics:
        found: Metrics = {}
        for head, own_labels, own_logits in self._tasks(labels, logits):
            loss, rows = head.loss(own_labels, own_logits, features), len(own_logits)
            per_row = loss / rows if self.loss_reduction == "sum" else loss
            own = head.metrics(own_labels, own_logits, features)
            mean, weighted = metrics.mean(per_row, rows), own.get(f"average_loss/{head.name}")
            if isinstance(mean, Sums) and isinstance(weighted, Sums):
                mean = Sums(torch.cat([mean.totals, weighted.totals[1:]]), _loss_unless_unweighted)
            found |= {f"loss/{head.name}": mean, **own}
        return found

    def predictions(self, logits: Any) -> dict[Any, Any]:
        return {
            (head.name, key): value
            for head, own in zip(self.heads, self._split(logits), strict=True)
            for key, value in head.predictions(own).items()
        }

    def _tasks(self, labels: Any, logits: Any) -> Iterator[tuple[Head, Any, torch.Tensor]]:
        if not self._has_all(labels):
            raise InputError(f"MultiHead takes a dict of labels with the keys {self._names}.")
        own_labels = [labels[head.name] for head in self.heads]
        return zip(self.heads, own_labels, self._split(logits), strict=True)

    def _split(self, logits: Any) -> Sequence[torch.Tensor]:
        if self._has_all(logits):
            return [logits[head.name] for head in self.heads]
        if not isinstance(logits, torch.Tensor) or logits.shape[-1:] != (self.logits_dimension,):
            raise ModelFnError(
                f"MultiHead takes logits of shape [rows, {self.logits_dimension}], or a dict of "
                f"logits with the keys {self._names}."
            )
        return logits.split([head.logits_dimension for head in self.heads], -1)

    def _has_all(self, values: Any) -> bool:
        return isinstance(values, Mapping) and all(head.name in values for head in self.heads)

    @property
    def _names(self) -> str:
        return listing(repr(head.name) for head in self.heads)


def _loss_unless_unweighted(totals: torch.Tensor) -> float:
    """The mean loss, or NaN if all weights are 0, since a loss of 0 would look perfect."""
    loss, rows, weight = totals.tolist()
    return loss / rows if rows and weight else math.nan
