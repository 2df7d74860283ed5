"""Batches: the `Dataset`, the files that it reads, and reading any input by position."""

from torchest.data.dataset import AUTOTUNE, Dataset
from torchest.data.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from torchest.data.formats.example import (
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
)
from torchest.data.formats.example_writing import serialize_example, serialize_sequence_example
from torchest.data.formats.tfrecord import TFRecordWriter
from torchest.data.tensor_spec import TensorSpec

__all__ = [
    "AUTOTUNE",
    "Dataset",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "TFRecordWriter",
    "TensorSpec",
    "VarLenFeature",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "serialize_example",
    "serialize_sequence_example",
]
