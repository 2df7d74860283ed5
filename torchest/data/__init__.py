"""Batches: the `Dataset`, and reading any input by position."""

from torchest.data.dataset import Dataset

__all__ = ["Dataset"]
