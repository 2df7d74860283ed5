"""Batches: the `Dataset`, and reading any input by position."""

from torchest.data.dataset import Dataset
from torchest.data.features import FixedLenFeature, VarLenFeature

__all__ = ["Dataset", "FixedLenFeature", "VarLenFeature"]
