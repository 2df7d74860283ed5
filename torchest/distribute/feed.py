"""One replica's view of an input. The Estimator and custom loops both read through it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import nest, seeds
from torchest.core.errors import InputError
from torchest.data.opening import open_source
from torchest.data.source import Part, Request


class Share(NamedTuple):
    """This replica's rows of one batch.

    Attributes:
        position: The batch's number in its pass.
        value: The rows, on the replica's device. It may be None when there are none.
        rows: How many they are.
        whole_rows: How many all replicas have together, or None if the user did the sharding.
    """

    position: int
    value: Any
    rows: int
    whole_rows: int | None


@dataclass
class Place:
    """How far one reader has come in a pass.

    Attributes:
        batch: The first batch that has not been trained on.
        done: Later batches that have, which happens only with asynchronous workers.
        state: The input's own state at `batch`, if it has any.
        fingerprint: See `Source.fingerprint`.
    """

    batch: int = 0
    done: list[int] = field(default_factory=list)
    state: Any = None
    fingerprint: Any = None


@dataclass
class Position:
    """How far a job has come in its input. It has one place per shard, or one for all replicas."""

    epoch: int = 0
    sharded: bool = False
    places: list[Place] = field(default_factory=list)

    def to_state(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        return {**vars(self), "places": [vars(place) for place in self.places]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Position":
        """The reverse of `to_state`."""
        return cls(state["epoch"], state["sharded"], [Place(**place) for place in state["places"]])

    @property
    def is_mid_pass(self) -> bool:
        """Whether any of the pass `epoch` has been read."""
        return any(place.batch or place.done for place in self.places)


class Feed:
    """Reads what `make` returns.

    Args:
        make: Returns an iterable of batches. It is called again only if that is an iterator.
        seed: Decides the input's randomness. All replicas have the same.
        device: Where batches go. None leaves them where they are.
        sharded: Whether the batches are this replica's own, and not global ones.
        once: Whether `make` can only ever return the same object.
        allow_rows: Whether elements without a batch axis will do.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        seed: int,
        device: torch.device | None,
        *,
        sharded: bool = False,
        once: bool = False,
        allow_rows: bool = False,
    ) -> None:
        self.seed, self.device, self.sharded = seed, device, sharded
        self._strict = not (sharded or allow_rows)
        seeds.seed_all(seeds.derive(seed, "input_fn"))
        self.source = open_source(
            make(), None if once else make, sharded=sharded, allow_rows=allow_rows
        )

    def request(
        self, epoch: int, positions: Iterator[int], part: Part, state: Any = None
    ) -> Request:
        """The request for `positions` of the pass `epoch`."""
        return Request(seeds.derive(self.seed, "epoch", epoch), epoch, positions, part, state)

    def read(self, request: Request) -> Iterator[Share]:
        """Yields this replica's share of each batch of `request`."""
        is_whole = request.part.total == 1
        for position, value, whole_rows in self.source.read(request):
            if (rows := nest.rows_if_ready(value, self.device)) is None:
                rows = 0 if value is None else nest.count_rows(value, strict=self._strict)
                value = nest.to_tensors(value, self.device)
            if is_whole:
                whole_rows = None if self.sharded else rows
            yield Share(position, value, rows, whole_rows)

    def place_in(self, position: Position, shard: int, shards: int) -> Place:
        """Where this reader goes on from `position`. Refuses one that is not of this input."""
        fix = "To start a new pass over it, pass resume_input=False."
        count = shards if self.sharded else 1
        same_shards = position.sharded == self.sharded and len(position.places) == count
        if not position.is_mid_pass:
            saved = position.places[shard if self.sharded else 0] if same_shards else None
            same = saved is not None and saved.fingerprint == self.source.fingerprint()
            return saved if saved is not None and same else Place()
        if not same_shards:
            then = _describe(position.sharded, len(position.places))
            raise InputError(
                f"The checkpoint stopped in the middle of {then}, but this input is "
                f"{_describe(self.sharded, count)}. {fix}"
            )
        place = position.places[shard if self.sharded else 0]
        if place.fingerprint not in (None, self.source.fingerprint()):
            raise InputError(
                f"The checkpoint stopped in the middle of an input of size {place.fingerprint}, "
                f"but this one has {self.source.fingerprint()}. {fix}"
            )
        return place


def _describe(sharded: bool, shards: int) -> str:
    return f"{shards} shards by input_context" if sharded else "global batches"


def digest(batch: Any) -> int:
    """A checksum of the numbers and the text in `batch`."""
    checksum = 0
    for leaf in nest.leaves(batch):
        if isinstance(leaf, torch.Tensor):
            leaf = nest.to_numpy(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind != "O":
            data = leaf.tobytes()
        elif isinstance(leaf, (list, tuple, np.ndarray)):
            data = repr([digest(row) for row in leaf]).encode()
        else:  # any other object's repr may hold its address
            data = repr(leaf if np.isscalar(leaf) else type(leaf).__name__).encode()
        checksum = zlib.crc32(data, checksum)
    return checksum
