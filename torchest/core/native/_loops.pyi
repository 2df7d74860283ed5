from typing import Protocol, type_check_only

import numpy as np

from torchest.core.native import SpanArrays

# See `Column` in examples.c: name, kind, in feature_lists, size, fixed, default.
_Wanted = tuple[bytes, int, bool, int, bool, bytes | None]
_Found = tuple[bytearray, bytearray, bytearray, bytearray]
# See buckets.c: the strings and the offsets of their rows; keys, buckets, seed, first row.
TextKey = tuple[SpanArrays, np.ndarray | None]
TextBag = tuple[tuple[TextKey, ...], int, int, int]

@type_check_only
class Loops(Protocol):
    """The functions of this module. Their results are arrays of 64-bit integers, or as stated."""

    def gather(self, pieces: tuple[SpanArrays, ...], /) -> bytes: ...
    def record_bounds(self, data: bytes, limit: int, /) -> bytearray: ...
    def count_intact(self, records: SpanArrays, /) -> int: ...
    def parse_examples(
        self, records: SpanArrays, columns: tuple[_Wanted, ...], sequences: bool, /
    ) -> list[_Found] | None: ...
    def fingerprint_text(self, text: SpanArrays, /) -> bytearray: ...
    def fingerprint_integers(self, numbers: object, /) -> bytearray: ...
    def cell_marks(self, text: bytes, delimiter: int, /) -> tuple[bytearray, int]: ...  # int32
    def cell_integers(
        self, text: object, starts: object, stops: object, columns: int, /
    ) -> tuple[bytearray, bytearray]: ...  # int32 and bool
    def bucket_text(
        self, columns: tuple[TextBag, ...], rows: int, padding: int, /
    ) -> tuple[bytearray, bytearray]: ...
    def probe_ids(self, slots: bytearray, held: object, ids: object, /) -> bytearray: ...
    def place_ids(self, slots: bytearray, ids: object, first_row: int, /) -> None: ...
