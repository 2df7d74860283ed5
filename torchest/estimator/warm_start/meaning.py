"""Checking that warm-started weights belong to the same words and columns as in their source."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import nn

from torchest.core.errors import CheckpointError, listing
from torchest.estimator.warm_start.settings import VocabInfo
from torchest.estimator.warm_start.sources import TorchestSource
from torchest.estimator.warm_start.targets import Target
from torchest.feature_column import columns
from torchest.feature_column.description import summarize
from torchest.feature_column.feature_layer import FeatureLayer
from torchest.feature_column.feature_types import kind_of
from torchest.feature_column.layers import LinearModel
from torchest.nn import descriptions


class SourceComparison:
    """Compares the feature columns and labels of `model` with those recorded in `source`."""

    def __init__(self, model: nn.Module, source: TorchestSource, targets: Sequence[Target]) -> None:
        self._model, self._path = model, source.path
        self._saved = source.checkpoint.state("model")
        self._stored = self._saved.get("descriptions", {})
        self._parts = descriptions.described_in(model)
        self._layers = {k: v for k, v in self._parts.items() if isinstance(v, FeatureLayer)}
        self._by_name = {target.names[0]: target for target in targets if target.rows is not None}
        self._shared = [target for target in targets if target.rows is None]

    def check_descriptions(
        self, as_is: Collection[Target], old_names: Collection[str]
    ) -> str | None:
        """Refuses weights that a changed vocabulary would assign to other words.

        `as_is` are the targets that are loaded with no `VocabInfo` and no rename. Other changes to
        them may be intended, so the result is a warning about those, if there are any.
        """
        # If a shared weight is skipped or remapped, the user has already handled the change.
        shared_as_is = all(target in as_is for target in self._shared)
        doubtful = []
        for change in descriptions.changes(self._model, self._stored):
            path, column = change.path, change.name
            if isinstance(self._parts[path], LinearModel) and _name(path, column) in old_names:
                continue
            if path not in self._layers or (own := self._own_rows(path, column)) is None:
                doubtful += [change] if shared_as_is else []
            elif own in as_is:
                if change.setting == "vocabulary":
                    raise _other_words(own, self._path, change.text)
                doubtful.append(change)
        if not doubtful:
            return None
        return (
            f"The weights from {self._path} were trained for other columns or labels: "
            f"{descriptions.summary(doubtful)}. They are loaded as they are, and need training. "
            "To start some of them afresh, leave those out with vars_to_warm_start."
        )

    def check_vocabularies(
        self, infos: Mapping[Target, VocabInfo], renames: Mapping[Target, str]
    ) -> Iterator[str]:
        """Checks each `VocabInfo` and each rename against the recorded vocabularies.

        A `VocabInfo` that disagrees only yields a warning, since it may respell words on purpose.
        """
        if not (infos or renames):
            return
        by_old_name = {
            _name(layer, name): settings
            for path, description in self._stored.items()
            for layer in (re.sub(r"(^|\.)dense$", "", path), path)
            for name, settings in description.items()
        }
        for path, layer in self._layers.items():
            for name, settings in layer.describe().items():
                own = self._own_rows(path, name)
                if own is None or not ("vocabulary" in settings or own.is_dynamic):
                    continue
                old = by_old_name.get(renames.get(own, _name(path, name)), {})
                was, now = old.get("vocabulary"), settings.get("vocabulary")
                if own in infos:
                    yield from _disagreements(own, infos[own], was, now)
                elif own in renames and was not in (None, now):
                    text = f"{renames[own]!r} has the vocabulary {was} there and {now} in the model"
                    raise _other_words(own, self._path, text)

    def adopt_input_types(self, loaded: Collection[Target]) -> None:
        """Makes each loaded cross hash its raw features with the types that the source saw."""
        loads_shared = any(target.rows is None for target in loaded)
        for path, layer in self._layers.items():
            types = self._saved.get("input_types", {}).get(path, {})
            for column in layer.columns:
                own = self._own_rows(path, column.name)
                if loads_shared if own is None else own in loaded:
                    layer.adopt_input_types({k: types[k] for k, _ in column.needs() if k in types})

    def _own_rows(self, path: str, column: str) -> Target | None:
        """The weights of a column. A dense column's may be in the parent `LinearModel`."""
        embedded = (c for c in self._layers[path].columns if isinstance(c, columns.EmbeddingColumn))
        tables = {c.name: c.vectors.name for c in embedded}
        own = self._by_name.get(_name(path, tables.get(column, column)))
        parent, _, attribute = path.rpartition(".")
        if own is None and attribute == "dense":
            return self._by_name.get(_name(parent, column))
        return own


def _disagreements(own: Target, info: VocabInfo, was: str | None, now: str | None) -> Iterator[str]:
    sides = ("old_vocab", "the checkpoint", was), ("new_vocab", "the model", now)
    for (side, holder, recorded), words in zip(sides, info.read_vocabularies(), strict=True):
        if recorded is None or recorded == summarize(words):
            continue
        with contextlib.suppress(ValueError):
            if recorded == summarize(list(map(int, words))):
                continue
        yield (
            f"The {side} of {own.names[0]!r} is {summarize(words)}, but {holder} has the "
            f"vocabulary {recorded}. Unless that is intended, words get the weights of other "
            "words. Check that the file has not been replaced since."
        )


def _other_words(own: Target, path: str, change: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot warm-start {own.names[0]!r} from {path}: {change}, so words would get the "
        "weights of other words. Give it a te.VocabInfo in var_name_to_vocab_info, or leave it out "
        "with vars_to_warm_start."
    )


def _name(path: str, column: str) -> str:
    return f"{path}/{column}".removeprefix("/")


def trimming_warning(model: nn.Module) -> str | None:
    """Warns of text columns where TensorFlow kept surrounding spaces and torchest trims them."""
    layers = (layer for layer in model.modules() if isinstance(layer, FeatureLayer))
    parts = (part for layer in layers for column in layer.columns for part in column.walk())
    if not (keys := sorted({key for part in parts for key in _keys_that_keep_spaces(part)})):
        return None
    return (
        f"These weights are from TensorFlow, which keeps the spaces around a cell's text, and "
        f"torchest's readers trim them. If the values of {listing(map(repr, keys))} have such "
        "spaces in your files, read them with trim=False, or they will get other weights."
    )


def _keys_that_keep_spaces(column: columns.FeatureColumn) -> list[str]:
    if isinstance(column, columns.CrossedColumn):
        return [key for key in column.keys if isinstance(key, str)]
    if isinstance(column, columns.HashedColumn) and kind_of(column.dtype) == "text":
        return [column.key]
    if isinstance(column, columns.VocabularyColumn) and kind_of(column.dtype) == "text":
        spaced = any(word != str(word).strip() for word in column.vocabulary)
        return [column.key] if spaced or column.num_oov_buckets else []
    return []
