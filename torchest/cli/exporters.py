"""Exporters in a job file, and what they take when the file does not say."""

import inspect
import itertools
from typing import Any

import torch

from torchest.core import nest, seeds
from torchest.core.errors import ConfigError, InputError
from torchest.core.spec import ModeKeys
from torchest.data.source import Part
from torchest.distribute.input_options import InputContext
from torchest.estimator.estimator import Estimator, Input
from torchest.estimator.recipe import InputFn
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
    with seeds.preserved():
        feed = InputFn(input_fn).open(
            mode, estimator.params, estimator.config, 0, torch.device("cpu"), InputContext()
        )
        first = next(feed.read(feed.request(0, itertools.count(), Part())), None)
    if first is None:
        raise InputError("The input has no batch to show what an export takes. Check its files.")
    return build_raw_serving_input_receiver_fn(nest.features_and_labels(first.value)[0])()
