"""`Dataset.from_generator`."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torchest.core import seeds
from torchest.core.checksums import batch_checksum
from torchest.core.errors import ConfigTypeError, InputError
from torchest.data.rows import copied
from torchest.data.source import has_state
from torchest.data.stream import Blocks, Mark, Pass, Stream
from torchest.data.stream_blocks import Block
from torchest.data.tensor_spec import conform

_BETWEEN_STATES = 16  # elements between two calls of the user's `state_dict`
_END = object()


@dataclass(frozen=True, eq=False)
class Generated(Stream):
    """The elements of `make(*args)`, converted by `signature` if there is one.

    An iterable with a `state_dict` resumes from that, if it then gives the elements that it gave
    before. One whose state leaves something out, as Hugging Face's does its shuffle buffer, is
    replayed from its start, like any other.
    """

    make: Callable[..., Iterable[Any]] = field(repr=False)
    args: tuple[Any, ...] = field(repr=False)
    signature: Any = field(repr=False)

    runs_user_code = may_be_large = True
    batched = None

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        first, state, checksum = mark or (0, None, None)
        blocks = self._blocks(pass_, first, state)
        if mark is None:
            yield from blocks
        elif (resumed := next(blocks, None)) and resumed[0][2] == checksum:
            yield from itertools.chain([resumed], blocks)
        else:
            yield from itertools.dropwhile(
                lambda own: own[0][0] < first, self._blocks(pass_, 0, None)
            )

    def _blocks(self, pass_: Pass, count: int, state: Any) -> Iterator[tuple[Mark, Block]]:
        key = pass_.key("generator")
        elements, stateful = pass_.call(lambda: self._start(pass_, state if count else None))

        def take() -> tuple[Any, list[Any]]:
            own = None if stateful is None or not count else copy.deepcopy(stateful.state_dict())
            items = []
            for number in range(count, count + (1 if stateful is None else _BETWEEN_STATES)):
                seeds.seed_all(seeds.derive(key, number))
                if (element := next(elements, _END)) is _END:
                    break
                element = copied(element)  # a generator may reuse its buffers
                items.append(conform(element, self.signature) if self.signature else element)
            return own, items

        while (taken := pass_.call(take))[1]:
            own, items = taken
            mark = None if stateful is None else (count, own, batch_checksum(items))
            yield mark, Block.holding(items)
            count += len(items)

    def _start(self, pass_: Pass, state: Any) -> tuple[Iterator[Any], Any]:
        """The iterator, and the object that has its state if there is one."""
        seeds.seed_all(pass_.key("generator"))
        iterable: Any = self.make(*self.args)
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise ConfigTypeError(
                f"from_generator's function must yield or return an iterable, but returned "
                f"{iterable!r:.60}."
            )
        if inspect.isgenerator(iterable) and iterable.gi_frame is None:
            raise InputError(
                "from_generator's function returned a generator that is used up. Pass the "
                "function that makes the generator, so that each pass gets a new one."
            )
        if has_state(iterable) and not isinstance(iterable, Iterator):
            iterable = _detached(iterable)  # it may be made only once, and would keep the state
        if hasattr(iterable, "set_epoch"):
            epoch = seeds.derive(pass_.epoch, pass_.lap) % 2**31 if pass_.lap else pass_.epoch
            iterable.set_epoch(epoch)
        owner = iterable if has_state(iterable) else iter(iterable)
        if state is not None and has_state(owner):
            owner.load_state_dict(copy.deepcopy(state))
        return iter(owner), owner if has_state(owner) else None


def _detached(original: Any) -> Any:
    """A shallow copy. `copy.copy` alone gives a Hugging Face dataset the original's `__dict__`."""
    if hasattr(own := copy.copy(original), "__dict__"):
        own.__dict__ = dict(vars(own))
    return own
