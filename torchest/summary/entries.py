"""What a job reports, as plain records that belong to no tracker."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

TRAIN = "train"


@dataclass(frozen=True)
class Histogram:
    """The distribution of a tensor's finite values.

    Attributes:
        edges: The edges of the bins, from the smallest value to the largest. It may be empty.
        counts: The number of values in each bin.
        sum: The sum of the values.
        sum_squares: The sum of their squares.
    """

    edges: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()
    sum: float = 0.0
    sum_squares: float = 0.0


@dataclass(frozen=True)
class Image:
    """An image, as the bytes of a PNG file."""

    png: bytes
    height: int
    width: int
    channels: int


Value = float | str | Histogram | Image


@dataclass(frozen=True)
class LogEntry:
    """What training or one evaluation reports for one step.

    Attributes:
        step: The global step.
        values: Numbers, texts, histograms and images, by name.
        source: `"train"`, `"eval"` or `"eval_<name>"`.
        is_start: Marks, with no values, that training starts or goes on from `step`. What it has
            reported for later steps, before a kill, no longer counts.
        time: When it was made, in seconds since 1970.
    """

    step: int
    values: Mapping[str, Value] = field(default_factory=dict)
    source: str = TRAIN
    is_start: bool = False
    time: float = field(default_factory=time.time)
