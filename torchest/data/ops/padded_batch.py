"""`Dataset.padded_batch`. Every replica pads the whole batch, so all have rows of one length."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchest.core import flat, nest
from torchest.core.errors import ConfigError, InputError
from torchest.data.memory import as_column
from torchest.data.ops.batch import Batched
from torchest.data.rows import collate
from torchest.data.stream import Blocks, Mark, Pass
from torchest.data.stream_blocks import Block, FailedElement, Values


@dataclass(frozen=True)
class Padding:
    """`padded_shapes` and `padding_values`, each of which has the structure of an element."""

    shapes: Any
    values: Any

    def __call__(self, rows: Block, length: int | None = None) -> Any:
        """The padded batch, or its failure. Axes of no given size get `length`, or the longest."""
        if errors := rows.failures():
            return FailedElement(next(iter(errors.values())))
        part = rows.joined()
        if isinstance(part, Values) or part.pads:
            columns = collate(part.elements(), stack=list)
        else:
            (columns,) = part.batches([0, len(part)])
        try:
            return _pad_nest(columns, self.shapes, self.values, length, "element")
        except InputError as error:
            return FailedElement(error)


@dataclass(frozen=True, eq=False)
class PaddedBatched(Batched):
    """Batches whose rows are padded to one shape."""

    padding: Padding = field(repr=False)

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        for state, rows in self._rows(pass_, mark):
            yield state, Block.holding([self.padding(rows)])


def _pad_nest(columns: Any, shapes: Any, values: Any, length: int | None, path: str) -> Any:
    if not isinstance(columns, (tuple, Mapping)):
        return _pad(columns, shapes, values, length, path)
    items = flat.stored(columns) if isinstance(columns, Mapping) else dict(enumerate(columns))
    own_shapes = _spread("padded_shapes", shapes, items, path, shapes is None)
    is_single = not isinstance(values, (tuple, list, Mapping))
    own_values = _spread("padding_values", values, items, path, is_single)
    padded = {
        key: _pad_nest(item, own_shapes[key], own_values[key], length, f"{path}[{key!r}]")
        for key, item in items.items()
    }
    if isinstance(columns, Mapping):
        return flat.hiding_flat(padded)
    return nest.rebuild_tuple(columns, list(padded.values()))


def _spread(name: str, given: Any, items: Mapping[Any, Any], path: str, to_all: bool) -> Any:
    """What an argument holds for each of `items`."""
    if to_all:
        return dict.fromkeys(items, given)
    own = dict(enumerate(given)) if isinstance(given, (tuple, list)) else given
    if not isinstance(own, Mapping) or own.keys() != items.keys():
        raise ConfigError(
            f"{name} must have the structure of an element, and {path} has the keys {list(items)}, "
            f"but it holds {given!r:.80} there."
        )
    return own


def _pad(column: Any, shape: Any, value: Any, length: int | None, path: str) -> Any:
    """Pads one leaf of a batch, which is stacked already or is a list of rows."""
    if column is None or isinstance(column, (torch.Tensor, np.ndarray, flat.FlatText)):
        if column is None or (len(column.shape) == 1 and not shape):
            return column
        column = flat.to_objects(column)
        items, shapes = column.reshape(-1), np.tile(column.shape[1:], (len(column), 1))
    elif isinstance(column, flat.Ragged):
        items, shapes = flat.to_objects(column.values), column.lengths[:, None]
    elif not shape and not any(nest.leaf_rows(row) is not None for row in column):
        return collate(column)
    else:
        items, shapes = _flattened(column, value, path)
    items = nest.to_tensors(items)
    sizes = _sizes(shapes, shape, length, path)
    is_filled = np.ones((len(shapes), *sizes), bool)
    for axis, size in enumerate(sizes):
        others = [other + 1 for other in range(len(sizes)) if other != axis]
        is_filled &= np.expand_dims(np.arange(size) < shapes[:, axis, None], others)
    padded = _filled(is_filled.shape, items, value, path)
    padded[is_filled] = items
    return padded


def _flattened(rows: Sequence[Any], value: Any, path: str) -> tuple[Any, np.ndarray]:
    """The values of all rows in one axis, and the shape of each row."""
    if all(type(row) is list for row in rows):
        items = list(itertools.chain.from_iterable(rows))
        if set(map(type, items)) <= {int, float, bool, str, bytes}:
            return _typed(items, value), np.array(list(map(len, rows)))[:, None]
    arrays = [row if isinstance(row, (torch.Tensor, np.ndarray)) else _array(row) for row in rows]
    ranks = {array.ndim for array in arrays if array.shape != (0,)} or {1}
    if len(ranks) > 1:
        raise InputError(f"{path} has {min(ranks)} axes in one row and {max(ranks)} in another.")
    rank = ranks.pop()
    shapes = np.array([own.shape if own.ndim == rank else [0] * rank for own in arrays], np.int64)
    filled = [own for own in arrays if 0 not in own.shape] or arrays[:1]
    parts = [nest.to_tensors(own.reshape(-1)) for own in filled]
    if all(isinstance(part, torch.Tensor) for part in parts):
        if len(dtypes := {str(part.dtype) for part in parts}) > 1:
            raise InputError(f"{path} holds {' and '.join(sorted(dtypes))}. Give it one type.")
        return torch.cat(parts), shapes
    items = list(itertools.chain.from_iterable(part.tolist() for part in parts))
    if any(isinstance(item, (list, tuple)) for item in items):
        raise InputError(f"{path} holds lists of unequal lengths within one row. Pad those first.")
    return _typed(items, value), shapes


def _typed(items: list[Any], value: Any) -> Any:
    """Python values as a tensor or an array. If there are none, the padding tells their type."""
    column = as_column(items or [0 if value is None else value])[: len(items)]
    return nest.object_array(column) if isinstance(column, list) else column


def _array(row: Any) -> np.ndarray:
    if isinstance(row, (list, tuple)):
        row = [item.tolist() if hasattr(item, "tolist") else item for item in row]
    return np.array(row, object)


def _sizes(shapes: np.ndarray, shape: Any, length: int | None, path: str) -> list[int]:
    """The size to which each axis is padded."""
    longest = shapes.max(0).astype(np.int64).tolist()
    given = [None] * len(longest) if shape is None else np.array(shape, object, ndmin=1).tolist()
    if len(given) != len(longest):
        raise ConfigError(
            f"padded_shapes gives {path} the shape {given}, but it has {len(longest)} axes. Give a "
            "size or None for each."
        )
    fixed = [length if size in (None, -1) else size for size in given]
    sizes = [most if size is None else size for size, most in zip(fixed, longest, strict=True)]
    if any(most > size for size, most in zip(sizes, longest, strict=True)):
        raise InputError(
            f"{path} has a row of shape {longest}, which cannot be padded to {sizes}. Cut it in a "
            "map, leave it out with a filter, or give a larger size."
        )
    return sizes


def _filled(shape: tuple[int, ...], like: Any, value: Any, path: str) -> Any:
    """An array that holds only the padding value, which must be one that `like` can hold."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(like, torch.Tensor):
        fits = value is None or isinstance(value, (int, float))
        if fits and value and not like.is_floating_point():
            fits = torch.tensor(value).to(like.dtype).item() == value
        if fits:
            return like.new_full(shape, value or 0)
    else:
        empty = b"" if len(like) and isinstance(like[0], bytes) else ""
        if value is None or isinstance(value, (str, bytes)):
            return np.full(shape, value or empty, object)
    kind = like.dtype if isinstance(like, torch.Tensor) else "text"
    raise ConfigError(
        f"{path} holds {kind}, and cannot be padded with {value!r}. Change padding_values."
    )
