"""How a checkpoint holds `KeyedRows`: as a chain of links, of which each save adds one.

A link has the rows that changed since the one before, and the ids that were removed. It also
rewrites some of the table's 32 sectors, taking them in turn. Once later links have rewritten all
sectors, a link is no longer needed. So no save but the first has to write the whole table, and a
chain has at most 32 links. A link's number is how many sectors have been written up to it.

Each process that holds a part of the ids has a chain of its own. A tensor is named
`<store>/<part>-of-<parts>/<link>/<column>`.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from torchest.checkpoint.layout import ROW_IDS, ROW_SECTIONS, ROW_SLOTS, ROW_VALUES, Entry
from torchest.core.keyed.id_index import scramble
from torchest.core.keyed.keyed_rows import VALUES, KeyedRows

SECTORS = 32
IDS, LAST_USED, REMOVED = "ids", "last_used", "removed"
PIECE_BYTES = 2**22  # rows are written and read in pieces of about this size

Stores = Mapping[str, KeyedRows]


class IdPart(NamedTuple):
    """Which of the ids a process holds: those whose `owners` among `total` is `number`."""

    number: int = 0
    total: int = 1


WHOLE = IdPart()


class LinkKey(NamedTuple):
    """The name of one tensor of a link."""

    store: str
    part: IdPart
    link: int
    column: str

    @classmethod
    def parse(cls, name: str) -> "LinkKey":
        """The reverse of `str`."""
        store, part, link, column = name.rsplit("/", 3)
        return cls(store, IdPart(*map(int, part.split("-of-"))), int(link), column)

    def __str__(self) -> str:
        return f"{self.store}/{self.part.number}-of-{self.part.total}/{self.link}/{self.column}"

    @property
    def section(self) -> str:
        """The section that holds it."""
        if self.column in (IDS, LAST_USED, REMOVED):
            return ROW_IDS
        return ROW_VALUES if self.column == VALUES else ROW_SLOTS


def link_entries(sections: Mapping[str, Mapping[str, Entry]]) -> Iterator[tuple[LinkKey, Entry]]:
    """The tensors of all links among `sections`."""
    for section in ROW_SECTIONS:
        yield from ((LinkKey.parse(name), e) for name, e in sections.get(section, {}).items())


def counts_store(table: str) -> str:
    """The name of the store that has the counts of the table whose parameter is `table`."""
    return f"{table.removesuffix('weight')}counts"


def sectors_of(ids: np.ndarray) -> np.ndarray:
    """The sector of each id."""
    return (scramble(ids) >> 16).astype(np.uint8) % SECTORS


def as_sections(stores: Stores) -> dict[str, dict[str, torch.Tensor]]:
    """`stores` as one link of their live tensors."""
    sections: dict[str, dict[str, torch.Tensor]] = {}
    for name, store in stores.items():
        tensors = {IDS: torch.from_numpy(store.ids), LAST_USED: torch.from_numpy(store.last_used)}
        tensors |= {column: values.tensor() for column, values in store.columns.items()}
        for column, tensor in tensors.items():
            key = LinkKey(name, WHOLE, SECTORS, column)
            sections.setdefault(key.section, {})[str(key)] = tensor
    return sections
