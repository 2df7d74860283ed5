"""`Dataset.filter`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchest.core.errors import ConfigTypeError
from torchest.data.ops.map import ElementFn
from torchest.data.stream import Blocks, Cursor, Mark, Pass, Transformed


@dataclass(frozen=True, eq=False)
class Filtered(Transformed):
    """The elements for which `predicate` holds. They stay as they were read."""

    predicate: Callable[[Any], Any] = field(repr=False)

    runs_user_code = is_elementwise = True

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        count, state = mark or (0, None)
        holds = ElementFn(self._holds, pass_, self.depth)
        for start, block in Cursor(self.before, pass_, state).rest(self.stride):
            verdicts = holds(block, count)
            kept = block.with_failures(verdicts)[np.flatnonzero([v is not False for v in verdicts])]
            yield (count, start), kept.compacted()
            count += len(block)

    def _holds(self, element: Any) -> bool:
        verdict = self.predicate(element)
        if isinstance(verdict, (torch.Tensor, np.ndarray)) and math.prod(verdict.shape) != 1:
            raise ConfigTypeError(
                f"filter's predicate must return one truth value, but returned one of shape "
                f"{list(verdict.shape)}. To filter rows, call filter() before batch()."
            )
        if not isinstance(verdict, (int, np.bool_, np.integer, torch.Tensor, np.ndarray)):
            raise ConfigTypeError(
                f"filter's predicate must return True or False, but returned {verdict!r:.60}. If "
                "its truth is what you mean, wrap it in bool()."
            )
        return bool(verdict)
