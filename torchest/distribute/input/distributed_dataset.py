"""Distributed input for custom training loops."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchest.core import nest, seeds
from torchest.core.errors import InputError
from torchest.data.source import Partition
from torchest.data.tensor_spec import TensorSpec
from torchest.distribute.context import InputContext
from torchest.distribute.input.input_options import InputOptions, InputReplicationMode, InputWorkers
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.input.sync_iterator import SyncInputIterator
from torchest.distribute.replica import Replica
from torchest.state.input_state import InputState

# The dataset and its iterator are public, and share their private state only within this file.
# ruff: noqa: SLF001

_STATE_VERSION = 2


class DistributedDataset:
    """An input that is divided between the replicas. A strategy makes it.

    Each `iter()` is a new pass with a new shuffle. All replicas get the same number of batches, and
    one that has run out of rows gets empty batches.

    Attributes:
        input_workers: Which replicas share an input pipeline.
    """

    def __init__(
        self,
        replica: Replica,
        make: Callable[[], Any],
        options: InputOptions,
        input_workers: InputWorkers,
        turn: Partition | None,
    ) -> None:
        self.input_workers = input_workers
        self._group, self._turn = replica.group, turn
        self._passes = 0
        self._sample: Any = None
        self._peeked: DistributedIterator | None = None  # the pass that element_spec began
        seed = replica.group.broadcast(int(torch.randint(2**62, ())))
        with seeds.preserved():
            self._inputs = ReplicaInput(
                make,
                seed,
                replica.device if options.fetch_to_device else None,
                sharded=turn is not None,
                once=turn is None,
                allow_rows=turn is not None or replica.group.size == 1,
                trains=True,
            )

    @classmethod
    def of_global_batches(
        cls, replica: Replica, dataset: Any, options: InputOptions | None
    ) -> "DistributedDataset":
        """See `Strategy.distribute_dataset`."""
        options = options or InputOptions()
        if options.replication_mode is InputReplicationMode.PER_REPLICA:
            raise NotImplementedError(
                "InputReplicationMode.PER_REPLICA is only for distribute_datasets_from_function."
            )
        return cls(replica, lambda: dataset, options, _input_workers(replica, options), None)

    @classmethod
    def of_function(
        cls, replica: Replica, fn: Callable[[InputContext], Any], options: InputOptions | None
    ) -> "DistributedDataset":
        """See `Strategy.distribute_datasets_from_function`."""
        options = options or InputOptions()
        workers = _input_workers(replica, options)
        pipeline, cursor = workers.locate(replica.group.rank)
        context = InputContext(workers.num_workers, pipeline, replica.group.size)
        turn = Partition(cursor, len(workers.compute_devices_for_worker(pipeline)))
        return cls(replica, lambda: fn(context), options, workers, turn)

    def __iter__(self) -> "DistributedIterator":
        peeked, self._peeked = self._peeked, None
        return peeked or DistributedIterator(self)

    @property
    def element_spec(self) -> Any:
        """A `TensorSpec` for each leaf. Before the first batch, all replicas must ask together."""
        if self._sample is None:
            self._peeked = self._peeked or DistributedIterator(self)
            return self._peeked.element_spec
        return nest.map_leaves(_spec_of, self._sample)

    def _reader(self, position: InputState) -> SyncInputIterator:
        return SyncInputIterator(self._inputs, self._group, position, self._turn)


class Optional:
    """A batch, or nothing at the end of the input."""

    def __init__(self, *value: Any) -> None:
        self._value = value

    def has_value(self) -> bool:
        """Whether there is a batch."""
        return bool(self._value)

    __bool__ = has_value

    def get_value(self) -> Any:
        """The batch."""
        if not self._value:
            raise InputError("The input has ended. Check has_value() before get_value().")
        return self._value[0]


class DistributedIterator:
    """One pass over a `DistributedDataset`. All replicas must make the same calls on it."""

    def __init__(self, dataset: DistributedDataset) -> None:
        self._dataset = dataset
        self.initialize()

    def initialize(self) -> None:
        """Starts a new pass."""
        self._dataset._passes += 1
        self._reader = self._dataset._reader(InputState(self._dataset._passes - 1))
        self._ahead: Optional | None = None

    @property
    def element_spec(self) -> Any:
        """See `DistributedDataset.element_spec`."""
        if self._dataset._sample is None:
            self._ahead = self._fetch()
            if not self._ahead:
                raise InputError("An empty input has no element_spec.")
        return self._dataset.element_spec

    def get_next_as_optional(self) -> Optional:
        """This replica's next batch, or nothing once no replica has one."""
        batch, self._ahead = self._ahead or self._fetch(), None
        if batch:
            self._reader.advance()
        return batch

    def _fetch(self) -> Optional:
        dataset = self._dataset
        with seeds.preserved():
            batch = self._reader.next()
        has_batch = batch is not None
        if dataset._inputs.sharded:
            has_batch = any(dataset._group.all_gather(has_batch))
        if not has_batch:
            return Optional()
        value = self._reader.template if batch is None or batch.value is None else batch.value
        if dataset._sample is None:
            dataset._sample = value
        return Optional(value)

    def get_next(self) -> Any:
        """This replica's next batch. Raises `StopIteration` once no replica has one."""
        if batch := self.get_next_as_optional():
            return batch.get_value()
        raise StopIteration

    __next__ = get_next

    def __iter__(self) -> "DistributedIterator":
        return self

    def state_dict(self) -> dict[str, Any]:
        """The input position, as plain values. All replicas call this, and get the same result."""
        position = self._reader.position().to_state()
        return {"version": _STATE_VERSION, "seed": self._dataset._inputs.seed, "position": position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes from a `state_dict`, in this process or in a later one."""
        if state["version"] > _STATE_VERSION:
            raise InputError(
                f"This iterator state has version {state['version']}, but this torchest reads up "
                f"to version {_STATE_VERSION}. Upgrade torchest."
            )
        dataset, position = self._dataset, InputState.from_state(copy.deepcopy(state["position"]))
        position.insisted = True
        self._reader, self._ahead = dataset._reader(position), None
        dataset._inputs.seed, dataset._passes = state["seed"], position.epoch + 1


def _input_workers(replica: Replica, options: InputOptions) -> InputWorkers:
    task, devices = replica.task, replica.strategy.worker_devices
    size = task.launcher.processes_per_pipeline(task)
    if options.replication_mode is InputReplicationMode.PER_REPLICA:
        size = 1
    starts = range(0, replica.group.size, size)
    return InputWorkers((f"pipeline:{i}", devices[at : at + size]) for i, at in enumerate(starts))


def _spec_of(leaf: Any) -> TensorSpec | None:
    if isinstance(leaf, (torch.Tensor, np.ndarray)):
        shape = (None, *leaf.shape[1:]) if leaf.ndim else ()
        return TensorSpec(shape, leaf.dtype if isinstance(leaf, torch.Tensor) else str)
    if isinstance(leaf, (list, tuple)):
        ragged = any(isinstance(row, list) for row in leaf)
        return TensorSpec((None, None), list) if ragged else TensorSpec((None,), str)
    return None if leaf is None else TensorSpec((), type(leaf))
