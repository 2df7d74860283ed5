"""Turning labels into class ids. Readers do it, so that an error can name the file and line."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchest.core import flat
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, InputError, RecordError, suggest
from torchest.data.formats.reader import Label, RowLocator

Vocabulary = Sequence[Any] | Mapping[Any, int]
Vocabularies = Vocabulary | Mapping[str, Vocabulary]  # by name, if there are several labels


def checked_label(label: str | Sequence[str] | None) -> Label:
    """The `label` argument of a reader, with a list of names as a tuple."""
    if label is None or isinstance(label, str):
        return label
    names = tuple(label) if isinstance(label, (list, tuple)) else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ConfigError(
            f"label must be the name of one column, or a list of distinct names, but is {label!r}."
        )
    return names


def classes_by_label(label: Label, vocabulary: Vocabularies | None) -> dict[str, dict[Any, int]]:
    """The class ids of each label column that has a vocabulary."""
    if vocabulary is None:
        return {}
    if label is None:
        raise ConfigError("label_vocabulary needs label, the name of the column that holds them.")
    if isinstance(label, str):
        return {label: _class_ids("label_vocabulary", vocabulary)}
    if not isinstance(vocabulary, Mapping) or not set(vocabulary) <= set(label):
        raise ConfigError(
            f"label is a list, so label_vocabulary must be a dict from some of {list(label)} to "
            f"their vocabularies, but is {vocabulary!r:.80}."
        )
    return {n: _class_ids(f"label_vocabulary[{n!r}]", own) for n, own in vocabulary.items()}


def _class_ids(option: str, vocabulary: Any) -> dict[Any, int]:
    ids = {}
    if isinstance(vocabulary, Mapping):
        ids = dict(vocabulary)
    elif hasattr(vocabulary, "__len__") and not isinstance(vocabulary, (str, set)):
        ids = {value: number for number, value in enumerate(vocabulary)}
    if not ids or len(ids) != len(vocabulary):
        raise ConfigError(
            f"{option} must be a list of distinct labels, or a dict from label to class id, but "
            f"is {vocabulary!r:.80}."
        )
    for number in ids.values():
        check_int(f"Each class id in {option}", number, 0)
    return ids


def encode_labels(
    labels: np.ndarray | flat.FlatText, ids: Mapping[Any, int], where: RowLocator | None = None
) -> np.ndarray:
    """The id of each of `labels`. With `where`, an unknown one is a `RecordError`."""
    values = flat.to_objects(labels).ravel().tolist()
    try:
        found = np.fromiter(map(ids.__getitem__, values), np.int64, len(values))
        return found.reshape(labels.shape)
    except KeyError as error:
        (unknown,) = error.args
        row = values.index(unknown) * len(labels) // len(values)
        kind, start = (RecordError, f"{where(row)}: the") if where else (InputError, "The")
        raise kind(
            f"{start} label {unknown!r} is not in label_vocabulary. "
            f"{suggest(unknown, map(str, ids))} Correct it, or add it there."
        ) from None
