"""Shortcuts that run a traced `model_fn`, and go back to the usual step where that cannot be."""

import abc
import functools
import logging
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.core.phases import phase
from torchest.core.torch_internals import watch_hooks, watch_modules
from torchest.core.whole_graph import whole_graph
from torchest.step.compiled.joint import Graph, UntraceableError
from torchest.step.compiled.program import MOST_GRAPHS, Program, first_line
from torchest.step.shortcut import AsTensors, Shortcut

logger = logging.getLogger(__name__)


class Backend(abc.ABC):
    """What becomes of a traced `model_fn`.

    Attributes:
        usual: Says that steps run the usual way, and is followed by the reason.
        level: The level at which that is logged.
        keeps_bits: Whether a program rounds as the usual step does.
    """

    usual: str
    level: int
    keeps_bits: bool

    @abc.abstractmethod
    def program(self, forward: Graph, trained: list[int], may_update: bool) -> Program:
        """The program for `forward`, whose inputs at `trained` are parameters."""


class TracedStep(Shortcut):
    """Keeps a `Program` for each form of the step. A subclass finds the one that fits."""

    def __init__(self, module: ModelFnModule, backend: Backend) -> None:
        self.yields_to_checks = backend.keeps_bits
        self._module, self._backend = module, backend
        self._programs: list[Program] = []
        self._running: Program | None = None
        self._has_run = self._has_given_up = self._has_explained = False

    def run(self, features: Any, labels: Any, step: int) -> EstimatorSpec | None:
        if self._has_given_up:
            return None
        self._running = None
        try:
            with phase("compiled step"):
                spec = self._run(features, labels)
        except UntraceableError as error:
            self._give_up(str(error))
            return None
        except RuntimeError:
            if self._running is not None:  # the user's own code names a bad label or id better
                self._module(features, labels, ModeKeys.TRAIN, step)
            raise
        if spec is not None and self._running is not None:
            self._has_run, self.has_updated = True, self._running.has_updated
        return spec

    @abc.abstractmethod
    def _run(self, features: Any, labels: Any) -> EstimatorSpec | None:
        """Runs a program, which it first sets as `_running`."""

    def _add(self, forward: Graph, inputs: Sequence[Any], may_update: bool) -> Program:
        if len(self._programs) == MOST_GRAPHS:
            raise UntraceableError(
                f"changing shapes or Python values have given it more than {MOST_GRAPHS} forms"
            )
        if not all(isinstance(value, Tensor) for value in inputs):
            raise UntraceableError("it depends on a Python number that changes")
        trained = [place for place, tensor in enumerate(inputs) if tensor.requires_grad]
        owned = {id(parameter) for parameter in self._module.parameters()}
        if not trained or any(id(inputs[place]) not in owned for place in trained):
            raise UntraceableError("it needs the gradients of other tensors than its parameters")
        self._programs.append(self._backend.program(forward, trained, may_update))
        return self._programs[-1]

    def _give_up(self, reason: str) -> None:
        self._has_given_up, self._programs = True, []
        if self._has_run and not self._backend.keeps_bits:
            logger.warning(
                "%s from now on, because %s. The two ways round differently, so a resumed run may "
                "differ slightly from this one. Set fast_paths=False to prevent that.",
                self._backend.usual,
                reason,
            )
        else:
            self._explain(reason)

    def _explain(self, reason: str) -> None:
        if not self._has_explained:
            logger.log(self._backend.level, "%s, because %s.", self._backend.usual, reason)
        self._has_explained = True


