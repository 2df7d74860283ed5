"""`Dataset.cache`: reading a pipeline into memory, in the form that is quickest to read again."""

import contextlib
from typing import Any

from torchest.core import nest, seeds
from torchest.core.errors import InputError
from torchest.data.indexed import IndexedPipeline, StoredBatches
from torchest.data.ops.held_elements import HeldElements
from torchest.data.ops.map import Unpacking
from torchest.data.ops.shuffle import ALL
from torchest.data.pipeline import Pipeline
from torchest.data.rows import collate
from torchest.data.source import ReadRequest
from torchest.data.streaming import StreamingPipeline


class _Whole:
    """Hides a row from `collate`."""

    def __init__(self, row: Any) -> None:
        self.row = row


def cached(pipeline: Pipeline, fn: Unpacking | None) -> Pipeline:
    """The elements of `pipeline` in memory. `fn` is given each batch, or all rows as one."""
    if pipeline.batched:
        return StoredBatches.of(_read(pipeline.mapped(fn) if fn else pipeline))
    if fn is not None or not (pipeline.runs_user_code or pipeline.batched is None):
        whole = pipeline.in_batches(ALL, drop_remainder=False)
        return IndexedPipeline.of(next(iter(_read(whole.mapped(fn) if fn else whole)), range(0)))
    hidden = pipeline.mapped(Unpacking(_Whole, "cache")).in_batches(ALL, drop_remainder=False)
    rows = [own.row for batch in _read(hidden) for own in batch]
    if pipeline.batched is False:
        with contextlib.suppress(InputError):
            return IndexedPipeline.of(_plain(collate(rows)) if rows else range(0))
    return StreamingPipeline(HeldElements(rows, pipeline.batched))


def _read(pipeline: Pipeline) -> list[Any]:
    with seeds.preserved():
        return [_plain(batch.value) for batch in pipeline.read(ReadRequest())]


def _plain(batch: Any) -> Any:
    """`batch` with objects in place of flat columns, which would keep the files' bytes alive."""
    return nest.to_tensors(nest.map_leaves(lambda leaf: leaf, batch))
