"""`ReplayedProgram`: forward and backward as one CUDA graph. The update stays outside."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchest.core.torch_internals import edit_marks, foreach
from torchest.step.compiled.joint import Graph, Joint, UntraceableError
from torchest.step.compiled.program import Program, compiled, first_line, traced

WARM_STEPS = 3  # libraries allocate and choose their kernels in these, which no capture may do


class Cuda:
    """All that a replay needs of the device."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Runs the block on the stream of the capture, in order with the work before and after."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def capture(self, function: Graph, inputs: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        """What replays `function` on `inputs`, and the tensors that it writes. No kernel runs."""
        graph = torch.cuda.CUDAGraph()
        # Other threads may use CUDA meanwhile, to pin a batch or to write a checkpoint.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            results = function(*inputs)
        return graph.replay, results


class ReplayedProgram(Program):
    """A graph reads fixed addresses. Inputs that moved while it warmed up are copied in."""

    def __init__(self, forward: Graph, trained: list[int], compiles: bool) -> None:
        _refuse_host_work(forward)
        self._joint, self._compiles = Joint(forward, trained, has_tables=False), compiles
        self._function: Graph | None = None
        self._cuda = Cuda()
        self._start_over()

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._replay is not None and self._have_moved(inputs):
            self._start_over()
        is_warm = self._warm_steps == WARM_STEPS
        results = self._replayed(inputs) if is_warm else self._warm_up(inputs)
        self._joint.set_gradients(inputs, results, exact=True)
        return [output.clone() for output in results[: self._joint.outputs]]

    def _start_over(self) -> None:
        self._warm_steps, self._replay, self._results = 0, None, list[Tensor]()
        self._fixed: dict[int, Tensor] = {}  # held, so that no other tensor gets their address
        self._buffers: dict[int, Tensor] = {}
        self._edited: set[int] = set()

    def _have_moved(self, inputs: Sequence[Tensor]) -> bool:
        return any(inputs[at].data_ptr() != own.data_ptr() for at, own in self._fixed.items())

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._function is None:
            joint = self._joint
            self._function = compiled(traced(joint, inputs), inputs) if self._compiles else joint
        self._note_addresses(inputs)
        before = edit_marks(inputs)
        with self._cuda.warming_up():
            results = self._function(*inputs)
        marks = zip(before, edit_marks(inputs), strict=True)
        self._edited |= {at for at, (old, new) in enumerate(marks) if old != new}
        self._warm_steps += 1
        return results

    def _note_addresses(self, inputs: Sequence[Tensor]) -> None:
        known = self._fixed if self._warm_steps else dict(enumerate(map(Tensor.detach, inputs)))
        self._fixed = {at: x for at, x in known.items() if inputs[at].data_ptr() == x.data_ptr()}

    def _replayed(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._replay is None:
            self._capture(inputs)
        assert self._replay is not None
        if buffers := self._buffers:
            foreach("copy_", list(buffers.values()), [inputs[at] for at in buffers])
        self._replay()
        for at in self._edited & buffers.keys():
            inputs[at].copy_(buffers[at])
        return self._results

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        assert self._function is not None
        self._note_addresses(inputs)
        self._buffers = {at: x.clone() for at, x in enumerate(inputs) if at not in self._fixed}
        static = {**self._fixed, **self._buffers}
        if any(static[at].stride() != inputs[at].stride() for at in self._buffers):
            raise UntraceableError("a tensor of the batch is not contiguous")
        try:
            self._replay, results = self._cuda.capture(
                self._function, [static[at] for at in sorted(static)]
            )
        except RuntimeError as error:
            raise UntraceableError(f"the capture failed ({first_line(error)})") from error
        self._results = list(results)


def _refuse_host_work(forward: Any) -> None:
    """A capture would freeze what the host computes, such as a random draw or a value it reads."""
    for node in forward.graph.nodes:
        if "checkpoint" in str(node.target):
            raise UntraceableError("activation checkpointing would no longer save memory")
        example = node.meta.get("example_value")
        for value in example if isinstance(example, list | tuple) else [example]:
            is_elsewhere = isinstance(value, Tensor) and value.device.type != Cuda.device_type
            if is_elsewhere or isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                raise UntraceableError(f"the value {node.name} is computed on the host")
