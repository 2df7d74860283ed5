"""Encoding a `Dataset` in memory once, and not on every step, without being asked to."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from torchest.core import nest
from torchest.core.callables import UserFn
from torchest.data.dataset import Dataset
from torchest.data.indexed import IndexedPipeline
from torchest.feature_column import FeatureEncoder

_OFFERED = ("mode", "params", "config", "input_context")


def encoding_once(input_fn: Any, encoder: FeatureEncoder, keep: Collection[str] | None) -> Any:
    """An `input_fn` that gives the same batches, encoded already where that is safe.

    `keep` names the raw features that are still needed afterwards. None means that any may be.
    """
    if isinstance(input_fn, Dataset):
        return lambda: _encoded(input_fn, encoder, keep)
    if not callable(input_fn):
        return input_fn
    fn = UserFn(input_fn, "input_fn", _OFFERED)
    return _taking(fn.names, lambda **offered: _encoded(fn(**offered), encoder, keep))


def _taking(names: Collection[str], fn: Callable[..., Any]) -> Callable[..., Any]:
    # Whether an input_fn names input_context decides how its batches are split.
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    fn.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return fn


def _encoded(batches: Any, encoder: FeatureEncoder, keep: Collection[str] | None) -> Any:
    pipeline = batches.pipeline if isinstance(batches, Dataset) else None
    if not isinstance(pipeline, IndexedPipeline) or pipeline.row_maps or pipeline.batch_maps:
        return batches
    features, labels = nest.features_and_labels(pipeline.columns)
    if not isinstance(features, Mapping):
        return batches
    if not all(_is_one_per_row(features.get(key)) for key in encoder.feature_spec):
        return batches
    encoded = encoder({key: features[key] for key in encoder.feature_spec})
    if not all(leaf.isfinite().all() for leaf in encoded.values() if torch.is_tensor(leaf)):
        return batches  # the layer names the column, once such a row is read
    encoded |= {key: leaf for key, leaf in features.items() if keep is None or key in keep}
    return Dataset(dataclasses.replace(pipeline, columns=(encoded, labels)))


def _is_one_per_row(leaf: Any) -> bool:
    """Whether encoding all rows takes little memory: ragged ones would be padded to the longest."""
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_sparse and leaf.shape[1:].numel() == 1
    if isinstance(leaf, np.ndarray):
        return leaf.size == len(leaf) and _is_one_per_row(leaf.ravel().tolist())
    return isinstance(leaf, (list, tuple)) and set(map(type, leaf)) <= {str, bytes}
