"""Batches: the `Dataset`, the files that it reads, and reading any input by position."""

from torchest.data.dataset import Dataset
from torchest.data.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from torchest.data.formats.example import parse_example, serialize_example
from torchest.data.formats.tfrecord import TFRecordWriter

__all__ = [
    "Dataset",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "TFRecordWriter",
    "VarLenFeature",
    "parse_example",
    "serialize_example",
]
