"""Writes a made-up click log: a label, 13 counts and 26 ids of eight hex digits, with gaps."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.sides.click_log import IDS, NUMBERS
from torchest.data import TFRecordWriter, serialize_example

KINDS = "tfrecord", "tsv", "parquet"
ROW_GROUP = 50_000
_GAPS = [0, 0, 0.03, 0.4]  # the share of a column's cells that are missing, in turn


def sample(rows):
    rng = np.random.default_rng(0)
    columns = {"clicked": pa.array(rng.binomial(1, 0.25, rows))}
    for place, name in enumerate(NUMBERS + IDS):
        if name in NUMBERS:
            values = rng.lognormal(2, 2, rows).astype(np.int64).clip(max=10**6).astype(np.float32)
        else:
            ranks = rng.zipf(1.1, rows) % 10 ** (1 + place % 7)  # from 10 to 10 million ids
            values = np.char.mod("%08x", (ranks + place) * 2654435761 % 2**32)
        columns[name] = pa.array(values, mask=rng.random(rows) < _GAPS[place % len(_GAPS)])
    return pa.table(columns)


class ClickFiles:
    """Files in `folder`, each of which repeats the same `rows` rows."""

    def __init__(self, folder, rows):
        self._folder, self._table = folder, sample(rows)
        with TFRecordWriter(folder / "tfrecord") as writer:
            for row in self._table.to_pylist():
                writer.write(serialize_example(row))
        options = {"include_header": False, "delimiter": "\t", "quoting_style": "none"}
        pyarrow.csv.write_csv(self._table, folder / "tsv", pyarrow.csv.WriteOptions(**options))

    def write(self, kind, files, repeats):
        """Replaces the files that were written last, and returns a pattern for the new ones."""
        shutil.rmtree(folder := self._folder / "data", ignore_errors=True)
        folder.mkdir()
        first = folder / f"000.{kind}"
        if kind == "parquet":
            pyarrow.parquet.write_table(pa.concat_tables([self._table] * repeats), first, ROW_GROUP)
        else:
            with first.open("wb") as file:
                file.writelines([(self._folder / kind).read_bytes()] * repeats)
        for number in range(1, files):
            shutil.copy(first, folder / f"{number:03}.{kind}")
        return str(folder / "*")
