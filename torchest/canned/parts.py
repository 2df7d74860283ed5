"""The wide part and the deep part of a ready-made model: checked settings that build modules."""

import abc
import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import nn

from torchest.canned.networks import DNN, Activation
from torchest.canned.optimizers import OptimizerFactory
from torchest.core import seeds
from torchest.core.checks import check_choice, check_int, check_number
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.feature_column import DenseFeatures, FeatureColumn, LinearModel
from torchest.feature_column.table_layout import DenseLayout, LinearLayout, as_columns
from torchest.nn.embedding import defer_table_allocation

Columns = Iterable[FeatureColumn]

_ACTIVATIONS = ("elu", "gelu", "leaky_relu", "relu", "selu", "sigmoid", "silu", "softplus", "tanh")


class ModelPart(abc.ABC):
    """A module from features to logits, with an optimizer of its own."""

    def __init__(self, columns: Columns, optimizer: OptimizerFactory) -> None:
        self.columns = as_columns(columns)
        self.optimizer = optimizer

    def build(self, units: int, params: Any, config: Any) -> nn.Module:
        """A new module. Its tables are sparse if the optimizer allows that."""
        if self.optimizer.known_sparse:
            return self._build(units, sparse=True)
        with seeds.preserved(), defer_table_allocation():  # the trial model needs no table rows
            sparse = self.optimizer.takes_sparse(self._build(units, sparse=True), params, config)
        return self._build(units, sparse=sparse)

    @abc.abstractmethod
    def _build(self, units: int, *, sparse: bool) -> nn.Module: ...


class LinearPart(ModelPart):
    """See `LinearClassifier`."""

    def __init__(self, columns: Columns, optimizer: OptimizerFactory, combiner: str) -> None:
        super().__init__(columns, optimizer)
        LinearLayout(self.columns, combiner)  # validates the columns early
        self.combiner = combiner

    def _build(self, units: int, *, sparse: bool) -> nn.Module:
        return LinearModel(self.columns, units, self.combiner, sparse=sparse)


class DNNPart(ModelPart):
    """See `DNNClassifier`."""

    def __init__(
        self,
        columns: Columns,
        optimizer: OptimizerFactory,
        hidden_units: Sequence[int] | None,
        activation: Activation | str | None,
        dropout: float | None,
        batch_norm: bool,
    ) -> None:
        super().__init__(columns, optimizer)
        DenseLayout(self.columns)  # validates the columns early
        if not isinstance(hidden_units, (list, tuple)):
            raise ConfigError(
                f"The hidden units must be a list such as [64, 32], not {hidden_units!r}."
            )
        for width in hidden_units:
            check_int("Each of the hidden units", width)
        check_number("dropout", dropout, zero=True, optional=True)
        if (dropout or 0) >= 1:
            raise ConfigError(f"dropout is the share to drop, and must be below 1, not {dropout}.")
        if isinstance(activation, str):
            check_choice("activation_fn", activation, _ACTIVATIONS)
        elif isinstance(activation, type) or not (activation is None or callable(activation)):
            raise ConfigTypeError(
                f"activation_fn must be a name, or a function like torch.tanh, not {activation!r}."
            )
        self._hidden_units, self._activation = tuple(hidden_units), activation
        self._dropout, self._batch_norm = dropout, batch_norm

    def _build(self, units: int, *, sparse: bool) -> nn.Module:
        given = self._activation
        activation: Any = getattr(F, given) if isinstance(given, str) else given
        if isinstance(activation, nn.Module):
            activation = copy.deepcopy(activation)  # it may have weights
        inputs = DenseFeatures(self.columns, sparse=sparse)
        return DNN(inputs, self._hidden_units, units, activation, self._dropout, self._batch_norm)
