"""Random chains of stages, and a model of them made of plain lists."""

import functools
import itertools
from collections import Counter

import torch
from hypothesis import strategies as st

from torchest.data import Dataset
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.storage import File
from torchest.data.ops.scan import Scan
from torchest.data.source import Partition, ReadRequest
from torchest.data.stream_blocks import Stacked
from torchest.data.streaming import StreamingPipeline

HORIZON = 25  # the elements that are compared of an endless dataset
_ENDLESS = 1500  # enough of one to leave the model that many after any chain

_counts = st.integers(0, 12)
_orderly = st.one_of(
    st.tuples(st.just("repeat"), st.sampled_from([0, 1, 2, 3, 3, None, None])),
    st.tuples(st.just("take"), _counts),
    st.tuples(st.just("skip"), st.integers(0, 5)),
    st.integers(1, 3).flatmap(
        lambda n: st.tuples(st.just("shard"), st.just(n), st.integers(0, n - 1))
    ),
    st.tuples(st.just("map"), st.integers(1, 3)),
)
_shuffle = st.tuples(st.just("shuffle"), st.integers(1, 9), st.none() | st.just(5), st.booleans())
_batch = st.tuples(st.just("batch"), st.integers(1, 4), st.booleans())


class Numbers(FormatReader):
    """Files of consecutive ids, in chunks of three. It notes those that it passes and loads."""

    def __init__(self, sizes):
        super().__init__([File(str(at), size, "") for at, size in enumerate(sizes)], None)
        self.passed, self.loaded = [], []

    def chunks(self, file, mark):
        first = sum(other.size for other in self.files[: int(file.path)])
        for row in range(mark.row, file.size, 3):
            ids = range(first + row, first + min(row + 3, file.size))
            self.passed.append(ids[0])
            yield Chunk(FilePosition(row), len(ids), functools.partial(self.load, ids))

    def load(self, ids, start, stop):
        self.loaded.append(ids[0])
        return Stacked({"id": torch.tensor(ids[start:stop])})


def stream(reader, cycle_length=1):
    return Dataset(StreamingPipeline(Scan(reader, range(len(reader.files)), cycle_length)))


def chains(*, shuffled: bool):
    """Chains with one `batch` somewhere in them."""
    some = st.lists(_orderly | _shuffle if shuffled else _orderly, max_size=3)
    strides = lambda chain: sum(stage[0] == "shard" for stage in chain) <= 2  # noqa: E731
    return st.tuples(some, _batch, some).map(lambda p: [*p[0], p[1], *p[2]]).filter(strides)


def build(dataset, chain):
    """`dataset`, whose rows are `{"id": n}`, followed by `chain`."""
    for name, *arguments in chain:
        if name == "map":
            dataset = dataset.map(_adding(1000 * arguments[0]))
        else:
            dataset = getattr(dataset, name)(*arguments)
    return dataset


def _adding(amount):
    return lambda element: {"id": element["id"] + amount}


def model(size, chain):
    """The first batches of `chain` over `size` rows, were its shuffles to change nothing."""
    elements = list(range(size))
    for name, first, *rest in chain:
        if name == "repeat":
            laps = -(-_ENDLESS // max(len(elements), 1)) if first is None else first
            elements = elements * laps
        elif name == "take":
            elements = elements[:first]
        elif name == "skip":
            elements = elements[first:]
        elif name == "shard":
            elements = elements[rest[0] :: first]
        elif name == "map":
            elements = [_plus(element, 1000 * first) for element in elements]
        elif name == "batch":
            elements = [elements[at : at + first] for at in range(0, len(elements), first)]
            elements = [batch for batch in elements if len(batch) == first or not rest[0]]
    return elements[:HORIZON]


def _plus(element, amount):
    return [row + amount for row in element] if isinstance(element, list) else element + amount


def read(dataset, positions=range(HORIZON), **request):
    """The ids in each of the requested batches."""
    batches = dataset.pipeline.read(ReadRequest(positions=iter(positions), **request))
    return [[] if batch.value is None else batch.value["id"].tolist() for batch in batches]


def check_any_reading_agrees(make, random):
    """However a pass is read, each position holds the same rows. `make` gives a new dataset."""
    request = {"seed": random.randrange(9), "epoch": random.randrange(3)}
    used = make()
    whole = read(used, **request)
    for start in range(len(whole) + 1):
        stop = min(start + 2, HORIZON)
        assert read(make(), range(start, stop), **request) == whole[start:stop]
    assert read(make(), range(1, HORIZON, 3), **request) == whole[1::3]
    if len(whole) < HORIZON:
        assert read(make(), [len(whole) + 3, 0], **request) == []

    wandering = random.choices(range(len(whole)), k=8) if whole else []
    state = used.pipeline.state(0)
    assert read(make(), wandering, state=state, **request) == [whole[at] for at in wandering]

    for total in (2, 3, 5):
        parts = [read(used, part=Partition(number, total), **request) for number in range(total)]
        assert [list(itertools.chain(*slices)) for slices in zip(*parts, strict=True)] == whole


def check_shuffles_lose_nothing(dataset, size, chain):
    """Where no stage selects, a finite shuffled pass has the rows of an unshuffled one."""
    chain = [s for s in chain if s[0] in ("shuffle", "batch", "map") or s[:2] == ("repeat", 2)]
    chain = [("batch", stage[1], False) if stage[0] == "batch" else stage for stage in chain]
    amount = 1000 * sum(stage[1] for stage in chain if stage[0] == "map")
    laps = 2 ** sum(stage[0] == "repeat" for stage in chain)
    rows = itertools.chain(*read(build(dataset, chain), itertools.count()))
    assert Counter(rows) == {row + amount: laps for row in range(size)}