class ReadyMadeStep(TracedStep):
    """For a `ReadyMadeModelFn`, which needs no guards: a batch's shapes tell which program fits."""

    def __init__(self, module: ModelFnModule, backend: Backend, as_tensors: AsTensors) -> None:
        super().__init__(module, backend)
        self._as_tensors, self._is_as_built = as_tensors, watch_modules(module.model)
        self._state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._by_shapes: dict[Any, Program] = {}
        self._reduction = "mean"

    def _run(self, features: Any, labels: Any) -> EstimatorSpec | None:
        if not self._is_as_built() or (batch := self._as_tensors(features, labels)) is None:
            return None
        features, labels = batch
        given = [labels, *features.values()]
        key = (*features, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in given])
        inputs = [*self._state.values(), *given]
        if key not in self._by_shapes:
            forward = functools.partial(self._forward, list(features))
            self._by_shapes[key] = self._add(forward, inputs, may_update=True)
        self._running = self._by_shapes[key]
        (loss,) = self._running(*inputs)
        return EstimatorSpec(ModeKeys.TRAIN, loss=loss, loss_reduction=self._reduction)

    def _forward(self, names: list[str], *inputs: Tensor) -> list[Tensor]:
        state = dict(zip(self._state, inputs, strict=False))
        labels, *features = inputs[len(state) :]
        arguments = dict(zip(names, features, strict=True)), labels, ModeKeys.TRAIN, 0
        with whole_graph():
            spec = torch.func.functional_call(self._module, state, arguments)
        self._reduction = spec.loss_reduction
        return [spec.loss]


class GuardedStep(TracedStep):
    """For a user's `model_fn`, whose Python must keep its meaning.

    `torch.compile` is called on every step. Its guards notice each Python value that has changed,
    and it repeats Python's side effects. Only the graph that it has traced becomes a `Program`.
    """

    def __init__(self, module: ModelFnModule, backend: Backend) -> None:
        super().__init__(module, backend)
        self._has_no_hooks = watch_hooks(module.model)
        torch.compiler.allow_in_graph(_mark_loss)
        # torch keeps graphs with the code object, for good. So each job has its own copy of the
        # code, and the graphs refer to the job only weakly.
        own = types.FunctionType(_call_model_fn.__code__.replace(), globals())
        backend_fn = _weakly(self._take_graph)
        self._guarded = torch.compile(own, backend=backend_fn, fullgraph=True, dynamic=False)

    def _run(self, features: Any, labels: Any) -> EstimatorSpec | None:
        if "global_step" in self._module.model_fn.names:
            raise UntraceableError("model_fn takes global_step, which changes on every step")
        if not self._has_no_hooks():
            self._explain("a layer or a parameter has a hook")
            return None
        try:
            with whole_graph() as postponed:
                spec: EstimatorSpec = self._guarded(self._module, features, labels)
        except Exception as error:
            if self._running is not None or isinstance(error, UntraceableError):
                raise
            raise UntraceableError(f"model_fn is not one graph ({first_line(error)})") from error
        for fn, arguments in postponed:
            fn(*arguments)
        return spec

    def _take_graph(self, graph: torch.fx.GraphModule, examples: Any) -> Graph:
        """`torch.compile` calls this with each new graph, and then runs what it returns."""
        (mark,) = (node for node in graph.graph.nodes if node.target is _mark_loss)
        loss, may_update = mark.args
        mark.replace_all_uses_with(loss)
        graph.graph.erase_node(mark)
        output = graph.graph.output_node()
        output.args = ((loss, *output.args[0]),)  # type: ignore[misc]
        graph.recompile()
        run, found = _weakly(self._run_graph), list[int]()
        return lambda *inputs: run(graph, may_update, found, inputs)

    def _run_graph(
        self, graph: Graph, may_update: bool, number: list[int], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        if not number:
            self._add(graph, inputs, may_update)
            number.append(len(self._programs) - 1)
        self._running = self._programs[number[0]]
        return self._running(*inputs)[1:]


def _call_model_fn(module: ModelFnModule, features: Any, labels: Any) -> EstimatorSpec:
    spec = module.forward(features, labels, ModeKeys.TRAIN, 0)
    spec.loss = _mark_loss(spec.loss, spec.loss_weight is None and spec.optimize is None)
    return spec


def _mark_loss(loss: Any, may_update: bool) -> Any:
    """Stays in the graph, to show which value is the loss."""
    return loss.view_as(loss)


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    reference: Any = weakref.WeakMethod(method)
    return lambda *arguments: reference()(*arguments)
