"""`Dataset.shuffle`."""

import contextlib
import itertools
import math
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchest.core import seeds
from torchest.core.errors import InputError
from torchest.data.order import Order
from torchest.data.source import ReadRequest
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, State, Stream, Transformed
from torchest.data.stream_blocks import Block

ALL = 2**48  # a size that no dataset reaches, and that leaves room for arithmetic

_SLICE = 4096  # a window is delivered in slices, between which the next one is read
_local = threading.local()


def generator(*key: int | str) -> np.random.RandomState:
    """This thread's generator, seeded by `key`. Making a new one would take ten times as long."""
    # NumPy guarantees the output of RandomState, unlike Generator, across versions.
    if not hasattr(_local, "generator"):
        _local.generator = np.random.RandomState()
    _local.generator.seed(seeds.derive(*key) % 2**32)
    return _local.generator


@dataclass(frozen=True)
class Shuffle:
    """The arguments of `Dataset.shuffle`."""

    buffer_size: int | None
    seed: int | None
    reshuffle: bool

    def key(self, pass_: ReadRequest | Pass, lap: int) -> int:
        """The seed for repetition number `lap` of this shuffle within a pass."""
        if not self.reshuffle:
            return seeds.derive(self.seed or 0)
        if self.seed is None:
            return seeds.derive(pass_.seed, lap)
        return seeds.derive(self.seed, pass_.epoch, lap)

    def of_order(self, before: Order) -> Order:
        """See `Arrangement`."""
        window = self.buffer_size if before.length is None else before.length
        if window is None:
            raise InputError(_ENDLESS)
        window = max(window, 1)
        return _ShuffledOrder(before.length, math.lcm(before.period, window), before, self, window)

    def of_stream(self, before: Stream) -> Stream:
        """See `Arrangement`."""
        if self.buffer_size is None and any(stream.may_be_large for stream in before.walk()):
            raise InputError(
                "A dataset that is read as a stream cannot be shuffled whole. Give shuffle() a "
                "buffer_size, such as 100_000, or call cache() first if it fits in memory."
            )
        if self.buffer_size is None and before.cardinality() == math.inf:
            raise InputError(_ENDLESS)
        return Shuffled(before, self)


_ENDLESS = "An endless dataset cannot be shuffled whole. Call shuffle() before repeat()."


@dataclass(frozen=True)
class _ShuffledOrder(Order):
    before: Order
    shuffle: Shuffle
    window: int
    _recent: list[tuple[int, np.ndarray]] = field(default_factory=list, compare=False, repr=False)

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        laps, within = np.divmod(indices, self.window)
        shuffled = laps * self.window
        for lap in np.unique(laps).tolist():
            here = laps == lap
            shuffled[here] += self._permutation(self.shuffle.key(request, lap))[within[here]]
        return self.before.resolve(shuffled, request)

    def _permutation(self, key: int) -> np.ndarray:
        if (order := dict(self._recent).get(key)) is None:
            order = generator(key, self.window).permutation(self.window)
            self._recent[:] = [*self._recent[-1:], (key, order)]
        return order


@dataclass(frozen=True, eq=False)
class Shuffled(Transformed):
    """Cuts a stream into windows, and shuffles each whole. A resume reads its window again.

    A sliding buffer would mix a little further, but its state would have to hold the rows.
    """

    shuffle: Shuffle

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        first, state = mark or (0, None)
        key, stream = self._key_and_input(pass_)
        before = Cursor(stream, pass_, state)
        window = before.read(self._size)
        for number in itertools.count(first):
            if not len(window):
                return
            shuffled = window[generator(key, number).permutation(len(window))]
            own, state, following = (number, state), before.state(), []
            for start in range(0, len(shuffled), _SLICE):
                yield None if start else own, (block := shuffled[start : start + _SLICE])
                with contextlib.suppress(Exception):  # the cursor raises it again below
                    following.append(before.read_ahead(len(block)))
            rest = before.read(self._size - sum(map(len, following)))
            window = Block.concatenate([*following, rest])

    def cardinality(self, count_files: bool = False) -> Cardinality:
        return self.before.cardinality(count_files)

    def state_at(self, pass_: Pass, position: int) -> State:
        number, within = divmod(position, self._size)
        return within, (number, self._key_and_input(pass_)[1].state_at(pass_, position - within))

    def fingerprint(self) -> dict[str, Any]:
        return self.before.fingerprint()

    @property
    def _size(self) -> int:
        return self.shuffle.buffer_size or ALL

    def _key_and_input(self, pass_: Pass) -> tuple[int, Stream]:
        key = seeds.derive(self.shuffle.key(pass_, pass_.lap), self.before.depth)
        return key, self.before.with_files_in(lambda n: generator(key, "files").permutation(n))
