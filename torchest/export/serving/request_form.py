"""Sizing a request before anything is allocated for it, and telling which others are like it."""

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core.errors import InputError
from torchest.data.features import FixedLenSequenceFeature
from torchest.export.model import ExportedModel, columns_of, raw_features
from torchest.export.serving.admission import check_values
from torchest.export.signature import EXAMPLES, Input
from torchest.export.uneven_rows import shape_of
from torchest.feature_column.columns import CrossedColumn
from torchest.feature_column.raw import ROW_TYPES, as_list
from torchest.feature_column.sequence_columns import is_sequence

_ROW_TYPES = frozenset(ROW_TYPES)


class SizedRequest(NamedTuple):
    """A request's features by name.

    Attributes:
        form: Requests with equal forms are read and padded together just as they are alone. It is
            None for one that must run alone.
    """

    features: Mapping[str, Any]
    rows: int
    values: int
    form: Hashable


class RequestSizer:
    """Sizes the requests for one signature."""

    def __init__(self, model: ExportedModel) -> None:
        self._model, signature, columns = model, model.signature, columns_of(model)
        self._crosses = [
            [key if isinstance(key, str) else next(iter(key.needs()))[0] for key in column.keys]
            for column in columns
            if isinstance(column, CrossedColumn)
        ]
        # A model sees how far its sequences are padded. Other columns hide their padding.
        self._sequences = {k for own in columns if is_sequence(own) for k, _ in own.needs()}
        self._answered = sum(_known(output.shape) for output in signature.outputs.values())
        self._inputs = [(name, spec, _known(spec.shape)) for name, spec in signature.inputs.items()]
        parsed = (signature.parse_spec or {}).values()
        self._parser_pads = any(isinstance(own, FixedLenSequenceFeature) for own in parsed)

    def measure(self, given: Any, limit: int) -> SizedRequest:
        """Sizes what a caller gave, and refuses it if it comes to more than `limit` values."""
        if self._model.signature.parse_spec:
            self._check_records(given.get(EXAMPLES) if isinstance(given, dict) else given, limit)
        raw = raw_features(self._model, given)
        features, forms, widths, counts = {}, list[Hashable](), {}, set()
        for name, spec, width in self._inputs:
            widths[name] = width
            if name not in raw:
                forms.append(name)
                continue
            features[name] = column = raw[name]
            if type(column) is list and len(column) == 1 and type(column[0]) not in _ROW_TYPES:
                counts.add(1)  # one plain value is the usual case, and this is its short cut
                forms.append((list, frozenset(map(type, column))))
                continue
            if type(column) is torch.Tensor:
                features[name] = column = column.numpy()
            if not _has_rows(column):
                raise InputError(
                    f"Feature {name!r} must be a list or an array of rows, but is {column!r:.40}."
                )
            counts.add(len(column))
            form, widths[name] = _form(column, spec, name in self._sequences)
            forms.append(form)
        if not features:  # the rows are those of whatever was sent
            features = dict(raw)
            counts = {len(own) for own in raw.values() if _has_rows(own)}
            forms.append(None)
        rows = max(counts, default=0)
        crossed = sum(math.prod([widths[key] for key in keys]) for keys in self._crosses)
        values = rows * (sum(widths.values()) + crossed + self._answered)
        check_values(values, limit)
        is_plain = rows and len(counts) == 1 and None not in forms
        return SizedRequest(features, rows, values, tuple(forms) if is_plain else None)

    def _check_records(self, records: Any, limit: int) -> None:
        """The parser fills in defaults, and may pad. No value takes less than a byte."""
        if isinstance(records, list):
            each = sum(width for _, _, width in self._inputs)
            if self._parser_pads:
                each += max((len(r) for r in records if isinstance(r, str | bytes)), default=0)
            check_values(len(records) * each, limit)


def _has_rows(column: Any) -> bool:
    return type(column) in _ROW_TYPES and getattr(column, "ndim", 1) > 0


def _known(shape: tuple[int | None, ...]) -> int:
    return math.prod(size or 1 for size in shape)


def _form(column: Any, spec: Input, is_steps: bool) -> tuple[Any, int]:
    """All that the reading of a row takes from the other rows, and the width of a padded row."""
    if type(column) is np.ndarray and (column.ndim > 1 or column.dtype != object):
        return (column.dtype.str, column.shape[1:]), max(math.prod(column.shape[1:]), 1)
    if (types := frozenset(map(type, column))).isdisjoint(_ROW_TYPES):
        return (type(column), types), _known(spec.shape)
    levels: set[tuple[int, type]] = set()
    sizes = [_size(row, levels) for row in column]
    form: tuple[Any, ...] = (type(column), frozenset(levels))
    if spec.ragged:
        steps = max(len(row) for row in column if type(row) in _ROW_TYPES)
        return (*form, is_steps and (steps, max(sizes))), max(sizes)
    shapes = set(map(shape_of, column))
    width = max(_known(spec.shape), -(-sum(sizes) // len(sizes)))
    return (*form, *shapes) if len(shapes) == 1 else None, width


def _size(row: Any, levels: set[tuple[int, type]]) -> int:
    """The most items at any depth of `row`. Each depth's types are added to `levels`."""
    items, depth, size = [row], 0, 1
    while items:
        types = set(map(type, items))
        levels.update((depth, kind) for kind in types)
        if types.isdisjoint(_ROW_TYPES):
            break
        rows = (
            own if type(own) is list else as_list(own) for own in items if type(own) in _ROW_TYPES
        )
        items = list(itertools.chain.from_iterable(rows))
        depth, size = depth + 1, max(size, len(items))
    return size
