"""Records that have been read from a file, and are verified and parsed only when they are used."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchest.core import native
from torchest.core.crc import masked_crc32c
from torchest.core.errors import RecordError
from torchest.core.flat import FlatText, gathered
from torchest.core.spans import split
from torchest.data.formats import example
from torchest.data.formats.labels import encode_labels
from torchest.data.formats.reader import FlatColumn, Label, batch_of
from torchest.data.rows import split_rows
from torchest.data.stream_blocks import Part, Piece

CHECKSUM_BYTES = 4


class RecordDecoding:
    """What records turn into: bytes, or, given `features`, parsed examples."""

    def __init__(
        self, features: example.Spec | None, label: Label, classes: Mapping[str, Mapping[Any, int]]
    ) -> None:
        self.features = None if features is None else dict(features)
        self.label, self.classes = label, classes
        self.kind = repr(("records", self.features, label, classes))  # text keeps its hash
        self.pads = example.pads(features or {})


class Records(Part):
    """Some records, of any number of files.

    Args:
        decoding: What they turn into.
        framed: The data of each, with its checksum.
        paths: The file of each.
        offsets: Where each starts in its file.
    """

    def __init__(
        self, decoding: RecordDecoding, framed: FlatText, paths: np.ndarray, offsets: np.ndarray
    ) -> None:
        self.decoding, self.framed, self.paths, self.offsets = decoding, framed, paths, offsets
        self.kind, self.pads = decoding.kind, decoding.pads
        self.row_bytes = int((framed.stops - framed.starts).sum()) // max(len(framed), 1) + 1

    def __len__(self) -> int:
        return len(self.offsets)

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> Part:
        framed = gathered([part.framed[rows] for part, rows in pieces])
        paths = np.concatenate([part.paths[rows] for part, rows in pieces])
        offsets = np.concatenate([part.offsets[rows] for part, rows in pieces])
        index = slice(None) if order is None else order
        return Records(self.decoding, framed[index], paths[index], offsets[index])

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        if (features := self.decoding.features) is None:
            return split(self._verified().to_objects(), bounds)
        columns = self._columns(features)
        by_batch = zip(*(split(column, bounds) for column in columns.values()), strict=True)
        batches = [dict(zip(columns, own, strict=True)) for own in by_batch]
        if self.pads:
            batches = [example.pad_columns(batch, features) for batch in batches]
        return [batch_of(batch, self.decoding.label) for batch in batches]

    def elements(self) -> list[Any]:
        if (features := self.decoding.features) is None:
            return self._verified().to_objects().tolist()
        columns = example.unpadded_columns(self._columns(features), features)
        return split_rows(batch_of(columns, self.decoding.label))

    def check(self) -> None:
        if self.decoding.features is None:
            self._verified()
        else:
            self._columns(self.decoding.features)

    def _columns(self, features: example.Spec) -> dict[str, FlatColumn]:
        columns: dict[str, Any] = example.parse(
            self._verified(), features, None, self._where
        ).features
        for name, ids in self.decoding.classes.items():
            columns[name] = encode_labels(columns[name], ids, self._where)
        return columns

    def _verified(self) -> FlatText:
        """The data of each record."""
        framed = self.framed
        if (row := count_intact(framed)) < len(self):
            raise RecordError(
                f"{self._where(row)}: a record does not match its checksum. The file is corrupt: "
                "copy or write it again."
            )
        return FlatText(framed.data, framed.starts, framed.stops - CHECKSUM_BYTES, bytes)

    def _where(self, row: int) -> str:
        return f"{self.paths[row]}, offset {self.offsets[row]}"


def count_intact(framed: FlatText) -> int:
    """How many records come before the first that does not match its checksum."""
    if loops := native.loops():
        return loops.count_intact(framed.arrays())
    checksum = masked_crc32c()
    for row, record in enumerate(framed.to_objects()):
        if checksum(record[:-CHECKSUM_BYTES]) != int.from_bytes(record[-CHECKSUM_BYTES:], "little"):
            return row
    return len(framed)
