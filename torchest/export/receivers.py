"""Serving input receivers: which raw features an export takes, and in which form."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import ConfigError, ConfigTypeError, InputError, suggest
from torchest.data.features import FixedLenFeature, VarLenFeature, dtype_name
from torchest.data.formats.example import Spec, check_spec
from torchest.export.inputs import coerce_features, count_rows
from torchest.export.signature import BARE_INPUT, TEXT, Input
from torchest.feature_column import FeatureEncoder
from torchest.feature_column.raw import as_column, read_cells
from torchest.feature_column.raw_sequences import without_steps
from torchest.feature_column.sequence_features import step_sizes

EXAMPLE_ROWS = 3  # torch.export takes an axis of size 1 to be fixed
_EXAMPLE_LENGTH = 5


@dataclass(frozen=True)
class Receiver:
    """What a `serving_input_receiver_fn` returns.

    Attributes:
        inputs: The raw features.
        example: A batch of them, to trace the model and to check the result with.
        bare: Whether `model_fn` takes the one feature itself, and not a dict.
        parse_spec: How to parse them out of `tf.Example`s, if that is how they arrive.
        listed: The features whose example was a Python list, so that their float type is unknown.
        layers: The layers of columns that are given these features.
        unread: The features that only the model's other columns read.
    """

    inputs: dict[str, Input]
    example: dict[str, Any]
    bare: bool = False
    parse_spec: Spec | None = None
    listed: frozenset[str] = frozenset()
    layers: tuple[torch.nn.Module, ...] = ()
    unread: tuple[str, ...] = ()


ReceiverFn = Callable[[], Receiver]


def build_raw_serving_input_receiver_fn(
    example_features: Any, *, dynamic_axes: Mapping[str, Iterable[int] | int] | None = None
) -> ReceiverFn:
    """For an export that takes features like `example_features`, in any number of rows.

    Args:
        example_features: The features of one batch, as `model_fn` gets them: a dict or a tensor.
            They give the names, the types and the shapes. Their values are not exported.
        dynamic_axes: Other axes that may have any size, by feature: `{"tokens": 1}`. A bare
            tensor is named `"input"`.
    """
    bare = isinstance(example_features, (torch.Tensor, np.ndarray))
    features = {BARE_INPUT: example_features} if bare else example_features
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise ConfigTypeError(
            "example_features must be a tensor, or a dict of features by name without the labels, "
            f"but is a {type(example_features).__name__}."
        )
    axes = dynamic_axes or {}
    for name in axes.keys() - features.keys():
        raise ConfigError(f"dynamic_axes names no feature: {name!r}. {suggest(name, features)}")
    columns = {name: as_column(value) for name, value in features.items()}
    rows = np.arange(EXAMPLE_ROWS) % count_rows(columns)
    inputs = {
        name: _infer_input(name, value, axes.get(name, ())) for name, value in columns.items()
    }
    example = nest.take_rows(coerce_features(columns, inputs), rows)
    listed = frozenset(name for name, value in columns.items() if isinstance(value, list | tuple))
    return functools.partial(Receiver, inputs, example, bare, listed=listed)


def build_parsing_serving_input_receiver_fn(feature_spec: Spec) -> ReceiverFn:
    """For an export that takes serialized `tf.Example`s, and parses them by `feature_spec`."""
    check_spec(feature_spec)
    return functools.partial(_from_spec, dict(feature_spec), parses=True)


def resolve_receiver(receiver_fn: ReceiverFn | None, model: torch.nn.Module) -> Receiver:
    """Calls `receiver_fn`. Without one, the inputs are those that the model's columns read."""
    spec = FeatureEncoder.of(model).feature_spec
    if receiver_fn is None and spec:
        return _with_whole_steps(_from_spec(spec, parses=False), model)
    receiver = receiver_fn() if callable(receiver_fn) else None
    if not isinstance(receiver, Receiver):
        raise ConfigError(
            "serving_input_receiver_fn must say what the export takes; only feature columns can do "
            "without one. Pass te.export.build_raw_serving_input_receiver_fn(example_features)."
        )
    if receiver.parse_spec:
        return _with_whole_steps(receiver, model)
    # Floats from Python lists are float32, unless a column reads them in a wider type.
    wide = {
        name: replace(given, dtype="float64")
        for name, given in receiver.inputs.items()
        if name in receiver.listed and name in spec
        if given.dtype == "float32" and spec[name].dtype != torch.float32
    }
    if not wide:
        return receiver
    inputs = receiver.inputs | wide
    return replace(receiver, inputs=inputs, example=coerce_features(receiver.example, inputs))


def _infer_input(name: str, value: Any, axes: Iterable[int] | int) -> Input:
    """The input that `value` is an example of."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = nest.to_tensors(value)
    if isinstance(value, torch.Tensor) and not value.is_sparse:
        dtype, shape = dtype_name(value.dtype), list[int | None](value.shape[1:])
    else:
        cells = read_cells(without_steps(value), f"Feature {name!r}")
        dtype = {"text": "str", "integers": "int64", "floats": "float32"}[cells.kind]
        if cells.ragged:
            return Input(dtype, ragged=True)
        array = np.array(value, object)
        dtype = "bytes" if isinstance(array.flat[0], bytes) else dtype
        shape = list(array.shape[1:])
    for axis in {axes} if isinstance(axes, int) else set(axes):
        if axis and not (0 < axis <= len(shape) and shape[axis - 1] != 1):
            raise InputError(
                f"Axis {axis} of {name!r} cannot be dynamic: the example needs that axis, with a "
                f"size of 2 or more, but its shape is {[len(value), *shape]}."
            )
        if axis:
            shape[axis - 1] = None
    return Input(dtype, tuple(shape))


def _from_spec(spec: Spec, parses: bool) -> Receiver:
    inputs = {}
    for name, feature in spec.items():
        dtype = dtype_name(feature.dtype)
        if isinstance(feature, VarLenFeature):
            inputs[name] = Input(dtype, ragged=True)
        elif isinstance(feature, FixedLenFeature):
            inputs[name] = Input(dtype, feature.shape, default=feature.default_value)
        else:
            inputs[name] = Input(dtype, (None, *feature.shape))
    return Receiver(inputs, made_up_batch(inputs), parse_spec=spec if parses else None)


def made_up_batch(inputs: Mapping[str, Input]) -> dict[str, Any]:
    """A few rows that fit `inputs`."""
    return coerce_features({name: _dummy_rows(own) for name, own in inputs.items()}, inputs)


def _with_whole_steps(receiver: Receiver, model: torch.nn.Module) -> Receiver:
    """Gives a made-up example equally many steps in sequences of any shape."""
    filled = {
        name: [row * size for row in receiver.example[name]]
        for name, size in step_sizes(model).items()
        if name in receiver.inputs and receiver.inputs[name].ragged
    }
    return replace(receiver, example=receiver.example | filled)


def _dummy_rows(spec: Input) -> list[Any]:
    """Rows that any column accepts: small ids, and numbers that have a logarithm."""
    sizes = (None,) if spec.ragged else spec.shape
    shape = (EXAMPLE_ROWS, *(size or _EXAMPLE_LENGTH for size in sizes))
    values = np.arange(math.prod(shape)).reshape(shape) % 2
    if spec.dtype in TEXT:
        return values.astype(str).tolist()
    return (values + (1.0 if spec.ragged else 1.5) if "float" in spec.dtype else values).tolist()
