"""Encoding features ahead of the model: a `Dataset` in memory once, or a compiled step's batch."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from torchest.canned.networks import DNN
from torchest.core import nest
from torchest.core.callables import UserFn
from torchest.core.estimator_spec import ModeKeys
from torchest.data.dataset import Dataset
from torchest.data.indexed import IndexedPipeline
from torchest.feature_column import FeatureEncoder
from torchest.feature_column.blocks import CategoricalBlock
from torchest.feature_column.feature_layer import FeatureLayer


def encoding_once(
    make_encoder: Callable[[], FeatureEncoder], keep: list[str] | None, fn: Any, mode: ModeKeys
) -> Any:
    """Wraps the input `fn` so that its batches are already encoded, where that is safe.

    `keep` names the raw features that training still needs. None means that any may be needed.
    """
    # Evaluation keeps all raw features, so that a layer can convert those of another type.
    encoder, keep = make_encoder(), keep if mode is ModeKeys.TRAIN else None
    if isinstance(fn, Dataset):
        return lambda: _encoded(fn, encoder, keep)
    if not callable(fn):
        return fn
    given = UserFn(fn, "input_fn", ("mode", "params", "config", "input_context"))

    def wrapper(**offered: Any) -> Any:
        return _encoded(given(**offered), encoder, keep)

    # The signature must be kept: naming input_context changes how batches are split.
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in given.names]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper


def _encoded(batches: Any, encoder: FeatureEncoder, keep: Collection[str] | None) -> Any:
    pipeline = batches.pipeline if isinstance(batches, Dataset) else None
    if not isinstance(pipeline, IndexedPipeline) or pipeline.maps:
        return batches
    features, labels = nest.features_and_labels(pipeline.columns)
    if not isinstance(features, Mapping):
        return batches
    if not all(_is_one_per_row(features.get(key)) for key in encoder.feature_spec):
        return batches
    encoded = encoder({key: features[key] for key in encoder.feature_spec})
    if not all(leaf.isfinite().all() for leaf in encoded.values() if torch.is_tensor(leaf)):
        return batches  # let the layer report the column when it reads such a row
    encoded |= {key: leaf for key, leaf in features.items() if keep is None or key in keep}
    return Dataset(dataclasses.replace(pipeline, columns=(encoded, labels)))


def _is_one_per_row(leaf: Any) -> bool:
    """Whether encoding all rows takes little memory: ragged ones would be padded to the longest."""
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_sparse and leaf.shape[1:].numel() == 1
    if isinstance(leaf, np.ndarray):
        return leaf.size == len(leaf) and _is_one_per_row(leaf.ravel().tolist())
    return isinstance(leaf, (list, tuple)) and set(map(type, leaf)) <= {str, bytes}


class BatchEncoding:
    """The `AsTensors` of `model`, whose head reads the raw features `kept`."""

    def __init__(self, model: torch.nn.Module, kept: list[str]) -> None:
        self._layers = [m for m in model.modules() if isinstance(m, FeatureLayer) and m.blocks]
        self._kept, self._networks = kept, [m for m in model.modules() if isinstance(m, DNN)]
        self._built = self._settings()

    def __call__(self, features: Any, labels: Any) -> tuple[dict[str, Any], torch.Tensor] | None:
        if self._settings() != self._built:  # a hook has changed what a trace takes as fixed
            return None
        found = {}
        for layer in self._layers:
            for (key, block), leaves in zip(layer.blocks, layer.encoded(features), strict=True):
                if isinstance(block, CategoricalBlock) and not block.is_one_per_column(leaves):
                    return None
                found.update({f"{key}/{name}": leaf for name, leaf in leaves.items()})
        raw = {key: features.get(key) for key in self._kept}
        if all(
            type(leaf) is torch.Tensor and not leaf.is_sparse for leaf in (labels, *raw.values())
        ):
            return found | raw, labels
        return None

    def _settings(self) -> list[Any]:
        return [(network.activation, network.dropout) for network in self._networks]
