"""Recording what happens in each step of a trial."""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchest.core import nest
from torchest.core.callables import UserFn
from torchest.core.checksums import batch_checksum, tensor_checksums
from torchest.core.errors import InputError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.shards import is_sharded, local, own_rows, whole
from torchest.data.batches import measure
from torchest.distribute import get_strategy
from torchest.distribute.strategy import runtime_of
from torchest.estimator.hooks import Hook, Run
from torchest.verification.noise import WithoutNoise, generator_states
from torchest.verification.report import Result
from torchest.verification.sketch import sketch

_MOST_PARTIAL_SUMS = 8
_HALF_PRECISION = (torch.float16, torch.bfloat16)


@dataclass
class Step:
    """One step, as the chief saw it. Tensors are checksums, or sketches if the trial is dry.

    Attributes:
        number: The global step that it completes.
        attributes: Checksums of the plain values on layers, hooks and `model_fn`, beforehand.
        hook_tensors: Checksums of the tensors that hooks hold, beforehand.
        rows: The rows in each call of `model_fn`.
        batches: A checksum of those rows.
        all_batches: The same for all replicas, in order of rank, if the trial is dry.
        has_loss_weight: Whether `model_fn` gave a `loss_weight`.
        is_summed: Whether it gave `loss_reduction="sum"`.
        draws: Whether `model_fn` drew random numbers, other than the disabled noise.
        loss: The loss of the whole batch.
        partial_sums: The gradients as they were after each micro-batch but the last.
        gradients: The gradients of the whole batch, by parameter.
        rates: The learning rates and other settings of the optimizers.
        state: The model's `state_dict` afterwards.
    """

    number: int
    attributes: dict[str, int] = field(default_factory=dict)
    hook_tensors: dict[str, Any] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    all_batches: list[int] = field(default_factory=list)
    has_loss_weight: bool = False
    is_summed: bool = False
    draws: bool = False
    loss: float = 0.0
    partial_sums: list[dict[str, Any]] = field(default_factory=list)
    gradients: dict[str, Any] = field(default_factory=dict)
    rates: str = ""
    state: dict[str, Any] = field(default_factory=dict)


