"""Replaying the chains of `row_links` into `KeyedRows`, in bounded memory."""

import copy
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import torch

from torchest.checkpoint import codec
from torchest.checkpoint.casting import check_cast
from torchest.checkpoint.layout import ROW_SECTIONS, ROW_SLOTS, Entry
from torchest.checkpoint.row_links import (
    IDS,
    LAST_USED,
    PIECE_BYTES,
    REMOVED,
    WHOLE,
    IdPart,
    LinkKey,
    link_entries,
)
from torchest.checkpoint.snapshot import SavedState
from torchest.core import progress
from torchest.core.keyed.id_index import owners
from torchest.core.keyed.keyed_rows import VALUES, KeyedRows


class RowReader:
    """The dynamic tables of a checkpoint.

    Attributes:
        tables: For each, by the name of its parameter, a tensor that is like it but has no rows.
    """

    def __init__(self, saved: SavedState) -> None:
        self._path = saved.path
        self._entries = dict(link_entries({name: saved.entries(name) for name in ROW_SECTIONS}))
        self._readers = {name: copy.copy(saved) for name in ROW_SECTIONS}  # each caches one file
        self.tables = {
            key.store: _like(entry)
            for key, entry in self._entries.items()
            if key.column == VALUES and len(entry["shape"]) > 1  # counts have one axis
        }

    def num_rows(self, table: str) -> int:
        """How many ids of `table` have a row. It reads only the ids."""
        store = KeyedRows(self.tables[table][:, :0])
        for link in self._links([table], WHOLE):
            self._replay_ids(link, store, WHOLE)
        return len(store)

    def read(self, table: str) -> KeyedRows:
        """The rows of `table`, without the optimizer's slots."""
        self.load({table: (store := KeyedRows(self.tables[table]))})
        return store

    def load(
        self, stores: Mapping[str, KeyedRows], part: IdPart = WHOLE, slots: bool = False
    ) -> None:
        """Gives `stores` their `part` of the ids, in order, from however many parts were saved."""
        links = self._links(stores, part)
        for store in stores.values():
            store.clear()
        for link in links:
            self._replay_ids(link, stores[link.store], part)
        for store in stores.values():
            store.sort_ids()
        newest = {(link.store, link.part): link.link for link in links}
        for key, entry in self._entries.items() if slots else ():
            if key.section == ROW_SLOTS and newest.get((key.store, key.part)) == key.link:
                stores[key.store].set_column(key.column, _like(entry))
        for link in links:
            self._replay_values(link, stores[link.store])

    def _links(self, stores: Collection[str], part: IdPart) -> list[LinkKey]:
        """The ids of each link that may have any of `part`, in the order in which to read them."""
        links = [key for key in self._entries if key.column == IDS and key.store in stores]
        links = [key for key in links if key.part == part or key.part.total != part.total]
        return sorted(links, key=lambda key: (key.part, key.link))

    def _replay_ids(self, link: LinkKey, store: KeyedRows, part: IdPart) -> None:
        for _, ids in self._pieces(link._replace(column=REMOVED), store):
            store.remove((found := store.find(ids))[found >= 0])
        for _, ids in self._pieces(link, store):
            own = ids[owners(ids, part.total) == part.number]
            store.add(own[store.find(own) < 0])

    def _replay_values(self, link: LinkKey, store: KeyedRows) -> None:
        for span, ids in self._pieces(link, store):
            found = store.find(ids)
            rows, places = found[found >= 0], torch.from_numpy((found >= 0).nonzero()[0])
            last_used = self._tensor(link._replace(column=LAST_USED), span)
            store.touch(rows, last_used[places].numpy())
            for name, column in store.columns.items():
                if (key := link._replace(column=name)) in self._entries:
                    values = self._tensor(key, span).index_select(0, places)
                    check_cast(values, column.dtype, f"{link.store!r} in {self._path}")
                    column.put(rows, values)

    def _pieces(self, key: LinkKey, store: KeyedRows) -> Iterator[tuple[range, np.ndarray]]:
        entry, size = self._entries.get(key), max(1, PIECE_BYTES // store.row_bytes)
        total = entry["shape"][0] if entry else 0
        for first in range(0, total, size):
            progress.tick()
            span = range(first, min(total, first + size))
            yield span, self._tensor(key, span).numpy()

    def _tensor(self, key: LinkKey, span: range) -> torch.Tensor:
        return self._readers[key.section].tensor(key.section, str(key), span.start, span.stop)


def _like(entry: Entry) -> torch.Tensor:
    return torch.empty(0, *entry["shape"][1:], dtype=codec.dtype_of(entry["dtype"]))
