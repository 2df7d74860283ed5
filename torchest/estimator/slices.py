"""Evaluating each value of some features apart.

A metric is a sum by the time `model_fn` returns it, so `model_fn` is called again on each slice's
rows. That serves the loss and any user's metric alike.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchest.core import nest
from torchest.core.errors import ConfigTypeError, InputError, ModelFnError, suggest
from torchest.core.estimator_spec import EstimatorSpec
from torchest.estimator.eval_totals import EvalTotals, results_of
from torchest.feature_column.raw import as_column, as_objects, read_cells

SLICES, ROWS = "slices", "rows"
MAX_SLICES = 1000

SliceBy = str | Sequence[str] | None
_Key = tuple[str, Any]  # a feature and one of its values


def feature_names(slice_by: SliceBy) -> tuple[str, ...]:
    """`slice_by` as distinct names."""
    names = [slice_by] if isinstance(slice_by, str) else slice_by or ()
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ConfigTypeError(f"slice_by must be a list of feature names, but is {slice_by!r}.")
    return tuple(dict.fromkeys(names))


class SliceTotals:
    """One replica's statistics for each value of the features `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.totals: dict[_Key, EvalTotals] = {}
        self.rows = collections.Counter[_Key]()

    def add(
        self,
        evaluate: Callable[[Any, Any], EstimatorSpec],
        features: Any,
        labels: Any,
        place: tuple[int, ...],
    ) -> None:
        """Adds a micro-batch, which is at `place` in the input."""
        found = {
            (name, v): rows for name in self.names for v, rows in _rows_by_value(features, name)
        }
        _check_count([*self.totals.keys() | found.keys()])
        for key, rows in found.items():
            spec = evaluate(nest.take_rows(features, rows), nest.take_rows(labels, rows))
            if taken := {SLICES, ROWS} & spec.eval_metric_ops.keys():
                raise ModelFnError(
                    f"slice_by reports {taken.pop()!r}. Give the metric another name."
                )
            self.totals.setdefault(key, EvalTotals()).add(spec, len(rows), place)
            self.rows[key] += len(rows)


def slice_results(replicas: Sequence[SliceTotals]) -> dict[str, dict[Any, dict[str, Any]]]:
    """The rows, metrics and loss of all replicas, by feature and then by value, in order."""
    keys = {key for own in replicas for key in own.totals}
    _check_count([*keys])
    results: dict[str, dict[Any, dict[str, Any]]] = {name: {} for name in replicas[0].names}
    for key in sorted(keys, key=lambda key: (key[1] is None, isinstance(key[1], str), key[1])):
        rows = sum(own.rows[key] for own in replicas)
        metrics = results_of([own.totals[key] for own in replicas if key in own.totals])
        results[key[0]][key[1]] = {ROWS: rows, **metrics}
    return results


def _rows_by_value(features: Any, name: str) -> Iterator[tuple[Any, np.ndarray]]:
    """A row with a list is in the slice of each of its values, and one with no value in None's."""
    if not isinstance(features, Mapping):
        raise InputError(f"slice_by needs features that are a dict, with the key {name!r}.")
    if name not in features:
        shown = [str(key) for key in features if not str(key).startswith("encoded/")]
        raise InputError(f"slice_by has {name!r}, which the batch lacks. {suggest(name, shown)}")
    cells = read_cells(column := as_column(features[name]), f"Feature {name!r}")
    values, by_value = as_objects(cells.values), collections.defaultdict(list)
    for row, (own, present) in enumerate(zip(values.tolist(), cells.present.tolist(), strict=True)):
        given = {v for v, is_there in zip(own, present, strict=True) if is_there and v == v != ""}
        for value in given or [None]:
            by_value[value].append(row)
    dtype = str(getattr(column, "dtype", "")).removeprefix("torch.")
    return ((_as_written(value, dtype), np.array(rows)) for value, rows in by_value.items())


def _as_written(value: Any, dtype: str) -> Any:
    """Undoes the widening of a cell, so that the slice of a float32 0.1 is under the key 0.1."""
    if value is not None and dtype in ("float16", "float32"):
        return float(str(np.dtype(dtype).type(value)))
    return bool(value) if dtype == "bool" else value


def _check_count(keys: list[_Key]) -> None:
    if len(keys) > MAX_SLICES:
        ((name, count),) = collections.Counter(name for name, _ in keys).most_common(1)
        raise InputError(
            f"slice_by gives more than {MAX_SLICES} slices, of which {name!r} has {count} so far. "
            "Slice by a feature with fewer values, such as one that puts these into groups."
        )
