"""`CompiledProgram`: forward, backward and the update, compiled into one function for the CPU."""

import abc
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from torchest.core.torch_internals import compile_graph, trace_graph
from torchest.step.compiled.fused_update import FusedUpdate
from torchest.step.compiled.joint import Graph, Joint, UntraceableError

MOST_GRAPHS = 4


class Program(abc.ABC):
    """Runs one `Joint`, always on inputs of the same shapes.

    Attributes:
        has_updated: Whether the last call has also made the optimizers' update.
    """

    has_updated = False

    @abc.abstractmethod
    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Sets the parameters' `grad`, and returns the outputs of the forward graph."""


class CompiledProgram(Program):
    """Makes the update too, whenever it is given an `update` that can."""

    def __init__(self, joint: Joint, update: FusedUpdate | None) -> None:
        self._joint, self._update = joint, update
        self._traced: Graph | None = None
        self._compiled: dict[Hashable, Graph] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        joint, update = self._joint, self._update
        with torch.no_grad():
            self._traced = self._traced or traced(joint, inputs)
            key, own = update.prepare(joint, inputs) if update else (None, [])
            if (compiled := self._compiled.get(key)) is None:
                compiled = self._compiled[key] = self._compile(inputs, own)
            results = compiled(*inputs, *own)
        self.has_updated = key is not None
        joint.set_gradients(inputs, results, exact=not self.has_updated)
        return results[: joint.outputs]

    def _compile(self, inputs: Sequence[Tensor], own: list[Tensor]) -> Graph:
        joint, update, forward_and_backward, count = (
            self._joint,
            self._update,
            self._traced,
            len(inputs),
        )
        assert forward_and_backward is not None
        if len(self._compiled) == MOST_GRAPHS:
            raise UntraceableError("the optimizers' groups keep changing")

        def step(*tensors: Tensor) -> list[Tensor]:
            results = list(forward_and_backward(*tensors[:count]))
            if update is None or not own:
                return results
            return update.after(joint, tensors[:count], results, tensors[count:])

        return compiled(traced(step, [*inputs, *own]), [*inputs, *own])


def traced(function: Graph, inputs: Sequence[Tensor]) -> Graph:
    """The operations of `function`, as a graph. Nothing is computed."""
    try:
        return trace_graph(function, [tensor.detach() for tensor in inputs])
    except UntraceableError:
        raise
    except Exception as error:  # torch raises errors of many kinds
        raise UntraceableError(f"it cannot be traced ({first_line(error)})") from error


def compiled(graph: Graph, inputs: Sequence[Tensor]) -> Graph:
    """`graph` compiled for tensors like `inputs`. Call it under `no_grad`."""
    try:
        return compile_graph(graph, [tensor.detach() for tensor in inputs])
    except Exception as error:
        raise UntraceableError(f"the compiler failed ({first_line(error)})") from error


def first_line(error: BaseException) -> str:
    """The start of one of the compiler's long messages."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
