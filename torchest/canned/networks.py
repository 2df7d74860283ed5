"""The modules behind the ready-made estimators."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchest.feature_column import DenseFeatures
from torchest.feature_column.normalizers import sample_function
from torchest.nn.batch_statistics import UsesMoments
from torchest.nn.descriptions import Described, Description
from torchest.nn.embedding import Table

Activation = Callable[[torch.Tensor], torch.Tensor]


class SumOfLogits(nn.ModuleDict, Described):
    """Sums the logits of its parts, `linear` and `dnn`."""

    noun = "head"

    def __init__(self, parts: Mapping[str, nn.Module], heads: Description) -> None:
        super().__init__(parts)
        self._heads = heads

    def describe(self) -> Description:
        return self._heads

    @property
    def _multiply_adds_per_row(self) -> int:
        """An estimate, from which the loop chooses its number of threads."""
        return sum(
            module.embedding_dim if isinstance(module, Table) else parameter.numel()
            for module in self.modules()
            for parameter in module.parameters(recurse=False)
        )

    def forward(self, features: Mapping[str, Any]) -> torch.Tensor:
        first, *others = (part(features) for part in self.values())
        return sum(others, first)


class DNN(nn.Module, Described):
    """Fully connected layers. Each is followed by its activation, dropout and normalization."""

    noun = "network"

    def __init__(
        self,
        inputs: DenseFeatures,
        hidden_units: Sequence[int],
        units: int,
        activation: Activation | None,
        dropout: float | None,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        widths = [inputs.out_features, *hidden_units]
        self.inputs = inputs
        inputs.refuses_non_finite = True
        self.hidden = nn.ModuleList(itertools.starmap(_layer, itertools.pairwise(widths)))
        self.batch_norm = nn.ModuleList(map(BatchNorm, hidden_units if batch_norm else ()))
        self.logits = _layer(widths[-1], units)
        self.activation, self.dropout = activation, dropout
        self._settings = _describe_activation(activation) if hidden_units else {}

    def describe(self) -> Description:
        return {"": self._settings}

    @property
    def has_stock_activation(self) -> bool:
        """Whether the activation is none or a function of torch, and so has no state."""
        name = getattr(self.activation, "__name__", "")
        return self.activation in (None, getattr(F, name, None), getattr(torch, name, None))

    def forward(self, features: Mapping[str, Any]) -> torch.Tensor:
        values, activation = self.inputs(features), self.activation
        for layer, normalize in itertools.zip_longest(self.hidden, self.batch_norm):
            values = layer(values)
            if activation is not None:
                values = activation(values)
            if self.dropout:
                values = F.dropout(values, self.dropout, self.training)
            if normalize is not None:
                values = normalize(values)
        return self.logits(values)


def _describe_activation(activation: Activation | None) -> dict[str, Any]:
    if isinstance(activation, nn.Module) and activation.state_dict():
        return {}  # what it computes is in the checkpoint
    fn = torch.clone if activation is None else activation
    answers = sample_function(fn, (2,), torch.float32, "The activation_fn")
    return {} if answers is None else {"activation_fn": answers}


def _layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class BatchNorm(UsesMoments):
    """TensorFlow's batch normalization: it tracks the biased variance, and takes a single row."""

    MOMENTUM = 0.001
    EPSILON = 0.001
    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        variance, mean = self.running_var, self.running_mean
        if self.training:
            variance, mean, count = self.moments(values.to(mean.dtype), [0])
            if count:
                self.running_mean.lerp_(mean.detach(), self.MOMENTUM)
                self.running_var.lerp_(variance.detach(), self.MOMENTUM)
        return (values - mean) * (self.weight * (variance + self.EPSILON).rsqrt()) + self.bias
