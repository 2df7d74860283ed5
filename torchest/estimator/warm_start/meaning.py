"""Whether the weights that a warm start loads still mean what they meant in their source."""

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


def check_descriptions(
    model: nn.Module,
    source: TorchestSource,
    targets: Sequence[Target],
    loaded: Collection[Target],
    explained: Collection[Target],
    former_names: Collection[str],
) -> str | None:
    """Refuses weights that a changed vocabulary would give to other words.

    `explained` are the targets with a `VocabInfo` or a former name. Other changes to what is
    loaded may be intended, and the result is a warning about them, if there are any.
    """
    parts = descriptions.described_in(model)
    by_name = {target.names[0]: target for target in targets if target.rows is not None}
    shared = [target for target in targets if target.rows is None]
    as_stored = [target in loaded and target not in explained for target in shared]
    doubtful = []
    for change in descriptions.changes(
        model, source.checkpoint.state("model").get("descriptions", {})
    ):
        layer = parts[change.path]
        if isinstance(layer, LinearModel) and _name(change.path, change.name) in former_names:
            continue
        if not isinstance(layer, FeatureLayer):
            doubtful += [change] * all(as_stored)  # or else the user has dealt with the last layer
        elif (own := _own_rows(layer, change.path, change.name, by_name)) is None:
            doubtful += [change] * all(as_stored)
        elif own in loaded and own not in explained:
            if change.setting == "vocabulary":
                raise _other_words(own, source, change.text)
            doubtful.append(change)
    if not doubtful:
        return None
    return (
        f"The weights from {source.path} were trained for other columns or labels: "
        f"{descriptions.summary(doubtful)}. They are loaded as they are, and need training. "
        "To start "
        "some of them afresh, leave those out with vars_to_warm_start."
    )


def check_vocabularies(
    model: nn.Module,
    source: TorchestSource,
    targets: Sequence[Target],
    infos: Mapping[Target, VocabInfo],
    renames: Mapping[Target, str],
) -> Iterator[str]:
    """Holds each `VocabInfo` and each former name to the vocabularies that are on record.

    A `VocabInfo` that disagrees with them gives a warning, since it may respell words on purpose.
    """
    if not (infos or renames):
        return
    stored = source.checkpoint.state("model").get("descriptions", {})
    by_name = {target.names[0]: target for target in targets if target.rows is not None}
    by_former_name = {
        _name(layer, name): settings
        for path, description in stored.items()
        for layer in (re.sub(r"(^|\.)dense$", "", path), path)
        for name, settings in description.items()
    }
    for path, layer in descriptions.described_in(model).items():
        if not isinstance(layer, FeatureLayer):
            continue
        for name, settings in layer.describe().items():
            if "vocabulary" not in settings or not (own := _own_rows(layer, path, name, by_name)):
                continue
            old = by_former_name.get(renames.get(own, _name(path, name)), {})
            was, now = old.get("vocabulary"), settings["vocabulary"]
            if own in infos:
                yield from _disagreements(own, infos[own], was, now)
            elif own in renames and was not in (None, now):
                text = f"{renames[own]!r} has the vocabulary {was} there and {now} in the model"
                raise _other_words(own, source, text)


def _disagreements(own: Target, info: VocabInfo, was: str | None, now: str) -> Iterator[str]:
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


def _other_words(own: Target, source: TorchestSource, change: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot warm-start {own.names[0]!r} from {source.path}: {change}, so words would get the "
        "weights of other words. Give it a te.VocabInfo in var_name_to_vocab_info, or leave it out "
        "with vars_to_warm_start."
    )


def _name(path: str, column: str) -> str:
    return f"{path}/{column}".removeprefix("/")


def _own_rows(
    layer: FeatureLayer, path: str, column: str, by_name: Mapping[str, Target]
) -> Target | None:
    """The weights of a column. Those of a dense column may be in the `LinearModel` above it."""
    tables = {
        c.name: c.vectors.name for c in layer.columns if isinstance(c, columns.EmbeddingColumn)
    }
    own = by_name.get(_name(path, tables.get(column, column)))
    above, _, attribute = path.rpartition(".")
    if own is None and attribute == "dense":
        return by_name.get(_name(above, column))
    return own


def adopt_input_types(
    model: nn.Module, source: TorchestSource, targets: Sequence[Target], loaded: Collection[Target]
) -> None:
    """Holds the plain keys of each cross whose weights are loaded to their types in `source`."""
    stored = source.checkpoint.state("model").get("input_types", {})
    by_name = {target.names[0]: target for target in targets if target.rows is not None}
    loads_shared = any(target.rows is None for target in loaded)
    for path, layer in descriptions.described_in(model).items():
        if not isinstance(layer, FeatureLayer):
            continue
        for column in layer.columns:
            own = _own_rows(layer, path, column.name, by_name)
            if loads_shared if own is None else own in loaded:
                types = stored.get(path, {})
                layer.adopt_input_types({k: types[k] for k, _ in column.needs() if k in types})


def trimming_warning(model: nn.Module) -> str | None:
    """A warning for weights from TensorFlow, if they can be for text with spaces around it."""
    parts = (
        part
        for layer in model.modules()
        if isinstance(layer, FeatureLayer)
        for column in layer.columns
        for part in column.walk()
    )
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
