"""Warm-starting a dynamic table: from another one, or from a fixed one and its vocabulary."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from torchest.checkpoint.row_links import PIECE_BYTES, IdPart, counts_store
from torchest.checkpoint.row_reader import RowReader
from torchest.core import nest
from torchest.core.errors import CheckpointError, ConfigError
from torchest.core.keyed.id_index import owners
from torchest.core.keyed.keyed_rows import VALUES
from torchest.estimator.warm_start.copying import Copy
from torchest.estimator.warm_start.settings import VocabInfo
from torchest.estimator.warm_start.sources import Stored, TorchestSource, WeightSource
from torchest.estimator.warm_start.targets import Target
from torchest.feature_column.columns import dynamic_ids_of
from torchest.feature_column.feature_layer import FeatureLayer
from torchest.feature_column.feature_types import kind_of
from torchest.feature_column.hashing import fingerprints
from torchest.nn.dynamic.dynamic_embedding import DynamicEmbedding
from torchest.nn.dynamic.dynamic_table import DynamicTable


@dataclass(frozen=True)
class FromDynamic:
    """The rows, counts and ages of the dynamic table `key` in `source`."""

    source: TorchestSource
    key: str

    def __call__(self, table: DynamicTable, number: int, parts: int) -> None:
        stores = {self.key: table.rows, counts_store(self.key): table.counts}
        RowReader(self.source.checkpoint).load(stores, IdPart(number, parts))
        table.after_load(self.source.checkpoint.step)


@dataclass(frozen=True)
class FromFixed:
    """Each of `ids` gets the stored row whose number is in `old_rows`, which ascend."""

    copy: Copy
    ids: np.ndarray
    old_rows: np.ndarray

    def __call__(self, table: DynamicTable, number: int, parts: int) -> None:
        is_own = owners(self.ids, parts) == number
        ids, old_rows = self.ids[is_own], self.old_rows[is_own]
        table.rows.clear()
        table.counts.clear()
        table.rows.touch(rows := table.rows.add(ids), 0)
        total, size = len(self.copy.rows), max(1, 4 * PIECE_BYTES // table.rows.row_bytes)
        for first in range(0, total, size):
            piece = table.weight.new_empty(min(size, total - first), table.weight.shape[1])
            self.copy.fill(piece, first)
            here = slice(*old_rows.searchsorted([first, first + size]))
            table.rows.columns[VALUES].put(
                rows[here], piece[torch.from_numpy(old_rows[here] - first)]
            )
        table.after_load(0)


def start_table(model: nn.Module, target: Target, copy: Copy, vocabulary: VocabInfo | None) -> None:
    """Fills the dynamic table `target`, or leaves that to the parameter servers that hold it."""
    assert isinstance(target.owner, DynamicEmbedding)
    link, (source, stored) = target.owner.link, (copy.source, copy.stored)
    origin: FromDynamic | FromFixed
    if stored.is_dynamic:
        assert isinstance(source, TorchestSource)
        origin = FromDynamic(source, stored.key)
    else:
        assert vocabulary is not None
        origin = FromFixed(copy, *_ids_and_rows(target, vocabulary, _is_text(model, target)))
    if link.is_remote:
        link.table.spec = dataclasses.replace(link.table.spec, origin=origin)
    else:
        origin(link.table, 0, 1)


def plan_table(
    target: Target, source: WeightSource, stored: Stored, vocabulary: VocabInfo | None
) -> Copy:
    """Checks that `stored` can fill `target`, of which at least one is a dynamic table."""
    what = f"Cannot warm-start {target.names[0]!r} from {stored.key!r} in {source.path}"
    if not target.is_dynamic:
        raise CheckpointError(
            f"{what}, which is a dynamic table. Make it dynamic in the model too."
        )
    if stored.shape[1:] != target.shape[1:]:
        raise CheckpointError(
            f"{what}: its rows are {list(target.shape[1:])} in the model, but "
            f"{list(stored.shape[1:])} there. Leave it out with vars_to_warm_start."
        )
    if stored.is_dynamic and vocabulary is not None:
        raise ConfigError(f"{what} by a VocabInfo, since both have their own ids. Remove that.")
    if not stored.is_dynamic and vocabulary is None:
        raise CheckpointError(
            f"{what}: the table is dynamic in the model, and nothing says which id each stored "
            "row belongs to. Give it a te.VocabInfo in var_name_to_vocab_info, with the old "
            "vocabulary as both old_vocab and new_vocab."
        )
    if vocabulary is not None and len(old := vocabulary.read_vocabularies()[0]) > stored.shape[0]:
        raise ConfigError(
            f"{what}: it has {stored.shape[0]} rows, but old_vocab has {len(old)} words."
        )
    return Copy(source, stored, range(stored.shape[0]))


def _is_text(model: nn.Module, target: Target) -> bool:
    """Whether a column of text gives `target` its ids."""
    for path, layer in model.named_modules():
        for column in layer.columns if isinstance(layer, FeatureLayer) else ():
            name = getattr(column, "vectors", column).name
            if (own := dynamic_ids_of(column)) and f"{path}/{name}".lstrip("/") in target.names:
                return kind_of(own.dtype) == "text"
    return False


def _ids_and_rows(
    target: Target, vocabulary: VocabInfo, is_text: bool
) -> tuple[np.ndarray, np.ndarray]:
    old, new = vocabulary.read_vocabularies()
    kept = set(new)
    rows = np.array([row for row, word in enumerate(old) if word in kept], np.int64)
    words = nest.object_array(old)[rows]
    try:
        ids = fingerprints(words).view(np.int64) if is_text else words.astype(np.int64)
    except (ValueError, OverflowError) as error:
        raise ConfigError(
            f"{target.names[0]!r} is keyed by int64, but its vocabulary has other words ({error}). "
            "List the id of each stored row, or give the column the dtype str."
        ) from None
    if len(np.unique(ids)) < len(ids):
        raise ConfigError(f"The vocabulary of {target.names[0]!r} has an id twice. Remove one.")
    return ids, rows
