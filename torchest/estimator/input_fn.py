"""Calling a user's `input_fn`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchest.core import nest, seeds
from torchest.core.callables import UserFn
from torchest.core.errors import ConfigTypeError, InputError
from torchest.core.estimator_spec import ModeKeys
from torchest.data.source import Partition
from torchest.distribute.context import InputContext
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.estimator.run_config import RunConfig, takes_gpu_fast_paths

Input = Callable[..., Iterable[Any]] | Iterable[Any]


class InputFn:
    """An `input_fn`, or a re-iterable that was given instead."""

    def __init__(self, given: Input) -> None:
        self.given = given
        self._fn: UserFn | None = None
        if callable(given):
            self._fn = UserFn(given, "input_fn", ("mode", "params", "config", "input_context"))
        elif isinstance(given, Iterator) or not isinstance(given, Iterable):
            raise ConfigTypeError(
                f"input_fn must be a function that returns batches, or something that can be "
                f"iterated again, such as a DataLoader, but is a {type(given).__name__}. For a "
                "generator, pass the function and do not call it."
            )

    @property
    def is_sharded(self) -> bool:
        """Whether each replica gets batches of its own."""
        return self._fn is not None and "input_context" in self._fn.names

    def first_features(
        self, mode: ModeKeys, params: Any, config: RunConfig, batches: int
    ) -> list[Any]:
        """The features of the first few batches, on the CPU."""
        with seeds.preserved():
            inputs = self.open(mode, params, config, 0, torch.device("cpu"), InputContext())
            read = inputs.read(inputs.request(0, itertools.count(), Partition()))
            first = list(itertools.islice((batch for batch in read if batch.rows), batches))
        if not first:
            raise InputError("The input has no batch to show what an export takes.")
        return [nest.features_and_labels(batch.value)[0] for batch in first]

    def open(
        self,
        mode: ModeKeys,
        params: Any,
        config: RunConfig,
        seed: int,
        device: torch.device,
        context: InputContext,
    ) -> ReplicaInput:
        """Calls the function, and wraps its result as this replica's input."""
        options = {"trains": mode is ModeKeys.TRAIN, "side_stream": takes_gpu_fast_paths(config)}
        if self._fn is None:
            return ReplicaInput(lambda: self.given, seed, device, once=True, **options)
        offered = {"mode": mode, "params": params, "config": config, "input_context": context}
        make = functools.partial(self._fn, **offered)
        return ReplicaInput(make, seed, device, sharded=self.is_sharded, **options)
