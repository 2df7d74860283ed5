"""The interface through which every kind of input is read.

A pass over an input is a numbered sequence of batches. A reader asks for the positions that it
wants, and for its part of each: that one request covers splitting between replicas, taking turns
between workers, and resuming.
"""

import abc
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Partition(NamedTuple):
    """One of `total` even, contiguous slices of a batch."""

    number: int = 0
    total: int = 1

    def bounds(self, rows: int) -> tuple[int, int]:
        """Where this part starts and stops. The first parts take the rows that are left over."""
        size, extra = divmod(rows, self.total)
        start = self.number * size + min(self.number, extra)
        return start, start + size + (self.number < extra)


@dataclass
class ReadRequest:
    """What to read of one pass over an input.

    Attributes:
        seed: Decides all of the pass's randomness. Every replica has the same.
        epoch: The number of the pass, for shuffles that have a seed of their own.
        positions: The batches to read. They increase, except after another worker has failed.
            The pass ends at the first one that does not exist.
        part: The slice to deliver of each batch.
        state: What `Source.state` returned for the first of `positions`, if anything.
        trains: Whether this is a pass of training, and not of evaluation or prediction.
        first_batch_probe: Set by the source to the whole first batch, or to its row indices.
            Replicas compare it to check that they read the same input.
    """

    seed: int = 0
    epoch: int = 0
    positions: Iterator[int] = field(default_factory=itertools.count)
    part: Partition = field(default_factory=Partition)
    state: Any = None
    trains: bool = False
    first_batch_probe: Any = None


class Batch(NamedTuple):
    """The requested part of one batch.

    Attributes:
        position: The batch's number in its pass.
        value: The part's rows. It may be None when there are none.
        whole_rows: The rows in the whole batch, or None if they were not counted.
        loaded: The number of rows that `value` was made from, if user code transformed it.
        checksum: The number of parts that the batch was in, and a checksum of this part. It is
            None if the user's code cannot have changed what this position holds.
    """

    position: int
    value: Any
    whole_rows: int | None
    loaded: int | None = None
    checksum: tuple[int, int] | None = None


class Source(abc.ABC):
    """An input that can be read by position.

    Attributes:
        length: The batches in a pass, or None if that is not known.
        endless: Whether a pass is known never to end.
        is_replayed: Whether a position is reached by reading all the batches before it.
        is_stateful: Whether `state` comes from the user's own `state_dict`.
    """

    length: int | None = None
    endless: bool = False
    is_replayed: bool = False
    is_stateful: bool = False

    @property
    def is_indexed(self) -> bool:
        """Whether a pass has a known length, and any position in it is reached without state."""
        return self.length is not None and not self.is_replayed

    @abc.abstractmethod
    def read(self, request: ReadRequest) -> Iterator[Batch]:
        """Yields the requested batches. What they hold depends on `request` alone."""

    def state(self, position: int) -> Any:
        """State that lets a later pass start at `position` without a replay, or None.

        It goes into a checkpoint, so it is made of plain values, arrays and tensors.
        """
        return None

    def fingerprint(self) -> Any:
        """A plain value that changes when saved positions no longer mean the same rows."""
        return self.length

    def identity(self) -> str | None:
        """A checksum of a sample of the data, if one can be had without running the user's code."""
        return None

    def skip_passes(self, requests: Iterable[ReadRequest]) -> None:  # noqa: B027
        """Leaves the input as it would be after those passes, where that is cheap to do."""

    def forget_state(self) -> None:  # noqa: B027
        """Undoes the loading of a `ReadRequest.state`."""

    def close(self) -> None:  # noqa: B027
        """Ends the worker processes that outlive a pass. A later `read` starts new ones."""


def has_state(value: object) -> bool:
    """Whether `value` saves and restores its own place, as torch's stateful objects do."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
