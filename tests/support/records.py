"""Drawing examples, specs and flat columns at random, for both Hypothesis and the fuzzer.

Each function takes a `random.Random`. Examples are encoded here, apart from torchest's writer.
"""

import struct

import numpy as np
import torch

from torchest.core import nest
from torchest.core.flat import FlatText, Ragged, to_objects
from torchest.data import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature

BYTES, FLOATS, INTEGERS = 1, 2, 3
NAMES = ["", "a", "a\0", "é", "seven_7", "eight__8", "eight__9", "n" * 17, "n" * 125, "n" * 130]
WORDS = ["", " ", "a", "a ", "\u3000a", "b", "日本語", "7", "a\0", "w" * 16, "w" * 17, "w" * 120]
DTYPES = {
    BYTES: [bytes, str],
    FLOATS: [torch.float32, torch.float32, torch.float64],
    INTEGERS: [torch.int64, torch.int64, torch.int64, torch.int32, torch.uint8, torch.bool],
}
DEFAULTS = {BYTES: ["", "é"], FLOATS: [0.0, -0.0, 0.1, 3, float("nan")], INTEGERS: [0, 1]}


def varint(number):
    number, digits = number % 2**64, bytearray()
    while number > 127:
        number, digit = divmod(number, 128)
        digits.append(digit + 128)
    return bytes([*digits, number])


def field(number, content):
    return varint(8 * number + 2) + varint(len(content)) + content


def word(rng):
    return rng.choice(WORDS).encode() if rng.random() < 0.97 else rng.randbytes(rng.randrange(200))


def _feature(rng, kind, size, odd):
    size, kind = rng.randrange(4) if odd() else size, rng.randrange(4) if odd() else kind
    if kind == BYTES:
        return field(kind, b"".join(field(1, word(rng)) for _ in range(size)))
    if kind == FLOATS:
        items, tag = [struct.pack("<f", rng.uniform(-9, 9)) for _ in range(size)], b"\x0d"
    else:
        bits = rng.choice([1, 1, 1, 8, 33, 64])
        items, tag = [varint(rng.getrandbits(bits)) for _ in range(size)], b"\x08"
    values = b"".join(tag + item for item in items) if odd() else field(1, b"".join(items))
    return field(kind, values) if kind else b""


def _map(rng, stored, listed, odd):
    entries = []
    for name, (kind, size, gaps) in rng.sample(list(stored.items()), len(stored)):
        for _ in range(2 if odd() else rng.random() >= gaps):
            count = rng.randrange(3) if listed else 1
            sizes = [rng.randrange(4) if size is None else size for _ in range(count)]
            steps = [_feature(rng, kind, own, odd) for own in sizes]
            content = b"".join(field(1, step) for step in steps) if listed else steps[0]
            parts = [field(1, name.encode()), field(2, content)]
            entries.append(field(1, b"".join(parts[::-1] if odd() else parts)))
    return field(1 + listed, b"".join(entries))


def _stored(rng):
    """For some names: the kind of list, its size if that is fixed, and how often it is missing."""
    options = [1, 2, 3], [1, 1, 2, None], [0, 0, 0.4]
    return {n: tuple(map(rng.choice, options)) for n in rng.sample(NAMES, rng.randint(1, 5))}


def _spec(rng, stored, listed):
    spec = {}
    for name, (kind, size, gaps) in rng.sample(list(stored.items()), rng.randint(1, len(stored))):
        dtype, shape = (
            rng.choice(DTYPES[kind]),
            rng.choice([(size,), (1, size)] + [()] * (size == 1)),
        )
        default = rng.choice(DEFAULTS[kind]) if gaps or rng.random() < 0.3 else None
        if rng.random() < 0.3 or (size is None and listed):
            spec[name] = VarLenFeature(dtype)
        elif listed or size is None or rng.random() < 0.2:
            spec[name] = FixedLenSequenceFeature(shape if size else (), dtype, bool(gaps), default)
        else:
            spec[name] = FixedLenFeature(shape, dtype, default)
    return spec


def mangled(rng, data):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        nearly = bytes((byte + rng.choice([-1, 1, 8, 128])) % 256 for byte in data[at : at + 1])
        added = rng.choice([b"", nearly, nearly, b"\xff" * 9 + b"\x01", rng.randbytes(2)])
        data = data[:at] + added + data[at + rng.choice([0, 1, 1, 1, 9999]) :]
    return data


def parsing_job(rng, damage):
    """Records, the spec of their features, and that of their feature lists or None.

    With the chance `damage`, the job has unusual encodings, wrong values or mangled bytes.
    """
    features, lists = _stored(rng), _stored(rng) if rng.random() < 0.4 else None
    oddness, mangling = rng.choice([(0.04, 0), (0, 0.5)]) if rng.random() < damage else (0, 0)

    def odd():
        return oddness and rng.random() < oddness

    records = [
        _map(rng, features, False, odd) + (_map(rng, lists, True, odd) if lists else b"")
        for _ in range(rng.randint(1, 4))
    ]
    records = [mangled(rng, own) if rng.random() < mangling else own for own in records]
    return records, _spec(rng, features, False), lists and _spec(rng, lists, True)


def flat_text(rng, items, dtype=bytes):
    """`items`, scattered over a buffer of exactly their size."""
    order = rng.sample(range(len(items)), len(items))
    sizes, stops = np.array([len(item) for item in items], np.int64), np.zeros(len(items), np.int64)
    stops[order] = sizes[order].cumsum()
    data = np.frombuffer(b"".join(items[at] for at in order), np.uint8).copy()
    return FlatText(data, stops - sizes, stops, dtype)


def text_column(rng, rows):
    """One string, two strings or a list of strings for each row."""
    dtype, most = rng.choice([str, bytes]), rng.choice([0, 1, 3, 3])

    def text(count):
        items = [word(rng) if dtype is bytes else rng.choice(WORDS).encode() for _ in range(count)]
        return flat_text(rng, items, dtype)

    if rng.random() < 0.5:
        return text(rows) if rng.random() < 0.7 else text(2 * rows).reshape(rows, 2)
    lengths = np.array([rng.randint(0, most) for _ in range(rows)], np.int64)
    return Ragged.of(text(lengths.sum()), lengths)


def exactly(tree):
    """A value that is equal only for trees with the same types, shapes and bits."""

    def describe(leaf):
        if isinstance(leaf := to_objects(leaf), (np.ndarray, torch.Tensor)):
            return f"{leaf.dtype} {tuple(leaf.shape)} {leaf.tolist()}"
        return repr(leaf)

    return {path: describe(leaf) for path, leaf in nest.named_leaves(tree)}
