"""`Dataset.interleave` and `flat_map`, and a reader's `cycle_length`."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchest.core.errors import InputError
from torchest.data.element_kinds import check_alike
from torchest.data.ops.held_elements import HeldElements
from torchest.data.ops.map import ElementFn
from torchest.data.stream import Blocks, Cursor, Mark, Pass, State, Stream, Transformed
from torchest.data.stream_blocks import EMPTY, Block, FailedElement

NOT_BATCHED = "This Dataset yields single rows. Add .batch(batch_size) to it."

OpenInput = Callable[[Block, int], tuple[Stream, Pass]]  # given an element and its number


class _Slot(NamedTuple):
    """An open input: the number of its element, the state before that, and its own cursor."""

    number: int
    origin: State
    cursor: Cursor


def interleaved(
    elements: Stream,
    open_input: OpenInput,
    cycle_length: int,
    block_length: int,
    pass_: Pass,
    mark: Mark,
) -> Blocks:
    """Visits `cycle_length` slots in rounds, and takes `block_length` elements at each visit.

    A slot whose input has ended is given the next one at its next visit, as in tf.data.
    """

    def opened(source: Cursor, number: int, state: State | None) -> _Slot | None:
        origin = source.state()
        if not len(element := source.read(1)):
            return None
        return _Slot(number, origin, Cursor(*open_input(element, number), state))

    outer = dataclasses.replace(pass_, wants_batches=False)
    count, state, saved = mark or (0, None, [None] * cycle_length)
    source, has_more = Cursor(elements, outer, state), True
    slots = [own and opened(Cursor(elements, outer, own[1]), own[0], own[2]) for own in saved]
    while has_more or any(slots):
        saved = [slot and (slot.number, slot.origin, slot.cursor.state()) for slot in slots]
        yield (count, source.state(), saved), EMPTY
        cursors = [slot.cursor for slot in slots if slot]
        is_steady = len(cursors) == cycle_length or not has_more
        if is_steady and (rounds := min(cursor.buffered for cursor in cursors) // block_length):
            yield None, _rounds(cursors, rounds, block_length)
            continue
        for turn, slot in enumerate(slots):
            if slot is None and has_more:
                slot = slots[turn] = opened(source, count, None)
                count, has_more = count + 1, slot is not None
            if slot is not None:
                yield None, (block := slot.cursor.read(block_length))
                if len(block) < block_length:
                    slots[turn] = None


def _rounds(cursors: Sequence[Cursor], rounds: int, block_length: int) -> Block:
    """Many rounds at once, in none of which an input ends."""
    joined = Block.concatenate([cursor.read(rounds * block_length) for cursor in cursors])
    by_input = np.arange(len(joined)).reshape(len(cursors), rounds, block_length)
    return joined[by_input.transpose(1, 0, 2).ravel()]


@dataclass(frozen=True, eq=False)
class Interleaved(Transformed):
    """The elements of the streams that `fn` makes of the elements before it."""

    fn: Callable[[Any], Stream] = field(repr=False)
    cycle_length: int
    block_length: int

    runs_user_code = reads_files = may_be_large = True
    batched = None

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return {}

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        fn, first = ElementFn(self.fn, pass_, self.depth), list[Stream]()

        def open_input(element: Block, number: int) -> tuple[Stream, Pass]:
            (stream,) = fn(element, number)
            if isinstance(stream, FailedElement):
                return HeldElements([stream]), pass_
            if pass_.wants_batches and stream.batched is False:
                raise InputError(NOT_BATCHED)
            first[:] = first or [stream]
            check_alike([*first, stream], "interleave and flat_map")
            return stream, pass_.branch(self.depth, number)

        return interleaved(
            self.before, open_input, self.cycle_length, self.block_length, pass_, mark
        )
