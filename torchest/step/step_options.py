"""`StepOptions`: how a step is to be taken."""

from typing import NamedTuple


class StepOptions(NamedTuple):
    """The settings of `RunConfig` that concern a step.

    Attributes:
        may_update_early: Whether nothing needs the moment between backward and the update.
    """

    fast_paths: bool = False
    compile: bool = False
    clip_grad_norm: float | None = None
    micro_batch_size: int | None = None
    cuda_graphs: bool = False
    gpu_fast_paths: bool = False
    max_table_bytes: int | None = None
    may_update_early: bool = False
