"""The click log in torchest."""

import re
import time
from pathlib import Path
from unittest import mock

import torch

import torchest as te
from benchmarks.sides.click_log import BUCKETS, NAMES, NUMBERS, SHUFFLE_BUFFER, columns_of
from torchest.data.formats.record_part import Records
from torchest.data.formats.shared_chunks import SharedChunks
from torchest.data.formats.table_chunk import TableChunk
from torchest.data.open_source import open_source
from torchest.data.source import Partition, ReadRequest

NUMERIC, CATEGORICAL = columns_of(te.feature_column)
ENCODER = te.feature_column.FeatureEncoder(dense=NUMERIC, linear=CATEGORICAL)
SPEC = te.feature_column.make_parse_example_spec(NUMERIC + CATEGORICAL)
SPEC["clicked"] = te.data.FixedLenFeature((), torch.int64)
TABLE = {"label": "clicked", "dtypes": ENCODER.dtypes, "defaults": dict.fromkeys(NUMBERS, 0.0)}


def _batches(kind, pattern, batch_size):
    if kind == "tfrecord":
        rows = te.data.Dataset.from_tfrecord(pattern, SPEC, label="clicked")
    elif kind == "tsv":
        rows = te.data.Dataset.from_csv(pattern, column_names=NAMES, delimiter="\t", **TABLE)
    else:
        rows = te.data.Dataset.from_parquet(pattern, **TABLE)
    return rows.shuffle(SHUFFLE_BUFFER).batch(batch_size)


def one_pass(kind, pattern, batch_size):
    dataset, began = _batches(kind, pattern, batch_size).map(ENCODER), time.process_time()
    rows = sum(len(labels) for _, labels in dataset)
    seconds = time.process_time() - began
    # getrusage would report the parent's peak, which a child inherits.
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return {"µs of CPU per row": seconds / rows * 1e6, "rows": rows, "peak MB": int(peak) / 1000}


def sums(kind, pattern, batch_size):
    totals = [0, 0, 0, 0]
    for features, labels in _batches(kind, pattern, batch_size).map(ENCODER):
        leaves = {name.rpartition("/")[2]: leaf for name, leaf in features.items()}
        ids = leaves["ids"][leaves["ids"] < len(CATEGORICAL) * BUCKETS] % BUCKETS
        found = leaves["values"].double().sum(), len(ids), ids.sum(), labels.sum()
        totals = [total + int(own) for total, own in zip(totals, found, strict=True)]
    return {"sums": totals}


def _timed(owner, name, spent):
    function = getattr(owner, name)

    def timed(*arguments):
        began = time.thread_time()
        result = function(*arguments)
        spent.append(time.thread_time() - began)
        return result

    return mock.patch.object(owner, name, timed)


def replica(kind, pattern, batch_size, number, total, seed):
    """Reads and parses one replica's part of each batch, as a synchronous job does.

    Parsing is verifying and decoding records, or decoding Parquet and handing it to the others.
    """
    parquet = (SharedChunks, "_load") if total > 1 else (TableChunk, "load")
    with _timed(*(parquet if kind == "parquet" else (Records, "_columns")), parsing := []):
        source, began = open_source(_batches(kind, pattern, batch_size)), time.process_time()
        request = ReadRequest(seed, part=Partition(number, total))
        rows = sum(len(batch.value[1]) for batch in source.read(request))
    return {"all input": time.process_time() - began, "parsing": sum(parsing), "rows": rows}
