"""`FirstValues`: a new row's values, from a seed and its id alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchest.core import seeds
from torchest.core.keyed.id_index import scramble
from torchest.nn.embedding import initialize

_DRAWN_VALUES = 2**16


class FirstValues:
    """`initializer` fills one block of rows. Each value of a row is picked from its column there.

    Seeding a generator for each id would take a hundred times as long.
    """

    def __init__(self, width: int, initializer: Callable[[torch.Tensor], Any], seed: int) -> None:
        self._bits = max(8, (_DRAWN_VALUES // width).bit_length() - 1)
        block = torch.empty(2**self._bits, width, device="cpu")
        with seeds.preserved(), torch.no_grad():
            seeds.seed_all(seed)
            initialize(block, initializer)
        self._drawn, self._seed = block.flatten(), np.int64(seed)
        self._columns = np.arange(width)
        self._multipliers = scramble(self._columns + self._seed) | np.uint64(1)

    def of(self, ids: np.ndarray) -> torch.Tensor:
        """The rows of `ids`."""
        picks = scramble(ids ^ self._seed)[:, None] * self._multipliers
        picks >>= np.uint64(64 - self._bits)
        places = picks.view(np.int64)
        places *= len(self._columns)
        places += self._columns
        return self._drawn.take(torch.from_numpy(places))
