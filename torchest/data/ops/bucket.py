"""`Dataset.bucket_by_sequence_length`."""

import bisect
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, InputError
from torchest.data.ops.map import ElementFn
from torchest.data.ops.padded_batch import Padding
from torchest.data.stream import Blocks, Cursor, Mark, Pass, State, Transformed
from torchest.data.stream_blocks import EMPTY, Block, FailedElement

_NEAR = 4096  # a resume reads on to a waiting row this far away, and seeks to one that is further


def check_buckets(
    boundaries: Sequence[int], batch_sizes: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The arguments of `bucket_by_sequence_length`, as tuples."""
    for boundary in boundaries:
        check_int("Each of bucket_boundaries", boundary)
    for size in batch_sizes:
        check_int("Each of bucket_batch_sizes", size)
    if list(boundaries) != sorted(set(boundaries)) or len(batch_sizes) != len(boundaries) + 1:
        raise ConfigError(
            f"bucket_boundaries must increase, and bucket_batch_sizes must hold one number more, "
            f"but they are {list(boundaries)} and {list(batch_sizes)}."
        )
    return tuple(map(int, boundaries)), tuple(map(int, batch_sizes))


class _Waiting(NamedTuple):
    """A row in a bucket that is not full yet. It was row `offset` after the state `origin`."""

    number: int
    bucket: int
    origin: State
    offset: int
    row: Block


@dataclass(frozen=True, eq=False)
class Bucketed(Transformed):
    """Batches of rows of similar lengths. Its marks say where the waiting rows came from."""

    length_of: Callable[[Any], Any] = field(repr=False)
    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    padding: Padding | None = field(repr=False)
    pad_to_boundary: bool
    drop_remainder: bool

    runs_user_code = True
    batched = True

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        count, state, saved = mark or (0, None, [])
        buckets: list[list[_Waiting]] = [[] for _ in self.batch_sizes]
        for row in self._read_again(pass_, saved):
            buckets[row.bucket].append(row)
        choose = ElementFn(self._bucket_of, pass_, self.depth)
        for start, block in Cursor(self.before, pass_, state).rest(self.before.stride):
            yield (count, start, _places(buckets)), EMPTY
            block = block.compacted()
            for offset, bucket in enumerate(choose(block, count)):
                if isinstance(bucket, FailedElement):
                    yield None, Block.holding([bucket])
                    continue
                rows = buckets[bucket]
                rows.append(
                    _Waiting(count + offset, bucket, start, offset, block[offset : offset + 1])
                )
                if len(rows) == self.batch_sizes[bucket]:
                    yield None, self._batch(rows)
                    rows.clear()
            count += len(block)
        if not self.drop_remainder:
            yield from ((None, self._batch(rows)) for rows in buckets if rows)

    def _bucket_of(self, row: Any) -> int:
        length = operator.index(self.length_of(row))
        bucket = bisect.bisect_right(self.boundaries, length)
        if self.pad_to_boundary and bucket == len(self.boundaries):
            raise InputError(
                f"A row has the length {length}, but with pad_to_bucket_boundary all must be "
                f"shorter than the last boundary, {self.boundaries[-1]}. Add a larger one."
            )
        return bucket

    def _batch(self, waiting: Sequence[_Waiting]) -> Block:
        rows = Block.concatenate([own.row for own in waiting])
        if self.padding is None:
            return Block.holding([rows])
        length = self.boundaries[waiting[0].bucket] - 1 if self.pad_to_boundary else None
        return Block.holding([self.padding(rows, length)])

    def _read_again(self, pass_: Pass, places: Sequence[Any]) -> list[_Waiting]:
        waiting, cursor, reached = [], None, 0
        for first, origin, rows in places:
            if cursor is None or first - reached > _NEAR:
                cursor, reached = Cursor(self.before, pass_, origin), first
            cursor.skip(first - reached)
            block = cursor.read(rows[-1][0] + 1).compacted()
            reached = first + len(block)
            waiting += [
                _Waiting(first + at, own, origin, at, block[at : at + 1]) for at, own in rows
            ]
        return waiting


def _places(buckets: Sequence[Sequence[_Waiting]]) -> list[Any]:
    """For each block with waiting rows: its first number, its state, their offsets and buckets."""
    waiting = sorted(itertools.chain(*buckets), key=lambda row: row.number)
    places = []
    for first, group in itertools.groupby(waiting, lambda row: row.number - row.offset):
        rows = list(group)
        places.append((first, rows[0].origin, [(row.offset, row.bucket) for row in rows]))
    return places
