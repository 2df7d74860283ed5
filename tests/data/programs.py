"""Random pipelines as plain lists, which run on torchest and on TensorFlow alike.

A program is a source and its steps. Rows are integers until the last steps make batches of them.
This file imports neither library, so that `tests/reference/pipelines/record.py` can use it.
"""

import itertools

HORIZON = 12  # the batches that are compared of a long or an endless pipeline


def draw(random, *, deterministic=True):
    """A program. If it is `deterministic`, TensorFlow must give the same batches."""
    size = random.randint(1, 5)
    batching = random.choice(
        [
            ["batch", size, random.random() < 0.3],
            ["padded_batch", size, random.choice([None, 6]), random.choice([None, -1])],
            ["bucket", [size, 2, 3], random.random() < 0.3, random.random() < 0.3],
        ]
    )
    after = [["take", 5], ["skip", 2], ["repeat", 2], ["shard", 2, 1], ["add", 7], ["even_sum"]]
    after += [] if deterministic else [["shuffle", 3, None], ["repeat", None]]
    rows = _rows(random, deterministic, 2)
    return [*rows, batching, *random.sample(after, random.randint(0, 2))]


def _rows(random, deterministic, depth):
    def other():
        return _rows(random, deterministic, depth - 1)

    def number(most):
        return random.randint(1, most)

    steps = [
        lambda: ["add", number(9)],
        lambda: ["filter", number(3) + 1],
        lambda: ["fail", number(3) + 3],
        lambda: ["take", number(30) - 1],
        lambda: ["skip", number(4)],
        lambda: ["shard", 2, number(2) - 1],
        lambda: ["repeat", number(3)],
        lambda: ["interleave", number(4), number(3), number(6) + 1],
        lambda: ["flat_map", number(3) + 1],
        lambda: ["unbatch", number(4), random.random() < 0.3],
    ]
    sources = [["range", number(20) - 1], ["generator", number(20) - 1]]
    if depth:
        steps += [lambda: ["concatenate", other()], lambda: ["zip", other()]]
    if not deterministic:
        sources += [["files", [number(9) - 1 for _ in range(number(4))], number(3)]] * 2
        steps += [
            lambda: ["shuffle", number(9), random.choice([None, 3])],
            lambda: ["shuffle_within", number(3)],
            lambda: ["add_noise"],
            lambda: ["thin_out"],
        ]
        steps += [lambda: ["sample", other(), random.random() < 0.3]] * bool(depth)
    return [random.choice(sources), *(random.choice(steps)() for _ in range(number(depth + 2)))]


class Builder:
    """Runs programs. Each method is a step. A subclass supplies what the libraries do not share."""

    def __init__(self, datasets, calls=None):
        self.datasets, self.calls = datasets, calls

    def build(self, program):
        (source, *arguments), *steps = program
        dataset = getattr(self, source)(*arguments)
        for name, *arguments in steps:
            if hasattr(self, name):
                dataset = getattr(self, name)(dataset, *arguments)
            else:
                dataset = getattr(dataset, name)(*arguments)
        return dataset

    def answer(self, program):
        batches = itertools.islice(self.build(program), HORIZON)
        return [batch.numpy().tolist() for batch in batches]

    def range(self, count):
        return self.datasets.range(count)

    def generator(self, count):
        return self.datasets.from_generator(lambda: range(3, 3 + count), self.int64, ())

    def add(self, dataset, amount):
        return dataset.map(lambda x: x + amount, self.calls)

    def filter(self, dataset, every):
        return dataset.filter(lambda x: x % every > 0)

    def even_sum(self, dataset):
        return dataset.filter(lambda x: self.total(x) % 2 < 1)

    def fail(self, dataset, every):
        """Divides by zero for every few rows, but never for the first."""
        failing = dataset.map(lambda x: x + 9 // (x % every), self.calls)
        return self.range(1).concatenate(failing).ignore_errors()

    def interleave(self, dataset, cycle, block, longest):
        return dataset.interleave(self._expanding(longest), cycle, block, self.calls)

    def flat_map(self, dataset, longest):
        return dataset.flat_map(self._expanding(longest))

    def _expanding(self, longest):
        return lambda x: self.datasets.range(x * 3, x * 3 + x % longest)

    def unbatch(self, dataset, size, drop_remainder):
        return dataset.batch(size, drop_remainder).unbatch()

    def concatenate(self, dataset, other):
        return dataset.concatenate(self.build(other))

    def zip(self, dataset, other):
        pairs = self.datasets.zip((dataset, {"b": self.build(other)}))
        return pairs.map(lambda a, others: a + 2 * others["b"], self.calls)

    def padded_batch(self, dataset, size, length, value):
        value = None if value is None else self.scalar(value)
        return self._sequences(dataset).padded_batch(size, [length], value)

    def bucket(self, dataset, sizes, to_boundary, drop_remainder):
        return self._sequences(dataset).bucket_by_sequence_length(
            lambda row: self.length(row),
            [2, 4, 6],
            [*sizes, 1],
            pad_to_bucket_boundary=to_boundary,
            drop_remainder=drop_remainder,
        )

    def _sequences(self, dataset):
        return dataset.map(lambda x: x + self.arange(x % 6), self.calls)
