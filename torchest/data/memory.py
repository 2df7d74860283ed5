"""Turning values in memory into columns, without changing any of them."""

from numbers import Integral
from typing import Any

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import InputError, listing
from torchest.data.formats import rounding


def as_columns(tensors: Any) -> Any:
    """What `Dataset.from_tensor_slices` was given, as one batch."""
    if isinstance(tensors, list) and tensors and isinstance(tensors[0], (dict, torch.Tensor)):
        tensors = tuple(tensors) if len(tensors) == 2 and np.ndim(tensors[1]) else tensors
    columns = nest.to_tensors(nest.map_leaves(as_column, tensors))
    named = nest.named_leaves(columns, "tensors")
    sizes = {path: nest.leaf_rows(leaf) for path, leaf in named if leaf is not None}
    (size, *others) = set(sizes.values()) or {None}
    if size is None or others:
        found = listing(f"{path} has {rows or 'none'}" for path, rows in sizes.items())
        raise InputError(
            "from_tensor_slices needs tensors, arrays or lists with equal numbers of rows, but "
            f"{found or 'it was given none'}. For batches whose leaves differ in length, write "
            "an input_fn that takes input_context."
        )
    return columns


def as_column(leaf: Any) -> Any:
    """A list of numbers as a tensor, and a pandas or an Arrow column as an array."""
    if hasattr(leaf, "to_numpy"):  # a pandas or an Arrow column, whose gaps make floats of integers
        array = np.asarray(leaf)
        if array.dtype == np.float64 and (np.abs(array) >= rounding.FLOAT64_EXACT).any():
            items = leaf.to_pylist() if hasattr(leaf, "to_pylist") else leaf.astype(object)
            return np.asarray(items, object) if _rounded(items, array) else array
        return array
    if isinstance(leaf, range):
        leaf = list(leaf)
    if not isinstance(leaf, list):
        return leaf
    try:
        if leaf and np.asarray(leaf[0]).dtype.kind not in "biuf":
            return leaf
        tensor = torch.tensor(leaf)
        if not tensor.numel():  # torch misses ragged rows if the first is empty; NumPy raises
            np.shape(leaf)
    except (ValueError, TypeError, RuntimeError):  # ragged, or not numbers throughout
        return leaf
    if not tensor.is_floating_point() or not (tensor.abs() >= rounding.FLOAT32_EXACT).any():
        return tensor
    wide = torch.tensor(leaf, dtype=torch.float64)
    if rounding.all_whole(wide.numpy()) and _rounded(leaf, wide.numpy()):
        return leaf
    return wide if rounding.needs_float64(wide.numpy()) else tensor


def _rounded(items: Any, floats: np.ndarray) -> bool:
    """Whether `floats` has lost digits of an integer in `items`."""
    large = np.abs(floats) >= rounding.FLOAT64_EXACT
    pairs = zip(np.asarray(items, object)[large], floats[large].tolist(), strict=True)
    return any(isinstance(item, Integral) and int(item) != value for item, value in pairs)
