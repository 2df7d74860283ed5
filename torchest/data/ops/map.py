"""`Dataset.map`, and calling the user's functions on elements.

A map acts on each element alone, so it commutes with shuffling, selecting and batching. A pipeline
therefore keeps its maps for last, where they see no row that is skipped or that another replica
takes. Only an operation that looks at the elements makes them run within the stream.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchest.core import nest
from torchest.core.errors import ConfigTypeError
from torchest.data.rows import RowLoader, call_user, collate, copied
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, State, Transformed
from torchest.data.stream_blocks import Block, FailedElement


class Unpacking:
    """A user's function of an element. A tuple is unpacked if it takes several arguments."""

    def __init__(self, fn: Callable[..., Any], operation: str) -> None:
        if not callable(fn):
            raise ConfigTypeError(f"{operation} takes a function, but was given {fn!r}.")
        self._fn, self._unpacks = fn, _takes_several(fn)

    def __call__(self, element: Any) -> Any:
        arguments = element if self._unpacks and type(element) is tuple else (element,)
        return call_user(self._fn, *arguments)


def _takes_several(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        return False
    kinds = [parameter.kind for parameter in inspect.signature(fn).parameters.values()]
    return kinds[0] is inspect.Parameter.VAR_POSITIONAL or (
        kinds[1:2] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    )


@dataclass(frozen=True)
class Maps:
    """The maps that are still to be applied.

    Attributes:
        of_rows: Those that were given before `batch`.
        of_batches: Those that were given after it.
        parallel: The most calls at once that any of them has asked for.
    """

    of_rows: tuple[Unpacking, ...] = ()
    of_batches: tuple[Unpacking, ...] = ()
    parallel: int = 1

    def __bool__(self) -> bool:
        return bool(self.of_rows or self.of_batches)

    def then(self, fn: Unpacking, parallel: int, batched: bool | None) -> "Maps":
        """These maps and one more."""
        parallel = max(parallel, self.parallel)
        if batched:
            return Maps(self.of_rows, (*self.of_batches, fn), parallel)
        return Maps((*self.of_rows, fn), self.of_batches, parallel)

    def map_row(self, row: Any) -> Any:
        """Applies the maps of rows."""
        for fn in self.of_rows:
            row = fn(row)
        return row

    def map_batch(self, batch: Any) -> Any:
        """Applies the maps of batches."""
        for fn in self.of_batches:
            batch = nest.as_batch(fn(batch))
        return batch


class ElementFn:
    """Calls `fn` on the elements of a stream, with randomness that depends on their numbers alone.

    Args:
        fn: Is given a copy of each element.
        pass_: The pass.
        depth: That of the operation.
        threads: How many calls may run at once.
        decode: Turns a block that stands for a batch into what `fn` takes.
    """

    def __init__(
        self,
        fn: Callable[[Any], Any],
        pass_: Pass,
        depth: int,
        threads: int = 1,
        decode: Callable[[Block], Any] = Block.batch,
    ) -> None:
        self._fn, self._call, self._seed = fn, pass_.call, pass_.key(depth, "element")
        self._loader, self._decode = RowLoader(threads), decode

    def __call__(self, block: Block, first: int) -> list[Any]:
        """The result or the `FailedElement` of each element of `block`, numbered from `first`."""
        items = [self._decoded(item) if isinstance(item, Block) else item for item in block.items()]
        return self._call(lambda: self._loader.load(self._apply, items, self._seed, first))

    def _decoded(self, rows: Block) -> Any:
        errors = rows.failures()
        return FailedElement(next(iter(errors.values()))) if errors else self._decode(rows)

    def _apply(self, item: Any) -> Any:
        if isinstance(item, FailedElement):
            return item
        try:
            return self._fn(copied(item))
        except Exception as error:
            return FailedElement(error)


@dataclass(frozen=True, eq=False)
class Mapped(Transformed):
    """A stream with its maps applied, because a later operation looks at the elements."""

    maps: Maps = field(repr=False)

    runs_user_code = is_elementwise = True

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return {}

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        count, state = mark or (0, None)
        maps, decode = self.maps, Block.batch
        apply: Callable[[Any], Any] = maps.map_batch if self.batched else maps.map_row
        if self.batched and maps.of_rows:
            apply, decode = self._map_rows_and_batch, Block.elements
        fn = ElementFn(apply, pass_, self.depth, maps.parallel, decode)
        stride = self.stride if maps.parallel == 1 else max(self.stride, 2 * maps.parallel)
        for start, block in Cursor(self.before, pass_, state).rest(stride):
            yield (count, start), Block.holding(fn(block, count))
            count += len(block)

    def cardinality(self, count_files: bool = False) -> Cardinality:
        return self.before.cardinality(count_files)

    def state_at(self, pass_: Pass, position: int) -> State:
        return 0, (position, self.before.state_at(pass_, position))

    def _map_rows_and_batch(self, rows: Sequence[Any]) -> Any:
        return self.maps.map_batch(collate([self.maps.map_row(row) for row in rows]))
