"""Turning labels into class ids. Readers do it, so that an error can name the file and line."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, InputError, suggest
from torchest.data.formats.reader import RowLocator

Vocabulary = Sequence[Any] | Mapping[Any, int]


def class_ids(label: str | None, vocabulary: Vocabulary | None) -> dict[Any, int] | None:
    """The id of each label in `vocabulary`."""
    if label is not None and not isinstance(label, str):
        raise ConfigError(f"label must be the name of one column, but is {label!r}.")
    if vocabulary is None:
        return None
    if label is None:
        raise ConfigError("label_vocabulary needs label, the name of the column that holds them.")
    if isinstance(vocabulary, Mapping):
        ids = dict(vocabulary)
    else:
        ids = {value: number for number, value in enumerate(vocabulary)}
    if isinstance(vocabulary, (str, set)) or not ids or len(ids) != len(vocabulary):
        raise ConfigError(
            "label_vocabulary must be a list of distinct labels, or a dict from label to class "
            f"id, but is {vocabulary!r:.80}."
        )
    for number in ids.values():
        check_int("Each class id in label_vocabulary", number, 0)
    return ids


def encode_labels(
    labels: np.ndarray, ids: Mapping[Any, int], where: RowLocator | None = None
) -> np.ndarray:
    """The id of each of `labels`."""
    values = labels.ravel().tolist()
    try:
        flat = np.fromiter(map(ids.__getitem__, values), np.int64, labels.size)
        return flat.reshape(labels.shape)
    except KeyError as error:
        (unknown,) = error.args
        row = values.index(unknown) * len(labels) // len(values)
        start = f"{where(row)}: the" if where else "The"
        raise InputError(
            f"{start} label {unknown!r} is not in label_vocabulary. "
            f"{suggest(unknown, map(str, ids))} Correct it, or add it there."
        ) from None
