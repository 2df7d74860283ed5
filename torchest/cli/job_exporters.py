"""Exporters in a job file, and what they take when the file does not say."""

import inspect
from typing import Any

from torchest.core.errors import ConfigError
from torchest.core.estimator_spec import ModeKeys
from torchest.estimator.estimator import Estimator
from torchest.estimator.input_fn import Input, InputFn
from torchest.export.receivers import Receiver, build_raw_serving_input_receiver_fn
from torchest.training.exporters import BestExporter, Exporter, FinalExporter, LatestExporter

_KINDS: dict[str, tuple[type[Exporter], str]] = {
    "LatestExporter": (LatestExporter, "latest"),
    "FinalExporter": (FinalExporter, "final"),
    "BestExporter": (BestExporter, "best_exporter"),
}


def build_exporter(type: str, **arguments: Any) -> Exporter:
    """The stock exporter of that class name."""
    kind, default_name = _KINDS[type]
    for name in arguments.keys() - inspect.signature(kind).parameters.keys():
        raise ConfigError(f"{name} is no argument of a {type}. Remove it.")
    return kind(**{"name": default_name, **arguments})


def receiver_like_input(estimator: Estimator, input_fn: Input, mode: ModeKeys) -> Receiver:
    """A receiver of features like those in the first batch of `input_fn`."""
    (features,) = InputFn(input_fn).first_features(mode, estimator.params, estimator.config, 1)
    return build_raw_serving_input_receiver_fn(features)()
