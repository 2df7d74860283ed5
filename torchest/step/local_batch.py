"""`LocalBatch`: what one replica trains on in one step."""

from typing import Any, NamedTuple

from torchest.data.batches import BatchLayout


class LocalBatch(NamedTuple):
    """This replica's rows of one batch.

    Attributes:
        position: The batch's number in its pass.
        value: The rows, on the replica's device. It may be None when there are none.
        rows: How many they are.
        whole_rows: How many all replicas have together, or None if the user did the sharding.
        layout: Set if the rows were not plain to count.
        checksum: See `Batch.checksum`.
    """

    position: int
    value: Any
    rows: int
    whole_rows: int | None
    layout: BatchLayout | None = None
    checksum: tuple[int, int] | None = None