@dataclass
class Trace:
    """All that a trial has recorded.

    Attributes:
        start: Checksums of the model's `state_dict` before the first step.
        steps: The steps that were completed.
        on_gpu: Whether it ran on a GPU.
        is_coarse: Whether the model computes in half precision.
        combines_rows: Whether `model_fn` calls `all_gather` or `all_reduce`.
        warnings: What torchest logged, each with the name of its logger.
        error: What ended the trial early, if anything did.
        is_refused: Whether that was a refusal of its input.
        results: Those of the checks that this trial made of its checkpoint, by name.
    """

    start: dict[str, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    on_gpu: bool = False
    is_coarse: bool = False
    combines_rows: bool = False
    warnings: list[tuple[str, str]] = field(default_factory=list)
    error: str | None = None
    is_refused: bool = False
    results: dict[str, Result] = field(default_factory=dict)


class Enough(Exception):
    """Ends a trial as a kill would, without a last checkpoint."""


class StepRecorder(Hook):
    """A hook that runs after the job's own hooks, and also wraps its `model_fn`.

    Args:
        model_fn: The job's `model_fn`.
        hooks: The job's hooks.
        steps: It raises `Enough` after this many steps.
        save_after: It requests a checkpoint after this many steps.
        dry: Whether to disable noise, and to record sketches instead of checksums.
    """

    def __init__(
        self, model_fn: UserFn, hooks: Sequence[Hook], steps: int, save_after: int | None, dry: bool
    ) -> None:
        self.trace = Trace()
        self._model_fn, self._hooks = model_fn, hooks
        self._steps, self._save_after, self._dry = steps, save_after, dry
        self._step = Step(0)
        self._no_noise: contextlib.ExitStack | None = None  # set from forward until the update

    def model_fn(self, **arguments: Any) -> EstimatorSpec:
        """Calls the job's `model_fn`, and notes what it was given."""
        if arguments["mode"] is not ModeKeys.TRAIN:
            return self._model_fn(**arguments)
        step, batch = self._step, (arguments["features"], arguments["labels"])
        if self._dry and 0 < len(step.rows) < _MOST_PARTIAL_SUMS:
            step.partial_sums.append(self._summarize(_gradients(arguments["model"])))
        step.rows.append(_rows(batch))
        step.batches.append(batch_checksum(batch))
        if self._dry and self._no_noise is None:
            self._no_noise = contextlib.ExitStack()
            self._no_noise.enter_context(WithoutNoise())
        before = generator_states()
        spec = self._model_fn(**arguments)
        step.draws |= generator_states() != before
        self.trace.combines_rows |= runtime_of(get_strategy()).current_replica().has_combined
        step.has_loss_weight = getattr(spec, "loss_weight", None) is not None
        step.is_summed = getattr(spec, "loss_reduction", None) == "sum"
        return spec

    def begin(self, run: Run) -> None:
        if self._dry:
            _perturb_zeros(run.model)
        state = _state(run.model)
        self.trace.start = tensor_checksums(state)
        self.trace.on_gpu = any(tensor.is_cuda for tensor in state.values())
        self.trace.is_coarse = any(tensor.dtype in _HALF_PRECISION for tensor in state.values())
        for layer in run.model.modules() if self._dry else ():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):  # autocast affects these
                layer.register_forward_hook(self._note_precision)

    def before_step(self, run: Run) -> None:
        held = (found for hook in self._hooks for found in _tensors(hook, type(hook).__name__))
        checksums = tensor_checksums(dict(held))
        self._step = Step(run.global_step + 1, dict(self._attributes(run)), checksums)
        if len(self.trace.steps) + 1 == self._save_after:
            run.request_checkpoint()

    def before_update(self, run: Run) -> None:
        self._close()
        step = self._step
        if self._dry:
            checksums = torch.tensor(step.batches, dtype=torch.int64)
            step.all_batches = get_strategy().gather(checksums).tolist()
        step.loss, step.gradients = run.loss or 0.0, self._summarize(_gradients(run.model))
        groups = [group for own in run.optimizers.values() for group in own.param_groups]
        step.rates = repr([batch_checksum(_settings(group)) for group in groups])

    def after_step(self, run: Run) -> None:
        self._step.state = self._summarize(_state(run.model))
        self.trace.steps.append(self._step)
        if run.is_chief and len(self.trace.steps) == self._steps:
            raise Enough

    def _close(self) -> None:
        if self._no_noise is not None:
            self._no_noise.close()
        self._no_noise = None

    def _summarize(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        if self._dry:
            return {name: sketch(whole(tensor)) for name, tensor in tensors.items()}
        return tensor_checksums(tensors)

    def _note_precision(self, layer: Any, inputs: Any, output: Any) -> None:
        self.trace.is_coarse |= getattr(output, "dtype", None) in _HALF_PRECISION

    def _attributes(self, run: Run) -> Iterator[tuple[str, int]]:
        """Checksums of plain attributes, which a checkpoint omits unless the user saves them."""
        owners: dict[str, Any] = {"": _variables(self._model_fn)}
        for name, layer in run.model.named_modules(prefix="model"):
            owners[name] = {**vars(layer), **dict(layer.named_buffers(recurse=False))}
        owners.update({type(hook).__name__: getattr(hook, "__dict__", {}) for hook in self._hooks})
        for owner, values in owners.items():
            for key, value in values.items():
                if _is_plain(value):
                    yield f"{owner}.{key}".lstrip("."), batch_checksum(_values(value), sampled=True)


class WarningLog(logging.Handler):
    """Adds torchest's warnings to a trace."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(logging.WARNING)
        self._trace = trace

    def emit(self, record: logging.LogRecord) -> None:
        self._trace.warnings.append((record.name, record.getMessage()))


def _perturb_zeros(model: torch.nn.Module) -> None:
    """Weights that start at 0, as LoRA's do, would hide how the loss depends on other layers."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        is_trained = parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
        if is_trained and parameter.ndim > 1 and len(parameter) and not whole(parameter).any():
            values = torch.randn(parameter.shape, generator=generator) / 10
            rows = own_rows(parameter) if is_sharded(parameter) else range(len(parameter))
            local(parameter.detach()).copy_(values[rows.start : rows.stop])


def _tensors(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a hook holds: by themselves, in a dict, or in a module."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, torch.nn.Module):
        yield from ((f"{path}.{name}", tensor) for name, tensor in _state(value).items())
    elif isinstance(value, Hook | dict) and depth < 3:
        for key, item in (value if isinstance(value, dict) else vars(value)).items():
            yield from _tensors(item, f"{path}.{key}", depth + 1)
    elif isinstance(value, list | tuple) and depth < 3:
        for number, item in enumerate(value):
            if getattr(item, "ndim", 0):  # a list of scalars is a log, which no answer depends on
                yield from _tensors(item, f"{path}[{number}]", depth + 1)


def _variables(model_fn: UserFn) -> dict[str, Any]:
    """The global and closure variables that `model_fn` uses."""
    if not inspect.isfunction(model_fn.fn):
        return {}
    found = inspect.getclosurevars(model_fn.fn)
    return {**found.globals, **found.nonlocals}


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list | tuple) and depth < 2:
        return all(_is_plain(item, depth + 1) for item in _values(value)[:4])
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value)
    return isinstance(value, int | float | str | np.ndarray | np.generic | None)


def _values(value: Any) -> Any:
    return list(value.values()) if isinstance(value, dict) else value


def _settings(group: dict[str, Any]) -> list[Any]:
    return [value for key, value in sorted(group.items()) if key != "params" and _is_plain(value)]


def _rows(batch: Any) -> int:
    try:
        return measure(batch).rows
    except InputError:  # a sharded input may have batches of any kind
        return nest.count_rows(batch, strict=False)


def _gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def _state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: value
        for name, value in model.state_dict().items()
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    }
