"""The click log in tf.data 2.15. It is parsed by the batch, and consumed within a graph."""

import functools
import time

import tensorflow as tf
from tensorflow.python.feature_column.feature_column_v2 import FeatureTransformationCache

from benchmarks.sides.click_log import IDS, NAMES, NUMBERS, SHUFFLE_BUFFER, columns_of

# More threads would share the work, but add to its CPU time.
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(1)

NUMERIC, CATEGORICAL = columns_of(tf.feature_column)
SPEC = tf.feature_column.make_parse_example_spec(NUMERIC + CATEGORICAL)
SPEC["clicked"] = tf.io.FixedLenFeature((), tf.int64)
DEFAULTS = [tf.constant([], tf.int64), *[0.0] * len(NUMBERS), *[""] * len(IDS)]


def _parse_examples(records):
    return tf.io.parse_example(records, SPEC)


def _parse_lines(lines):
    cells = tf.io.decode_csv(lines, DEFAULTS, field_delim="\t", use_quote_delim=False)
    return dict(zip(NAMES, cells, strict=True))


def _encode(features):
    cache = FeatureTransformationCache(features)
    numbers = tf.concat([cache.get(column, None) for column in NUMERIC], 1)
    return numbers, tuple(cache.get(column, None) for column in CATEGORICAL), features["clicked"]


@functools.cache
def _dataset(kind, pattern, batch_size):
    paths = sorted(tf.io.gfile.glob(pattern))
    if kind == "tfrecord":
        rows, parse = tf.data.TFRecordDataset(paths), _parse_examples
    else:
        rows, parse = tf.data.TextLineDataset(paths), _parse_lines
    batches = rows.shuffle(SHUFFLE_BUFFER).batch(batch_size).map(lambda own: _encode(parse(own)))
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    return batches.with_options(options)


@tf.function
def _count_rows(dataset):
    return dataset.reduce(0, lambda rows, batch: rows + tf.size(batch[2]))


def one_pass(kind, pattern, batch_size):
    dataset, began = _dataset(kind, pattern, batch_size), time.process_time()
    rows = int(_count_rows(dataset))
    return {"µs of CPU per row": (time.process_time() - began) / rows * 1e6, "rows": rows}


def sums(kind, pattern, batch_size):
    totals = [0, 0, 0, 0]
    for numbers, ids, labels in _dataset(kind, pattern, batch_size):
        ids = tf.concat([own.values for own in ids], 0).numpy()
        found = numbers.numpy().sum(dtype="f8"), len(ids), ids.sum(), labels.numpy().sum()
        totals = [total + int(own) for total, own in zip(totals, found, strict=True)]
    return {"sums": totals}
