"""The pipeline of a `Dataset` that reads files as it goes."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchest.core import seeds
from torchest.core.errors import InputError
from torchest.data import streams
from torchest.data.formats.reader import FormatReader
from torchest.data.pipeline import Pipeline
from torchest.data.scan import Scan, SeekIndex
from torchest.data.source import ReadRequest
from torchest.data.stages import Arrangement, Batching, Repeat, Select, Shuffle


@dataclass(frozen=True, eq=False)
class StreamingPipeline(Pipeline):
    """The rows of a reader's files, arranged by `stages`."""

    reader: FormatReader
    landmarks: SeekIndex
    stages: tuple[Arrangement, ...] = ()

    @classmethod
    def of(cls, reader: FormatReader) -> "StreamingPipeline":
        """The rows that `reader` finds, in order."""
        return cls(reader, SeekIndex(reader))

    @property
    def endless(self) -> bool:  # type: ignore[override]
        for stage in reversed(self.stages):
            if stage == Repeat(None):
                return True
            if stage == Repeat(0) or (isinstance(stage, Select) and stage.limit is not None):
                return False
        return False

    @property
    def batched(self) -> bool:
        return self._batch_size is not None

    @property
    def _batch_size(self) -> int | None:
        return next((stage.size for stage in self.stages if isinstance(stage, Batching)), None)

    def state(self, position: int) -> Any:
        return self.landmarks.save()

    def fingerprint(self) -> Any:
        sizes = [file.size for file in self.reader.files]
        return {"files": len(sizes), "bytes": sum(sizes), "batch_size": self._batch_size}

    def identity(self) -> str:
        """A short checksum of the files' names, sizes and a sample of their content."""
        return self.reader.identity

    def _arranged(self, stage: Arrangement) -> "StreamingPipeline":
        if isinstance(stage, Shuffle) and stage.buffer_size is None:
            raise InputError(
                "A dataset that is read from files cannot be shuffled whole. Give shuffle() a "
                "buffer_size, such as 100_000, or call cache() first if it fits in memory."
            )
        return dataclasses.replace(self, stages=(*self.stages, stage))

    def _choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        self.landmarks.restore(request.state)
        stream, batched = self._open(self.stages, request, lap=0), self.batched
        for position in request.positions:
            block = stream.read(position, position + 1)
            if not len(block):
                return
            yield position, block[0] if batched else block

    def _gather(self, rows: np.ndarray) -> Any:
        return self.reader.as_batch(rows)

    def _open(
        self, stages: Sequence[Arrangement], request: ReadRequest, lap: int
    ) -> streams.Stream:
        files = len(self.reader.files)
        if not stages:
            return Scan(self.reader, self.landmarks, range(files))
        *earlier, stage = stages
        if isinstance(stage, Repeat):
            return streams.Repeated(
                lambda number: self._open(earlier, request, seeds.derive(lap, number)), stage.count
            )
        before = self._open(earlier, request, lap)
        if isinstance(stage, Select):
            return streams.Selected(before, stage)
        if isinstance(stage, Batching):
            return streams.Batched(before, stage)
        assert stage.buffer_size is not None
        key = seeds.derive(stage.key(request, lap), len(earlier))
        if not earlier:  # then no stage relies on the order of the files
            order = streams.permutation(files, key, "files").tolist()
            before = Scan(self.reader, self.landmarks, order)
        return streams.Shuffled(before, stage.buffer_size, key)
