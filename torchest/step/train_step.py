"""One process's model, optimizers and schedules, and the arithmetic of a step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from torchest.core import nest
from torchest.core.errors import ModelFnError, suggest
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys, loss_weight
from torchest.core.model_fn import ModelFnModule, check_ownership, graph_nodes
from torchest.distribute.lockstep import MicroBatch, MicroBatcher
from torchest.optim.fused import fast_optimizer_step
from torchest.optim.lr_schedulers import LRSchedulers
from torchest.optim.modes import with_modes


@dataclass
class LossTotals:
    """What the calls of `model_fn` in one step add up to, on one replica or on all.

    Attributes:
        loss: The sum of the losses: each times its weight, unless they are `summed`.
        weight: The sum of their weights.
        summed: Whether the losses are sums and not means.
        optimize: The optimizers that were asked for.
        spec: This replica's last `EstimatorSpec`.
    """

    loss: Any = 0.0
    weight: float = 0.0
    summed: bool = False
    optimize: set[str] = field(default_factory=set)
    spec: EstimatorSpec | None = None

    @property
    def batch_loss(self) -> Any:
        """The loss that one call on all the rows would have returned."""
        return self.loss / self.weight if self.weight and not self.summed else self.loss


class Learner:
    """A model in training.

    Attributes:
        module: The model with its `model_fn`.
        forward: What to call in order to run `module`, which may be a compiled form of it.
        optimizers: The optimizers, by name.
        schedules: Their learning-rate schedules.
        micro_batch_size: The most rows for one call of `model_fn`.
        fast_paths: See `RunConfig`.
        scaler: Scales the loss under fp16; otherwise None.
        is_reentrant: Whether a backward pass has been seen to run further ones inside it, as
            reentrant activation checkpointing does.
    """

    def __init__(
        self,
        module: ModelFnModule,
        optimizers: dict[str, Optimizer],
        schedules: LRSchedulers,
        *,
        fast_paths: bool = False,
        compile: bool = False,
        scale_loss: bool = False,
        clip_grad_norm: float | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        self.module, self.model = module, module.model
        self.forward: Callable[..., EstimatorSpec] = torch.compile(module) if compile else module
        self.optimizers, self.schedules = optimizers, schedules
        self.micro_batch_size, self.fast_paths = micro_batch_size, fast_paths
        self.parameters = list(module.model.parameters())
        self.scaler = torch.amp.GradScaler(module.device.type) if scale_loss else None
        self._steps = {
            n: fast_optimizer_step(o) if fast_paths else o.step for n, o in optimizers.items()
        }
        self._clip_grad_norm = clip_grad_norm
        self._checked: set[tuple[str, ...]] = set()
        self.is_reentrant = False
        for optimizer in with_modes(optimizers.values()):
            optimizer.train()

    def backward(
        self,
        batcher: MicroBatcher,
        micro_batches: list[MicroBatch],
        step: int,
        nominal_weight: float | None,
        *,
        forward: Callable[..., EstimatorSpec] | None = None,
        on_device: bool = False,
        inspect: bool = False,
    ) -> LossTotals:
        """Runs forward and backward on each piece, and leaves the sum of the gradients.

        The total weight of a step is known only when all pieces on all replicas have run. So each
        loss counts as `weight / nominal_weight`, and `normalize` corrects for the guess. None
        says that there is just one piece. The total loss is a float, or, if `on_device`, a tensor
        that nothing has waited for. If `inspect`, the graph of each loss is checked too.
        """
        for parameter in self.parameters:
            parameter.grad = None
        totals = LossTotals()
        for features, labels, rows in batcher.run(micro_batches):
            spec = (forward or self.forward)(features, labels, ModeKeys.TRAIN, step)
            loss: Any = spec.loss
            # The other replicas' gradients for our rows arrive in the collectives' backward pass.
            collectives = batcher.take_collectives()
            if not rows:
                zero = [loss * 0] if batcher.backward_waits else []
                if zero or collectives:
                    torch.autograd.backward([*zero, *collectives])
                continue
            if nominal_weight is not None:
                batcher.checks.check_batch(spec, features, labels)
            if inspect and loss.requires_grad:
                self.is_reentrant |= any("Checkpoint" in n.name() for n in graph_nodes(loss))
                if nominal_weight is not None:
                    batcher.checks.check_loss(spec, rows)
            optimize = self._optimizers_for(spec)
            weight, summed = loss_weight(spec, rows), spec.loss_reduction == "sum"
            is_first, totals.spec, totals.summed = totals.spec is None, spec, summed
            totals.optimize.update(optimize)
            if not weight:
                if collectives:
                    torch.autograd.backward(collectives)
                elif not self.is_reentrant:  # which torch.autograd.grad cannot go through
                    self._backward_of_nothing(loss)
                continue
            if optimize and optimize not in self._checked:
                self._check_first(loss, rows, is_first)
                self._checked.add(optimize)
            share = 1.0 if summed or nominal_weight is None else weight / nominal_weight
            scaled = loss if share == 1 else loss * share
            if loss.requires_grad:
                collectives.insert(0, self.scaler.scale(scaled) if self.scaler else scaled)
            if collectives:
                torch.autograd.backward(collectives)
            value = loss.detach().float() if on_device else loss.item()
            totals.loss += value * (1 if summed else weight)
            totals.weight += weight
        return totals

    def normalize(
        self, totals: LossTotals, nominal_weight: float | None, further: Sequence[torch.Tensor] = ()
    ) -> tuple[str, ...]:
        """Makes the summed gradients those of one batch. Returns the optimizers that will step."""
        if nominal_weight is not None and not totals.summed and totals.weight:
            _scale([*_gradients(self.parameters), *further], nominal_weight / totals.weight)
        names = tuple([name for name in self.optimizers if name in totals.optimize])
        if self.scaler is not None:
            self.scaler.scale(torch.ones((), device=self.module.device))  # sets it up, if need be
            names = tuple(name for name in names if _gradients(self._parameters_of([name])))
            for name in names:
                self.scaler.unscale_(self.optimizers[name])
        return names

    def clip(self, names: Sequence[str], further: Sequence[torch.Tensor] = ()) -> None:
        """Clips the gradients of the optimizers `names`, and `further` ones, by one norm."""
        if self._clip_grad_norm is None:
            return
        parameters = self._parameters_of(names)
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()  # or a row would count in parts
        if gradients := [*_gradients(parameters), *further]:
            norm = torch.nn.utils.get_total_norm(gradients)
            _scale(gradients, (self._clip_grad_norm / (norm + 1e-6)).clamp(max=1.0))

    def step(self, names: Sequence[str]) -> None:
        """Steps the optimizers `names`."""
        for name in names:
            if self.scaler is None:
                self._steps[name]()
            else:
                self.scaler.step(self.optimizers[name])
        if self.scaler is not None and names:
            self.scaler.update()

    def tensors(self) -> dict[str, torch.Tensor]:
        """All tensors of the model and of the optimizers."""
        found = dict(self.model.state_dict())
        for name, optimizer in self.optimizers.items():
            found.update(nest.named_leaves(optimizer.state_dict()["state"], name))
        return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}

    def is_idle(self) -> bool:
        """Whether schedules hold every learning rate at 0."""
        rates = [g.get("lr") for o in self.optimizers.values() for g in o.param_groups]
        return bool(self.schedules.schedulers) and all(rate == 0 for rate in rates)

    def _backward_of_nothing(self, loss: torch.Tensor) -> None:
        """Gives gradients of zero, as rows without weight do within a larger batch.

        Scaling would not do: a mean over nothing is NaN, and NaN times zero is still NaN.
        """
        if loss.requires_grad:
            trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
            found = torch.autograd.grad(loss, trainable, allow_unused=True)
            for parameter, gradient in zip(trainable, found, strict=True):
                if gradient is not None:
                    zeros = gradient.clone()
                    (zeros._values() if zeros.is_sparse else zeros).zero_()
                    parameter.backward(zeros)

    def _parameters_of(self, names: Sequence[str]) -> list[torch.Tensor]:
        groups = (group for name in names for group in self.optimizers[name].param_groups)
        return list({id(p): p for group in groups for p in group["params"]}.values())

    def _optimizers_for(self, spec: EstimatorSpec) -> tuple[str, ...]:
        if spec.optimize is None:
            return tuple(self.optimizers)
        names = (spec.optimize,) if isinstance(spec.optimize, str) else tuple(spec.optimize)
        for name in names:
            if name not in self.optimizers:
                raise ModelFnError(
                    f"EstimatorSpec(optimize={name!r}) names no optimizer. "
                    f"{suggest(name, self.optimizers)} To name optimizers, return a dict of them."
                )
        return names

    def _check_first(self, loss: torch.Tensor, rows: int, is_first: bool) -> None:
        if is_first and _gradients(self.parameters):
            raise ModelFnError(
                "model_fn called backward(). torchest runs backward and the update: return only "
                "the loss. For a gradient inside the loss, use torch.autograd.grad."
            )
        if not loss.requires_grad and not self._checked:
            raise ModelFnError(
                "The loss does not depend on any trainable parameter. Compute it with model_fn's "
                "`model` argument, outside torch.no_grad() and without detach()."
            )
        check_ownership(loss, self.model, rows)


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def _scale(gradients: list[torch.Tensor], factor: Any) -> None:
    if gradients and (isinstance(factor, torch.Tensor) or factor != 1):
        torch._foreach_mul_(gradients, factor)
