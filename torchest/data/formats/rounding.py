"""Detecting ids among floats. float32 may round a measurement, but must not round an id."""

import numpy as np

FLOAT32_EXACT = 2**24  # up to here, the type holds every whole number
FLOAT64_EXACT = 2**53
FLOAT32_MAX = float(np.finfo(np.float32).max)


def all_whole(values: np.ndarray) -> bool:
    """Whether no value has a fraction. NaN is a missing value, and does not count."""
    return not (np.floor(values) < values).any()


def needs_float64(values: np.ndarray) -> bool:
    """Whether float32 would turn a value into infinity, or would round what could be ids.

    Ids arrive as floats when pandas finds a gap among them. They are whole, and fit in 64 bits.
    """
    finite = values[np.isfinite(values)]
    largest = float(np.abs(finite).max(initial=0))
    if not FLOAT32_EXACT < largest <= 2**64:
        return largest > FLOAT32_MAX
    return all_whole(finite) and bool((finite.astype(np.float32) != finite).any())
