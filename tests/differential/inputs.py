"""Batch structures and kinds of input for generated jobs."""

import collections
import dataclasses

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import torchest as te
from tests.differential.layers import CLASSES, VOCABULARY, WIDTH

Columns = collections.namedtuple("Columns", "x ids number y")


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    ids: torch.Tensor
    number: torch.Tensor
    y: torch.Tensor


def table(rows, dtype):
    generator = torch.Generator().manual_seed(rows)
    return Columns(
        torch.randn(rows, WIDTH, generator=generator, dtype=dtype),
        torch.randint(VOCABULARY, (rows, 3), generator=generator),
        torch.arange(rows),
        torch.randint(CLASSES, (rows,), generator=generator),
    )


def _with_text(c):
    return {"x": c.x, "ids": c.ids.tolist(), "number": [str(n) for n in c.number.tolist()]}, c.y


def _from_text(f, y):
    ids, numbers = torch.tensor(f["ids"]).view(-1, 3), [int(text) for text in f["number"]]
    return Columns(f["x"], ids.long(), torch.tensor(numbers, dtype=torch.int64), y)


# How columns become a batch, and how model_fn gets them back from its features and labels.
STRUCTURES = {
    "dict": (
        lambda c: ({"x": c.x, "ids": c.ids, "number": c.number}, c.y),
        lambda f, y: Columns(**f, y=y),
    ),
    "tuples": (lambda c: (tuple(c[:3]), c.y), lambda f, y: Columns(*f, y)),
    "labels_inside": (lambda c: c._asdict(), lambda f, y: Columns(**f)),
    "flat": (tuple, lambda f, y: Columns(*f)),
    "named_tuple": (lambda c: c, lambda f, y: f),
    "dataclass": (lambda c: Sample(*c), lambda f, y: Columns(f.x, f.ids, f.number, f.y)),
    "nested": (
        lambda c: ({"a": {"x": c.x}, "b": (c.ids, c.number), "none": None}, {"y": c.y}),
        lambda f, y: Columns(f["a"]["x"], *f["b"], y["y"]),
    ),
    "numpy": (
        lambda c: ({k: getattr(c, k).numpy() for k in Columns._fields[:3]}, c.y.numpy()),
        lambda f, y: Columns(*map(torch.as_tensor, (f["x"], f["ids"], f["number"], y))),
    ),
    "text": (_with_text, _from_text),
}


def order_of(epoch, rows):
    return np.random.default_rng(epoch).permutation(rows).tolist()


def in_batches(order, size):
    return [order[start : start + size] for start in range(0, len(order), size)]


class ByEpoch(Dataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return order_of(self.epoch, self.rows)[index]


class StreamByEpoch(IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(order_of(self.epoch, self.rows))


class CountingSampler:
    """It is never told the epoch: it counts its own passes."""

    def __init__(self, rows):
        self.rows, self.passes = rows, -1

    def __len__(self):
        return self.rows

    def __iter__(self):
        self.passes += 1
        return iter(order_of(self.passes, self.rows))


class CountingIterable:
    def __init__(self, rows, size, load):
        self.sampler, self.size, self.load = CountingSampler(rows), size, load

    def __iter__(self):
        return map(self.load, in_batches(list(self.sampler), self.size))


class Stateful:
    def __init__(self, batches):
        self.batches, self.place = batches, 0

    def __iter__(self):
        while self.place < len(self.batches):
            self.place += 1
            yield self.batches[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def _listed(rows, size, load):
    return [load(numbers) for numbers in in_batches(list(range(rows)), size)]


def _loader(dataset, **options):
    return lambda rows, size, load: DataLoader(dataset(rows), size, collate_fn=load, **options)


def _dataset(change):
    return lambda rows, size, load: change(te.data.Dataset.range(rows)).batch(size).map(load)


def _sampled(rows, size, load):
    return DataLoader(range(rows), size, sampler=CountingSampler(rows), collate_fn=load)


_PERSISTENT = {"num_workers": 1, "persistent_workers": True}
# Each makes an input from the number of rows, the batch size and a function that loads a batch.
# Its rows come in their own order, in `order_of` each epoch, or shuffled by torchest.
INPUTS = {
    "list": (_listed, "plain"),
    "generator": (lambda *job: iter(_listed(*job)), "plain"),
    "stateful": (lambda *job: Stateful(_listed(*job)), "plain"),
    "loader": (_loader(range), "plain"),
    "dataset": (_dataset(lambda rows: rows), "plain"),
    "set_epoch": (_loader(ByEpoch), "by_epoch"),
    "set_epoch_in_worker": (_loader(ByEpoch, **_PERSISTENT), "by_epoch"),
    "stream": (_loader(StreamByEpoch), "by_epoch"),
    "stream_in_worker": (_loader(StreamByEpoch, **_PERSISTENT), "by_epoch"),
    "counting_sampler": (_sampled, "by_epoch"),
    "counting_iterable": (CountingIterable, "by_epoch"),
    "shuffled_loader": (_loader(range, shuffle=True), "shuffled"),
    "shuffled_dataset": (_dataset(lambda rows: rows.shuffle()), "shuffled"),
}
