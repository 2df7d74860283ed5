"""Each loop of the C extension beside its twin in NumPy, on one random input.

A check returns what happened, so that the fuzzer can count it.
"""

import re

import numpy as np
import torch

from tests.support import records as draw
from tests.support.extension import using
from torchest import feature_column as fc
from torchest.core.crc import masked_crc32c
from torchest.core.errors import InputError
from torchest.core.flat import LazyDict, gathered, to_objects
from torchest.data import parse_single_example, parse_single_sequence_example
from torchest.data.formats import example_native, example_numpy
from torchest.data.formats.csv_bytes import cell_marks, plain_integers
from torchest.data.formats.record_part import count_intact
from torchest.data.formats.tfrecord import record_bounds
from torchest.feature_column.hashing import fingerprints


def outcome(loops, compute):
    with using(loops):
        try:
            return draw.exactly(compute())
        except InputError as error:
            return re.sub("(?<=equal numbers of rows).*", "", str(error))  # it may name any pair


def agreed(loops, compute):
    found, expected = outcome(loops, compute), outcome(None, compute)
    assert found == expected, f"C gave\n{found}\nbut NumPy gave\n{expected}"
    return "refused" if isinstance(found, str) else "equal"


def parsing(loops, rng, damage=0.6):
    records, *specs = draw.parsing_job(rng, damage)
    flat = draw.flat_text(rng, records)
    with using(loops):
        if (found := example_native.parse(flat, *specs)) is None:
            return "left to NumPy"
    assert draw.exactly(found) == outcome(None, lambda: example_numpy.parse(flat, *specs, str))
    return "equal"


def single_parsing(loops, rng):
    (record, *_), features, lists = draw.parsing_job(rng, 0.6)
    if lists:
        return agreed(loops, lambda: parse_single_sequence_example(record, features, lists))
    return agreed(loops, lambda: parse_single_example(record, features))


def checksummed(data):
    return data + masked_crc32c()(data).to_bytes(4, "little")


def framing(loops, rng):
    data = b""
    for _ in range(rng.randrange(5)):
        size = rng.randrange(70)
        stated = size if rng.random() < 0.9 else rng.choice([size + 1, 2**63, 2**64 - 1 - size])
        data += checksummed(stated.to_bytes(8, "little")) + checksummed(rng.randbytes(size))
    data = draw.mangled(rng, data) if rng.random() < 0.5 else data
    limit = rng.choice([30, 2**28, 2**70])
    return agreed(loops, lambda: record_bounds(data, limit))


def checksums(loops, rng):
    framed = [checksummed(rng.randbytes(rng.randrange(70))) for _ in range(rng.randrange(5))]
    framed = [draw.mangled(rng, own).ljust(4) if rng.random() < 0.2 else own for own in framed]
    text = draw.flat_text(rng, framed)
    return agreed(loops, lambda: count_intact(text))


def hashing(loops, rng):
    sizes = [rng.randrange(rng.choice([20, 70, 300])) for _ in range(rng.randrange(8))]
    text = draw.flat_text(rng, list(map(rng.randbytes, sizes)))
    magnitudes = [rng.getrandbits(rng.randint(1, 63)) * rng.choice([1, -1]) for _ in sizes]
    numbers = np.array([-(2**63), *magnitudes], np.int64)
    return agreed(loops, lambda: (fingerprints(text), fingerprints(numbers)))


def gathering(loops, rng):
    counts = [rng.randrange(4) for _ in range(rng.randint(1, 3))]
    pieces = [draw.flat_text(rng, [draw.word(rng) for _ in range(count)]) for count in counts]
    return agreed(loops, lambda: vars(gathered(pieces)))


def splitting(loops, rng):
    text = bytes(rng.choices(b"ab,,\t\n\xff\0", k=rng.randrange(rng.choice([5, 300]))))
    delimiter = rng.choice(b",\t\xff")
    return agreed(loops, lambda: cell_marks(text, delimiter))


def integers(loops, rng):
    def cell():
        if rng.random() < 0.15:
            return bytes(rng.choices(b"0019--+./: \xb9", k=rng.randrange(10)))
        return b"%d" % (rng.randrange(10 ** rng.randint(1, 8)) * rng.choice([1, 1, -1]))

    rows, width = rng.randrange(4), rng.randint(1, 4)
    text = draw.flat_text(rng, [cell() for _ in range(rows * width)])
    spans = [own.astype(np.int32).reshape(rows, width) for own in (text.starts, text.stops)]
    return agreed(loops, lambda: list(plain_integers(text.data, *spans)))


def _columns(rng, names):
    def buckets():
        return rng.choice([1, 7, 1024, 10**6, 2**40 + 1, 2**59 - 1])

    columns = {}
    for _ in range(rng.randint(1, 5)):
        name, kind = rng.choice(names), rng.randrange(6)
        words = rng.sample(rng.choice([draw.WORDS, ["a", "b", "日本語", "\udcff"]]), 3)
        known = fc.categorical_column_with_vocabulary_list(
            name, words, **rng.choice([{}, {"num_oov_buckets": 5}, {"default_value": 1}])
        )
        keys = [
            *rng.choices([*names, *names, "number"], k=rng.randint(2, 3)),
            *[known] * (kind == 5),
        ]
        crossed = fc.crossed_column(keys, buckets(), rng.choice([None, -1, 5]))
        hashed = fc.categorical_column_with_hash_bucket(name, buckets())
        column = [hashed, hashed, known, crossed, crossed, crossed][kind]
        columns[column.name] = column
    return list(columns.values())


def encoding(loops, rng):
    """Flat columns must encode as their Python objects do, with the extension and without."""
    rows, names = rng.choice([0, 1, 2, 3, 4, 32, 33]), ["a", "b", "c"]
    flat = {name: draw.text_column(rng, rows + (rng.random() < 0.02)) for name in names}
    flat |= {key: _numbers(rng, rows) for key in ("x", "y")} | {"number": np.arange(rows)}
    columns, combiner = _columns(rng, names), rng.choice(["sum", "mean", "sqrtn"])
    dense = [fc.embedding_column(own, 2, combiner) for own in columns if own.num_buckets < 2000]
    dense += [fc.numeric_column("x"), fc.numeric_column("y")]
    encoder = fc.FeatureEncoder(dense=dense, linear=columns, sparse_combiner=combiner)
    objects = {name: to_objects(column) for name, column in flat.items()}
    expected = outcome(None, lambda: encoder(objects))
    for own in (loops, None):
        found = outcome(own, lambda: encoder(LazyDict(flat)))
        assert found == expected, f"Flat columns gave\n{found}\nbut {objects} gave\n{expected}"
    return "refused" if isinstance(expected, str) else "equal"


def _numbers(rng, rows):
    shape = rng.choice([(rows,), (rows,), (rows, 1)])
    values = torch.tensor([rng.uniform(0, 9) for _ in range(rows)]).reshape(shape)
    return values.long() if rng.random() < 0.2 else values


CHECKS = [
    parsing,
    single_parsing,
    framing,
    checksums,
    hashing,
    gathering,
    splitting,
    integers,
    encoding,
]
