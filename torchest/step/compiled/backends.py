"""The two uses of a traced step: compiling it whole on the CPU, and replaying it on a GPU."""

import logging
from collections.abc import Sequence

from torch.optim import Optimizer

from torchest.step.compiled.cuda_graph import ReplayedProgram
from torchest.step.compiled.fused_update import FusedUpdate
from torchest.step.compiled.joint import Graph, Joint
from torchest.step.compiled.program import CompiledProgram, Program
from torchest.step.compiled.traced_step import Backend


class WholeStep(Backend):
    """One compiled function. If `optimizers` are given, it includes their update where it can."""

    usual, level, keeps_bits = "The step is not compiled as one function", logging.INFO, False

    def __init__(self, optimizers: Sequence[Optimizer] | None, max_norm: float | None) -> None:
        self._optimizers, self._max_norm = optimizers, max_norm

    def program(self, forward: Graph, trained: list[int], may_update: bool) -> Program:
        optimizers = self._optimizers if may_update else None
        update = FusedUpdate(optimizers, self._max_norm) if optimizers else None
        return CompiledProgram(Joint(forward, trained, has_tables=True), update)


class CudaGraphs(Backend):
    """Forward and backward as one CUDA graph, which has compiled kernels if `compiles`."""

    usual, level = "Steps are not replayed as a CUDA graph", logging.WARNING

    def __init__(self, compiles: bool) -> None:
        self.keeps_bits = not compiles

    def program(self, forward: Graph, trained: list[int], may_update: bool) -> Program:
        return ReplayedProgram(forward, trained, compiles=not self.keeps_bits)
