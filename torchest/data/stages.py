"""The transformations that a `Dataset` can be given, as plain values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchest.core import seeds
from torchest.data.source import ReadRequest


@dataclass(frozen=True)
class Shuffle:
    """See `Dataset.shuffle`."""

    buffer_size: int | None
    seed: int | None
    reshuffle: bool

    def key(self, request: ReadRequest, lap: int) -> int:
        """The seed for repetition number `lap` of this shuffle within a pass."""
        if not self.reshuffle:
            return seeds.derive(self.seed or 0)
        if self.seed is None:
            return seeds.derive(request.seed, lap)
        return seeds.derive(self.seed, request.epoch, lap)


@dataclass(frozen=True)
class Repeat:
    """See `Dataset.repeat`."""

    count: int | None


@dataclass(frozen=True)
class Select:
    """Every `step`th element from `start`, at most `limit` of them: shard, take and skip."""

    start: int = 0
    step: int = 1
    limit: int | None = None


@dataclass(frozen=True)
class Batching:
    """See `Dataset.batch`."""

    size: int
    drop_remainder: bool


@dataclass(frozen=True)
class Map:
    """See `Dataset.map`."""

    fn: Callable[..., Any]
    unpack: bool

    def __call__(self, element: Any) -> Any:
        return self.fn(*element) if self.unpack and type(element) is tuple else self.fn(element)


@dataclass(frozen=True)
class Prefetch:
    """See `Dataset.prefetch`."""

    size: int


Arrangement = Shuffle | Repeat | Select | Batching
Stage = Arrangement | Map | Prefetch
