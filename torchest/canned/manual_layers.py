"""The layers of ready-made models in NumPy, each with its backward pass written out.

Called on a batch, a layer returns its output and the function that takes that output's gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.canned.head import Features
from torchest.canned.networks import DNN
from torchest.core.array_views import ArrayViews
from torchest.feature_column import DenseFeatures, LinearModel
from torchest.feature_column.blocks import Block, CategoricalBlock
from torchest.nn.embedding import check_ids
from torchest.nn.row_access import ReadRows

Array = np.ndarray
Backward = Callable[[Array], None]

_NUMPY_VALUES = 2**13  # torch sums more values than this faster


class ManualLinearModel:
    """A `LinearModel`."""

    def __init__(self, model: LinearModel, read_rows: ReadRows) -> None:
        self._model, self._bias, self._array = model, model.bias, ArrayViews()
        self._inputs = model.dense and ManualDenseFeatures(model.dense, read_rows)
        self._bags = model.table and ManualBags(model.table, read_rows)

    def __call__(self, features: Features) -> tuple[Array, Backward]:
        model, logits = self._model, self._array(self._bias)
        if self._inputs:
            (inputs, inputs_backward), kernel = self._inputs(features), self._array(model.kernel)
            logits = logits + inputs.dot(kernel)
        if self._bags:
            sums, bags_backward = self._bags(**model.encoded(features)[0])
            logits = logits + sums

        def backward(gradient: Array) -> None:
            self._bias.grad = torch.from_numpy(gradient.sum(0))
            if self._inputs:
                model.kernel.grad = torch.from_numpy(inputs.T.dot(gradient))
                inputs_backward(gradient, kernel.T)
            if self._bags:
                bags_backward(gradient)

        return logits, backward


class ManualDNN:
    """A `DNN` with ReLUs and without batch normalization."""

    def __init__(self, model: DNN, read_rows: ReadRows) -> None:
        layers: list[Any] = [*model.hidden, model.logits]
        self._model, self._array = model, ArrayViews()
        self._layers = [(layer.weight, layer.bias) for layer in layers]
        self._inputs = ManualDenseFeatures(model.inputs, read_rows)

    def __call__(self, features: Features) -> tuple[Array, Backward]:
        (values, inputs_backward), dropout = self._inputs(features), self._model.dropout
        tape: list[tuple[nn.Parameter, nn.Parameter, Array, Array]] = []
        for weight, bias in self._layers:
            if tape:
                np.maximum(values, np.zeros_like(values), out=values)  # a scalar 0 is slower
                if dropout:
                    torch.dropout_(torch.from_numpy(values), dropout, True)
            tape.append((weight, bias, matrix := self._array(weight), values))
            values = values.dot(matrix.T)
            values += self._array(bias)

        def backward(gradient: Array) -> None:
            ones = np.ones(len(gradient), np.float32)
            while True:
                weight, bias, matrix, inputs = tape.pop()
                weight.grad = torch.from_numpy(gradient.T.dot(inputs))
                bias.grad = torch.from_numpy(ones.dot(gradient))
                if not tape:
                    return inputs_backward(gradient, matrix)
                gradient = gradient.dot(matrix)
                gradient *= inputs > 0  # a dropped value is 0, like one that the ReLU has cut off
                if dropout:
                    gradient /= 1 - dropout

        return values, backward


class ManualDenseFeatures:
    """A `DenseFeatures`. Its backward takes the gradient and the weight of the next layer."""

    def __init__(self, layer: DenseFeatures, read_rows: ReadRows) -> None:
        self._layer, every = layer, np.arange(layer.out_features)
        tables = (ManualBags(table, read_rows) for table in layer.tables.values())
        self._sources: list[tuple[Block, Array, Any]] = [
            (block, np.concatenate([every[layer.spans[n]] for n in widths]), spec and next(tables))
            for block, widths, spec in layer.layout.sources
        ]
        self._order = np.concatenate([places for _, places, _ in self._sources]).argsort()

    def __call__(self, features: Features) -> tuple[Array, Callable[[Array, Array], None]]:
        pieces, backwards, encoded = [], [], self._layer.encoded(features)
        for (block, places, bags), leaves in zip(self._sources, encoded, strict=True):
            if bags:
                values, bags_backward = bags(**leaves)
                backwards.append((bags_backward, places))
            elif isinstance(block, CategoricalBlock):
                values = _count(block.padding, **leaves)
            else:
                values = leaves["values"].numpy()
            pieces.append(values)

        def backward(gradient: Array, weight: Array) -> None:
            for bags_backward, places in backwards:
                bags_backward(gradient.dot(weight.take(places, axis=1)))

        return np.concatenate(pieces, axis=1, dtype=np.float32).take(self._order, axis=1), backward


class ManualBags:
    """The sums of an `EmbeddingBag` for an encoded `CategoricalBlock`."""

    def __init__(self, table: Any, read_rows: ReadRows) -> None:
        self._table, self._read_rows = table, read_rows
        self._is_trained = table.weight.requires_grad

    def __call__(
        self,
        ids: torch.Tensor,
        weights: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
    ) -> tuple[Array, Backward]:
        rows, width = ids.shape
        values, places, set_gradient = self._read_rows(self._table, _int64(ids).ravel())
        lengths: Any = width
        factors = None if weights is None else weights.numpy()
        if starts is None:
            found = values.take(places.reshape(rows, width).T, axis=0)
            sums = (found if factors is None else found * factors.T[..., None]).sum(0)
        else:
            offsets = (np.arange(0, rows * width, width)[:, None] + starts.numpy()).ravel()
            lengths = np.diff(offsets, append=rows * width)
            table, index, first = map(torch.from_numpy, (values, places, offsets))
            flat = None if weights is None else weights.flatten()
            sums = torch.embedding_bag(table, index, first, per_sample_weights=flat)[0].numpy()

        def backward(gradient: Array) -> None:
            if self._is_trained:
                shares = gradient.reshape(sums.shape).repeat(lengths, axis=0)
                if factors is not None:
                    shares *= factors.reshape(-1, 1)
                set_gradient(_sum_by_place(shares, places, len(values)))

        return sums.reshape(rows, -1), backward


def _count(padding: int, ids: torch.Tensor, weights: torch.Tensor | None = None) -> Array:
    """The values of indicator columns."""
    flat, width = _int64(ids), padding + 1
    if flat.view(np.uint64).max() >= width:
        check_ids(ids, width, "the indicator columns")
    flat = (flat + np.arange(0, len(flat) * width, width)[:, None]).ravel()
    factors = None if weights is None else weights.numpy().ravel()
    return np.bincount(flat, factors, len(ids) * width).reshape(-1, width)[:, :-1]


def _sum_by_place(shares: Array, places: Array, count: int) -> Array:
    width = shares.shape[1]
    if shares.size > _NUMPY_VALUES:
        sums = torch.zeros(count, width, dtype=torch.float32)
        return sums.index_add_(0, torch.from_numpy(places), torch.from_numpy(shares)).numpy()
    cells = places if width == 1 else (places[:, None] * width + np.arange(width)).ravel()
    return np.bincount(cells, shares.ravel(), count * width).astype(np.float32).reshape(-1, width)


def _int64(ids: torch.Tensor) -> Array:
    return ids.numpy().astype(np.int64, copy=False, casting="safe")
