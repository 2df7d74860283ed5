"""The signatures that an export is asked for, and what each of them reads."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchest.core import seeds
from torchest.core.callables import UserFn
from torchest.core.errors import ConfigError, ConfigTypeError, ExportError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.export import tracing
from torchest.export.receivers import Receiver, ReceiverFn, resolve_receiver
from torchest.export.signature import DEFAULT_SIGNATURE
from torchest.feature_column import FeatureEncoder
from torchest.feature_column.feature_layer import FeatureLayer

_ARGUMENTS = ("features", "model", "params", "config", "global_step")


@dataclass(frozen=True)
class EntryPoint:
    """One of the `signatures` of an export.

    Attributes:
        predict_fn: Returns the predictions, in place of `model_fn`. It takes `features`, and any of
            `model`, `params`, `config` and `global_step`, by name.
        serving_input_receiver_fn: What the signature takes. By default that is the raw features of
            the columns that it uses.
    """

    predict_fn: Callable[..., Any] | None = None
    serving_input_receiver_fn: ReceiverFn | None = None

    def __post_init__(self) -> None:
        for name, fn in vars(self).items():
            if not (fn is None or callable(fn)):
                raise ConfigTypeError(f"{name} must be a function, but is a {type(fn).__name__}.")
        if self.predict_fn is not None and "features" not in _read(self.predict_fn).names:
            raise ConfigError(
                "predict_fn must take an argument named 'features', as in "
                "lambda features, model: model.user(features)."
            )


Signatures = Mapping[str, EntryPoint | ReceiverFn]


def entry_points(
    receiver_fn: ReceiverFn | None, signatures: Signatures | None
) -> dict[str, EntryPoint]:
    """All the signatures of an export, with the default one first."""
    if not isinstance(signatures, Mapping | None):
        raise ConfigTypeError(f"signatures must be a dict by name, but is {signatures!r:.60}.")
    if not (receiver_fn is None or callable(receiver_fn)):
        raise ConfigError(
            "serving_input_receiver_fn must be a function. Pass "
            "te.export.build_raw_serving_input_receiver_fn(example_features)."
        )
    found = {DEFAULT_SIGNATURE: EntryPoint(None, receiver_fn)}
    for name, given in (signatures or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w./-]{1,100}", name):
            raise ConfigError(
                f"A signature's name is up to 100 letters, digits and . _ - / but got {name!r:.60}."
            )
        if name == DEFAULT_SIGNATURE and receiver_fn is not None:
            raise ConfigError(
                f"serving_input_receiver_fn and signatures[{name!r}] both describe the default "
                "signature. Give only one."
            )
        if not (isinstance(given, EntryPoint) or callable(given)):
            raise ConfigTypeError(
                f"The signature {name!r} must be a te.export.EntryPoint or a "
                f"serving_input_receiver_fn, but is a {type(given).__name__}."
            )
        found[name] = given if isinstance(given, EntryPoint) else EntryPoint(None, given)
    return found


def resolve_entry(
    entry: EntryPoint, module: ModelFnModule, step: int, runs: bool = True
) -> tuple[ModelFnModule, Receiver]:
    """The module that computes `entry`, and its receiver.

    If the model `runs`, the receiver is narrowed to the layers of columns that a prediction uses.
    """
    if entry.predict_fn is not None:
        module = module.with_model_fn(_as_model_fn(entry.predict_fn))
    receiver = resolve_receiver(entry.serving_input_receiver_fn, module.model)
    layers = [layer for layer in module.model.modules() if isinstance(layer, FeatureLayer)]
    if not runs:
        fed = [layer for layer in layers if _needs([layer]) <= receiver.inputs.keys()]
        return module, replace(receiver, layers=tuple(fed))
    if not layers:
        return module, receiver
    with _recording(layers) as used, seeds.preserved(), torch.no_grad():
        try:
            with tracing.as_export_error():
                tracing.predict(module, receiver.example, receiver, step)
        finally:  # a feature that is lacking explains a failure better than the failure does
            _refuse_lacking(used, receiver)
    receiver = replace(receiver, layers=tuple(layer for layer in layers if layer in used))
    if entry.serving_input_receiver_fn is not None or len(used) == len(layers):
        return module, receiver
    read = _needs(used) | tracing.features_touched(module, receiver, step)
    return module, replace(
        receiver,
        inputs={name: own for name, own in receiver.inputs.items() if name in read},
        example={name: own for name, own in receiver.example.items() if name in read},
        unread=tuple(name for name in receiver.inputs if name not in read),
    )


def _read(predict_fn: Callable[..., Any]) -> UserFn:
    return UserFn(predict_fn, "predict_fn", _ARGUMENTS, for_kwargs=_ARGUMENTS, strict=True)


def _as_model_fn(predict_fn: Callable[..., Any]) -> Callable[..., EstimatorSpec]:
    fn = _read(predict_fn)

    def model_fn(features: Any, **others: Any) -> EstimatorSpec:
        return EstimatorSpec(ModeKeys.PREDICT, predictions=fn(features=features, **others))

    return model_fn


def _needs(layers: list[FeatureLayer]) -> set[str]:
    return set(FeatureEncoder.of(nn.ModuleList(layers)).feature_spec)


def _refuse_lacking(used: list[FeatureLayer], receiver: Receiver) -> None:
    if lacking := sorted(_needs(used) - receiver.inputs.keys()):
        raise ExportError(
            f"The model's feature columns read {', '.join(lacking)}, which the receiver lacks. "
            "Add that to it. A feature that model_fn derives must be derived by the input instead."
        )


@contextlib.contextmanager
def _recording(layers: list[FeatureLayer]) -> Iterator[list[FeatureLayer]]:
    """Lists the layers that are given features. A forward hook would miss their other methods."""
    used: list[FeatureLayer] = []

    def watch(layer: FeatureLayer) -> None:
        def encoded(*arguments: Any, **keywords: Any) -> Any:
            if layer not in used:
                used.append(layer)
            return type(layer).encoded(layer, *arguments, **keywords)

        vars(layer)["encoded"] = encoded

    for layer in layers:
        watch(layer)
    try:
        yield used
    finally:
        for layer in layers:
            del vars(layer)["encoded"]
