"""Generated input for the C extension, under AddressSanitizer and UBSan. It needs gcc on Linux.

Half of the time goes to comparing each loop with NumPy. The other half only calls the loops, which
is far faster, with mangled records and with arguments that torchest itself would never pass.
"""

import argparse
import collections
import itertools
import logging
import os
import random
import subprocess
import sys
import tempfile
import time

import numpy as np

from tests.support import extension, twins
from tests.support import records as draw
from torchest.data.formats import example_native

FLAGS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"
EDGES = [-1, 0, 1, 2, 2**31, 2**61, 2**63 - 1, -(2**63)]


def exact(data):
    """`data` in memory of its own size. A `bytes` has a spare byte, which would hide a bad read."""
    return np.frombuffer(data, np.uint8).copy()


def mangled_records(loops, rng):
    records, features, lists = draw.parsing_job(rng, 0.3)
    _, columns = example_native._plan(features, lists or {})
    for _ in range(100):
        record = draw.mangled(rng, rng.choice(records))
        spans = exact(record), np.array([0]), np.array([len(record)])
        yield "parsed" if loops.parse_examples(spans, columns, bool(lists)) else "declined"


def wrong_arguments(loops, rng):
    def number(usual):
        return rng.choice(EDGES) if rng.random() < 0.05 else usual

    def numbers(usual):
        return np.array([number(own) for own in usual][: number(99)], np.int64)

    def spans(items):
        text = draw.flat_text(rng, items)
        return text.data, numbers(text.starts), numbers(text.stops)

    def words(count):
        return spans([draw.word(rng) for _ in range(count)])

    def key():
        offsets = np.cumsum([0, *(rng.randrange(3) for _ in range(rows))])
        return (words(offsets[-1]), numbers(offsets)) if rng.random() < 0.5 else (words(rows), None)

    def bag():
        keys = tuple(key() for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])))
        return keys, number(7), number(9), number(0)

    def column(name, kind, listed, size, fixed, fallback):
        fallback = exact(draw.mangled(rng, fallback)) if fallback else fallback
        kind = rng.randint(-1, 4) if rng.random() < 0.2 else kind
        return exact(name), kind, listed, number(size), fixed ^ (rng.random() < 0.2), fallback

    records, features, lists = draw.parsing_job(rng, 0.3)
    rows, (_, columns) = rng.choice([1, 2, 3, 33]), example_native._plan(features, lists or {})
    columns = tuple(itertools.starmap(column, rng.choices(columns, k=len(columns) + 1)))
    length = twins.checksummed((number(4) % 2**64).to_bytes(8, "little"))
    text, starts, stops = words(2 * rows)
    slots, ids = (np.array(rng.choices(range(60), k=rng.randrange(50))) for _ in range(2))
    slots, ids = bytearray(slots.astype(np.uint32)), exact(ids.astype(np.int64).tobytes())
    calls = [
        (loops.probe_ids, slots, exact(np.arange(rng.randrange(70)).tobytes()), ids),
        (loops.place_ids, slots, ids, number(3) % 2**32),
        (loops.parse_examples, spans(records), columns, rng.random() < 0.5),
        (loops.bucket_text, tuple(bag() for _ in range(rng.randrange(3))), number(rows), 7),
        (loops.cell_marks, exact(bytes(rng.choices(b"a,\n", k=rng.randrange(200)))), ord(",")),
        (loops.cell_integers, text, starts.astype(np.int32), stops.astype(np.int32), number(2)),
        (loops.gather, (words(rows), words(2))),
        (loops.fingerprint_text, words(rows)),
        (loops.fingerprint_integers, exact(rng.randbytes(rng.randrange(30)))),
        (loops.count_intact, spans([twins.checksummed(own)[: number(999)] for own in records])),
        (loops.record_bounds, exact(length + rng.randbytes(rng.randrange(30))), number(99)),
    ]
    for function, *arguments in calls:
        try:
            function(*arguments)
        except (ValueError, MemoryError):
            yield "refused"
        else:
            yield "returned"


def fuzz(loops, seconds, seed):
    logging.disable(logging.WARNING)
    targets = [(check, seconds / 2 / len(twins.CHECKS)) for check in twins.CHECKS]
    total = 0
    for target, share in [*targets, (mangled_records, seconds / 4), (wrong_arguments, seconds / 4)]:
        print(f"{target.__name__:16}", end="", flush=True)
        counts, rng, end = collections.Counter(), random.Random(seed), time.monotonic() + share
        while time.monotonic() < end:
            found = target(loops, rng)
            counts.update([found] if isinstance(found, str) else found)
        print(", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common()))
        total += counts.total()
    print(f"{total:,} inputs from seed {seed}, and no fault")


def run_sanitized():
    """Builds the extension, and runs this command again with the sanitizer loaded first."""
    found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True)
    environ = {
        "LD_PRELOAD": found.strip(),
        "PYTHONMALLOC": "malloc",
        # The interpreter leaks at its exit, and a refused allocation must become a MemoryError.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    with tempfile.TemporaryDirectory() as folder:
        built = extension.build(folder, FLAGS)
        assert b"__asan_report" in built.read_bytes(), "The build is not instrumented."
        command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:], "--built", built]
        return subprocess.run(command, env={**os.environ, **environ}).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--built", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.built:
        sys.exit(run_sanitized())
    fuzz(extension.load(options.built), options.seconds, options.seed)
