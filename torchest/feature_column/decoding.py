"""From ids back to text, in a way that survives `torch.export`."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Undecoded:
    """Text that a traced program cannot hold: it returns `ids`, and its caller looks them up."""

    ids: torch.Tensor
    vocabulary: np.ndarray


def decode(ids: torch.Tensor, vocabulary: np.ndarray) -> np.ndarray | Undecoded:
    """The entries of `vocabulary` at `ids`, or, while a model is being exported, both of them."""
    if torch.compiler.is_exporting():
        return Undecoded(ids, vocabulary)
    return vocabulary[ids.numpy(force=True)]
