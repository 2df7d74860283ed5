"""`RowWriter`: adds a link to a chain of `row_links`, in bounded memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from torchest.checkpoint.layout import ROW_SECTIONS, SHARED, Index
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.row_links import (
    IDS,
    LAST_USED,
    PIECE_BYTES,
    REMOVED,
    SECTORS,
    WHOLE,
    IdPart,
    LinkKey,
    Stores,
    link_entries,
    sectors_of,
)
from torchest.checkpoint.writing import Packer, Shard, naming_write_errors
from torchest.core import files, progress
from torchest.core.keyed.keyed_rows import KeyedRows

CheckRows = Callable[[LinkKey, torch.Tensor], None]
_SCANNED_IDS = 2**17


class RowWriter:
    """Saves `stores`, which hold `part` of their tables' ids."""

    def __init__(self, stores: Stores, part: IdPart = WHOLE) -> None:
        self._stores, self._part = stores, part
        self._links: dict[int, Index] = {}

    def go_on_from(self, checkpoint: Checkpoint | None) -> None:
        """Call it when the stores were loaded from `checkpoint`, or with None if from elsewhere."""
        self._links = {}
        for key, entry in link_entries(checkpoint.index.tensors) if checkpoint else ():
            if key.part == self._part and checkpoint is not None:
                named = {
                    own["file"]: checkpoint.index.files[own["file"]] for own in entry["slices"]
                }
                index = Index(named, {key.section: {str(key): entry}})
                self._links.setdefault(key.link, Index()).add(index)
        for store in self._stores.values():
            store.mark_saved()

    def write(self, model_dir: str, check: CheckRows) -> Index:
        """Writes a link, and returns the chain. `check` sees each piece, and may raise."""
        with naming_write_errors(folder := files.join(model_dir, SHARED)):
            files.make_folder(folder)
            present = {f"{SHARED}/{name}" for name in files.list_names(folder)}
            if not all(link.files.keys() <= present for link in self._links.values()):
                self._links = {}  # they are another job's, or their save was never committed
            last = max(self._links, default=0)
            number = last + (self._sectors_to_write() if self._links else SECTORS)
            link = self._write_link(model_dir, range(last, number), check)
            files.sync_folder(folder)
        for store in self._stores.values():
            store.mark_saved()
        self._links = {n: own for n, own in self._links.items() if number - n < SECTORS}
        self._links[number], chain = link, Index()
        for own in self._links.values():
            chain.add(own)
        return chain

    def _sectors_to_write(self) -> int:
        """Twice the share that has changed, so that a chain stays within 2.5 times its table."""
        changed = total = 0
        for store in self._stores.values():
            is_changed, removed = store.changes()
            changed += (int(np.count_nonzero(is_changed)) + len(removed)) * store.row_bytes
            total += len(store) * store.row_bytes
        return min(SECTORS, max(1, math.ceil(2 * SECTORS * changed / max(total, 1))))

    def _write_link(self, model_dir: str, sectors: range, check: CheckRows) -> Index:
        packers = {s: Packer(model_dir, f"{SHARED}/{s}", 2 * PIECE_BYTES) for s in ROW_SECTIONS}
        link = Index()
        for name, store in self._stores.items():
            for column, piece in _pieces(store, sectors):
                check(key := LinkKey(name, self._part, sectors.stop, column), piece.rows)
                entry = packers[key.section].add(str(key), piece)
                link.add(Index({}, {key.section: {str(key): entry}}))
        for packer in packers.values():
            packer.flush()
            link.files.update(packer.files)
        return link


def _pieces(store: KeyedRows, sectors: range) -> Iterator[tuple[str, Shard]]:
    """What a link holds of `store`, by column. There is at least one piece of each."""
    chosen, removed = store.changes()
    is_rewritten = np.isin(np.arange(SECTORS), np.array(sectors) % SECTORS)
    for first in range(0, len(store), _SCANNED_IDS):
        ids = store.ids[first : first + _SCANNED_IDS]
        chosen[first : first + len(ids)] |= is_rewritten[sectors_of(ids)]
    if len(sectors) < SECTORS:
        yield REMOVED, Shard(torch.from_numpy(removed), 0, len(removed))
    total, done = int(np.count_nonzero(chosen)), 0
    span = max(1, PIECE_BYTES // store.row_bytes) * max(1, len(store) // max(1, total))
    for first in range(0, max(1, len(store)), span):
        progress.tick()
        rows = first + chosen[first : first + span].nonzero()[0]
        yield IDS, Shard(torch.from_numpy(store.ids[rows]), done, total)
        yield LAST_USED, Shard(torch.from_numpy(store.last_used[rows]), done, total)
        for column, values in store.columns.items():
            yield column, Shard(values.take(rows), done, total)
        done += len(rows)
