"""Predictions as NumPy values, in the order of the input."""

import itertools
import logging
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchest.core import nest, seeds
from torchest.core.determinism import deterministic_kernels
from torchest.core.errors import ConfigError, ModelFnError, listing
from torchest.core.estimator_spec import ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.data.source import Partition
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.estimator.hooks import Hooks, Run

logger = logging.getLogger(__name__)


def predict_batches(
    module: ModelFnModule,
    inputs: ReplicaInput,
    run: Run,
    hooks: Hooks,
    keys: Sequence[str] | None,
    by_row: bool = True,
) -> Iterator[Any]:
    """Yields the predictions for each batch of `inputs`, which will be split if `by_row`."""
    has_warned = False
    batches = inputs.read(inputs.request(0, itertools.count(), Partition()))
    hooks.begin()
    while not run.stop_requested:
        # The global settings are restored before each yield, where the caller's code runs.
        with torch.no_grad(), seeds.preserved(), deterministic_kernels(run.config.deterministic):
            if (batch := next(batches, None)) is None:
                break
            if not batch.rows:
                continue
            seeds.seed_all(seeds.derive(inputs.seed, batch.position))
            hooks.before_step()
            features, _ = nest.features_and_labels(batch.value)
            run.spec = spec = module(features, None, ModeKeys.PREDICT, run.global_step)
            hooks.after_step()
        predictions = nest.map_leaves(_to_array, _select(spec.predictions, keys))
        if by_row and not (batch.layout and batch.layout.is_guess) and not has_warned:
            has_warned = _warn_unless_by_row(predictions, batch.rows)
        yield predictions
    hooks.end()


def _warn_unless_by_row(predictions: Any, rows: int) -> bool:
    sizes = {nest.leaf_rows(leaf) for leaf in nest.leaves(predictions)}
    if len(sizes) != 1 or sizes <= {rows, None}:  # `single_examples` refuses unequal sizes
        return False
    logger.warning(
        f"model_fn returned {sizes.pop()} predictions for a batch of {rows} row(s), so the output "
        "no longer lines up with the input. If it calls squeeze(), name the axis: squeeze(-1)."
    )
    return True


def single_examples(batch: Any) -> Iterator[Any]:
    """Yields each row of a batch of predictions."""
    sizes = {path: nest.leaf_rows(leaf) for path, leaf in nest.named_leaves(batch, "predictions")}
    rows, *others = set(sizes.values())
    if rows is None or others:
        found = listing(f"{path} has {size or 'none'}" for path, size in sizes.items())
        raise ModelFnError(
            f"All predictions need one entry per row, but {found}. Leave the others out with "
            "predict_keys, or pass yield_single_examples=False."
        )
    for row in range(rows):
        yield nest.map_leaves(operator.itemgetter(row), batch)


def _select(predictions: Any, keys: Sequence[str] | None) -> Any:
    if keys is None:
        return predictions
    if not isinstance(predictions, Mapping):
        raise ConfigError("predict_keys needs predictions that are a dict, and these are not.")
    keys = [keys] if isinstance(keys, str) else keys
    if not (chosen := {key: value for key, value in predictions.items() if key in keys}):
        raise ConfigError(
            f"None of predict_keys ({listing(keys)}) is among the predictions: "
            f"{listing(predictions, 12)}."
        )
    return chosen


def _to_array(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return nest.to_numpy(leaf)
    if not isinstance(leaf, (list, tuple)):
        return leaf
    if all(isinstance(row, (int, float)) for row in leaf):
        return np.array(leaf)
    # An object array does not pad strings, and allows ragged rows.
    return nest.object_array([nest.to_numpy(row) if torch.is_tensor(row) else row for row in leaf])
