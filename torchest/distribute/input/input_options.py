"""Options and value types for distributed input."""

import enum
from collections.abc import Iterable, Sequence

from torchest.core.errors import ConfigError
from torchest.distribute.reduction import read_member


class InputReplicationMode(str, enum.Enum):
    """Whether each task has one input pipeline, or each of its replicas has its own."""

    PER_WORKER = "PER_WORKER"
    PER_REPLICA = "PER_REPLICA"


class InputOptions:
    """Options for distributed input. TensorFlow's `experimental_` names work too.

    Args:
        fetch_to_device: Whether batches are moved to the replica's device. They are by default.
        replication_mode: See `InputReplicationMode`. PER_REPLICA is only for
            `distribute_datasets_from_function`.
    """

    def __init__(
        self,
        fetch_to_device: bool | None = None,
        replication_mode: InputReplicationMode | str = InputReplicationMode.PER_WORKER,
        *,
        experimental_fetch_to_device: bool | None = None,
        experimental_prefetch_to_device: bool | None = None,
        experimental_replication_mode: InputReplicationMode | str | None = None,
    ) -> None:
        given = (fetch_to_device, experimental_fetch_to_device, experimental_prefetch_to_device)
        self.fetch_to_device = False not in given
        mode = experimental_replication_mode or replication_mode
        self.replication_mode = read_member(InputReplicationMode, mode, "replication_mode")
        self.experimental_fetch_to_device = self.fetch_to_device
        self.experimental_prefetch_to_device = self.fetch_to_device
        self.experimental_replication_mode = self.replication_mode


class InputWorkers:
    """Which replicas each input pipeline feeds: pairs of a worker's name and its devices."""

    def __init__(self, worker_device_pairs: Iterable[tuple[str, Sequence[str]]]) -> None:
        self._pairs = [(worker, tuple(devices)) for worker, devices in worker_device_pairs]
        if not self._pairs or not all(devices for _, devices in self._pairs):
            raise ConfigError("InputWorkers needs at least one worker, each with a device or more.")

    @property
    def num_workers(self) -> int:
        """The number of input pipelines."""
        return len(self._pairs)

    @property
    def worker_devices(self) -> tuple[str, ...]:
        """The worker name of each input pipeline."""
        return tuple(worker for worker, _ in self._pairs)

    def compute_devices_for_worker(self, worker_index: int) -> tuple[str, ...]:
        """The devices of the replicas that one pipeline feeds."""
        return self._pairs[worker_index][1]

    def locate(self, replica_id: int) -> tuple[int, int]:
        """The index of a replica's input pipeline, and the replica's index within it."""
        sizes = (len(devices) for _, devices in self._pairs)
        return [(worker, i) for worker, size in enumerate(sizes) for i in range(size)][replica_id]

    def __repr__(self) -> str:
        return f"InputWorkers({self._pairs})"
