"""`TrainStep`: the arithmetic of one step, the same under every strategy."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchest.core.errors import ModelFnError, suggest
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys, loss_weight
from torchest.core.model_fn import ModelFnModule, check_ownership, graph_nodes
from torchest.core.phases import phase
from torchest.optim.fused import fast_optimizer_step
from torchest.state.train_state import TrainState
from torchest.step.dynamic_step import DynamicStep
from torchest.step.gradients import (
    backward_zeros,
    clip_norm_,
    gradients_of,
    scale_,
    without_gradient,
)
from torchest.step.local_batch import LocalBatch
from torchest.step.micro_batches import MicroBatch, MicroBatcher
from torchest.step.nan_guard import CHECK_STEPS, guard_for
from torchest.step.reducer import Forward, LossTotals, Reducer, StepFlags
from torchest.step.shortcut_choice import choose_shortcuts
from torchest.step.step_options import StepOptions

# Stands in for a step's weight when replicas cannot know it beforehand. It is near enough to keep
# fp16 gradients in range, and dividing by a power of two is exact.
_UNKNOWN_WEIGHT = 1024.0
# The checks that walk the model or its graph run in the first steps, and then rarely.
_FIRST_INSPECTED, _INSPECTED_EVERY = 4, 500
_NOTHING = contextlib.nullcontext()


class StepResult(NamedTuple):
    """A step whose gradients are ready.

    Attributes:
        loss: The loss of all the rows that the gradients come from. It is a float, or a tensor if
            a `DeviceNanGuard` keeps a NaN from being saved.
        optimize: The optimizers that are to step.
        spec: This replica's last `EstimatorSpec`, or None if it had no rows.
        curves: Further numbers for TensorBoard.
    """

    loss: Any
    optimize: tuple[str, ...]
    spec: EstimatorSpec | None
    curves: dict[str, float]


class TrainStep:
    """Trains `state`. One step is `backward`, `reduce`, `normalize`, `clip` and `update`.

    Attributes:
        dynamic: The same for the dynamic tables. It is false if there are none.
    """

    def __init__(
        self,
        state: TrainState,
        module: ModelFnModule,
        options: StepOptions,
        batcher: MicroBatcher,
        reducer: Reducer,
    ) -> None:
        self._state, self._options, self._device = state, options, module.device
        self._batcher, self._checks, self._reducer = batcher, batcher.checks, reducer
        self._forward: Forward = torch.compile(module) if options.compile else module
        self.dynamic = DynamicStep(state, options.max_table_bytes)
        self._has_tables = bool(self.dynamic)
        if self._checks.logs:
            self.dynamic.warn_of_mistakes()
        self._shortcuts = choose_shortcuts(state, module, options, reducer)
        self._has_updated = False  # whether a shortcut has made this step's update already
        self._parameters = list(state.model.parameters())
        self._optimizer_steps = {
            name: fast_optimizer_step(optimizer) if options.fast_paths else optimizer.step
            for name, optimizer in state.optimizers.items()
        }
        self._checked: set[tuple[str, ...]] = set()
        self._is_reentrant = False  # whether backward nests, as in reentrant checkpointing
        self._attempts = 0
        self._guard = guard_for(state, self._device, options) if reducer.is_local else None

    def backward(self, batch: LocalBatch | None, template: Any = None) -> LossTotals:
        """Runs forward and backward on each micro-batch. `template` is a batch of no rows."""
        batcher, reducer, attempt = self._batcher, self._reducer, self._attempts
        micro_batches = batcher.micro_batches(batch, template) or []
        totals, is_whole, is_cut = LossTotals(), len(micro_batches) == 1, len(micro_batches) > 1
        if is_cut or reducer.sums_replicas:
            totals.nominal_weight = (batch.whole_rows if batch else None) or _UNKNOWN_WEIGHT
        # Reducing during backward needs each gradient to be ready only once, and no other
        # collective meanwhile. The first step shows whether the model allows it.
        is_plain = attempt > 0 and not (self._is_reentrant or batcher.reduces_after_backward)
        inspect = attempt < _FIRST_INSPECTED or attempt % _INSPECTED_EVERY == 0
        watches = inspect and totals.nominal_weight is not None
        self._has_updated = False
        if self._state.averages is not None:
            self._state.averages.before_step()
        for parameter in self._parameters:
            parameter.grad = None
        with (
            self.dynamic.recording() if self._has_tables else _NOTHING,
            self._watching(batch, micro_batches) if watches else _NOTHING,
            batcher,
        ):
            is_done = is_whole and self._take_shortcut(micro_batches[0], totals, watches)
            forward = reducer.wrap_forward(self._forward, is_plain and is_whole and not is_done)
            for micro_batch in batcher.run([] if is_done else micro_batches):
                with _NOTHING if micro_batch.rows else self.dynamic.standing_in():
                    self._accumulate(forward, micro_batch, totals, inspect)
        if reducer.sums_replicas and totals.spec is not None:
            self._checks.check_count(totals.spec, batch)
        if is_cut and batcher.has_combined:
            self._checks.note_gather()
        self._attempts += 1
        return totals

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        """Sums the gradients, `totals` and `flags` over the replicas."""
        if self._checks.has_news:
            flags = flags._replace(has_findings=True)
        with phase("reduction"):
            reduced = self._reducer.reduce(totals, flags)
            if self._has_tables:
                self.dynamic.reduce(self._reducer.all_gather)
        if reduced.has_findings:
            self._checks.report()
        return reduced

    def normalize(self, totals: LossTotals) -> StepResult:
        """Turns the summed gradients into those of one call of `model_fn` on all the rows."""
        optimizers, scaler, loss = self._state.optimizers, self._state.scaler, totals.batch_loss
        if self._has_tables:
            self.dynamic.stage()
        if totals.nominal_weight is not None and not totals.summed and totals.weight:
            gradients = [*gradients_of(self._parameters), *self._remote_gradients()]
            scale_(gradients, totals.nominal_weight / totals.weight)
        names = tuple([name for name in optimizers if name in totals.optimize])
        if scaler is not None:
            scaler.scale(torch.ones((), device=self._device))  # its first call sets it up
            names = tuple(name for name in names if gradients_of(self._parameters_of([name])))
            for name in names:
                self._reducer.unscale(scaler, optimizers[name])
        if self._guard is not None:
            self._guard.watch(torch.as_tensor(loss, device=self._device))
        return StepResult(loss, names, totals.spec, {})

    def clip(self, result: StepResult) -> None:
        """Clips the gradients of all optimizers that are to step, by one norm."""
        if (max_norm := self._options.clip_grad_norm) is not None and not self._has_updated:
            remote = self._remote_gradients(result.optimize)
            clip_norm_(self._parameters_of(result.optimize), remote, max_norm, self._reducer.norm)

    def update(self, result: StepResult) -> None:
        """Steps the optimizers and the schedulers, and counts the step."""
        state, scaler = self._state, self._state.scaler
        with self.dynamic.updating(result.optimize) if self._has_tables else _NOTHING:
            for name in () if self._has_updated else result.optimize:
                if scaler is None:
                    self._optimizer_steps[name]()
                else:
                    scaler.step(state.optimizers[name])
        if scaler is not None and result.optimize:
            scaler.update()
        if state.averages is not None:
            state.averages.after_step()
        state.lr_schedulers.after_step(result.loss)
        state.step += 1
        if self._guard is not None and state.step % CHECK_STEPS == 0:
            self._guard.check()

    def check(self) -> None:
        """Raises if a NaN loss has gone unnoticed, or if the replicas have drifted apart."""
        if self._guard is not None:
            self._guard.check()
        self._reducer.check_replicas(self._state.step)

    def _take_shortcut(self, micro_batch: MicroBatch, totals: LossTotals, watches: bool) -> bool:
        features, labels, rows = micro_batch
        for shortcut in self._shortcuts if rows else ():
            stands_aside = watches and shortcut.yields_to_checks
            if not stands_aside and (spec := shortcut.run(features, labels, self._state.step)):
                break
        else:
            return False
        self._has_updated = shortcut.has_updated
        weight = self._count(spec, micro_batch, totals)
        if not weight:
            for gradient in gradients_of(self._parameters):
                gradient.zero_()
        elif totals.nominal_weight is not None and not totals.summed:
            scale_(gradients_of(self._parameters), weight / totals.nominal_weight)
        self._add_loss(spec, weight, totals)
        return True

    def _accumulate(
        self, forward: Forward, micro_batch: MicroBatch, totals: LossTotals, inspect: bool
    ) -> None:
        (features, labels, rows), nominal = micro_batch, totals.nominal_weight
        with phase("forward"):
            spec = forward(features, labels, ModeKeys.TRAIN, self._state.step)
        loss: Any = spec.loss
        # The other replicas' gradients for our rows arrive in the collectives' backward pass.
        roots = self._batcher.take_collectives()
        if not rows:
            roots += self._nested_roots(loss)
            if self._batcher.backward_has_collectives:
                self._reducer.backward_without_loss(loss, roots, has_rows=False)
            elif roots:
                torch.autograd.backward(roots)
            return
        if inspect and loss.requires_grad:
            self._is_reentrant |= _nests_backward(loss)
            if nominal is not None:
                self._checks.check_loss(spec, rows)
        is_first, optimize = totals.spec is None, self._optimizers_for(spec)
        weight = self._count(spec, micro_batch, totals)
        if not weight:
            roots += self._nested_roots(loss)
            if self._batcher.backward_has_collectives:
                self._reducer.backward_without_loss(loss, roots, has_rows=True)
            elif roots:
                torch.autograd.backward(roots)
            elif loss.requires_grad and not self._is_reentrant:  # autograd.grad refuses nesting
                backward_zeros(loss, [*self._parameters, *self.dynamic.leaves()])
            return
        if optimize and optimize not in self._checked:
            self._check_loss(loss, rows, is_first)
            self._checked.add(optimize)
        if loss.requires_grad:
            share = 1.0 if totals.summed or nominal is None else weight / nominal
            scaled, scaler = loss if share == 1 else loss * share, self._state.scaler
            roots.insert(0, scaler.scale(scaled) if scaler else scaled)
        if roots:
            with phase("backward"):
                torch.autograd.backward(roots)
        self._add_loss(spec, weight, totals)

    def _nested_roots(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """Leads to the collectives under a reentrant checkpoint, which have no handles yet."""
        is_needed = self._batcher.synchronizes_layers and _nests_backward(loss)
        return [without_gradient(loss)] if is_needed else []

    def _count(self, spec: EstimatorSpec, micro_batch: MicroBatch, totals: LossTotals) -> float:
        """Notes what `spec` asks for, and returns the weight of its loss."""
        if totals.nominal_weight is not None:
            self._checks.check_batch(spec, micro_batch.features, micro_batch.labels)
        totals.spec, totals.summed = spec, spec.loss_reduction == "sum"
        totals.optimize.update(self._optimizers_for(spec))
        return loss_weight(spec, micro_batch.rows)

    def _add_loss(self, spec: Any, weight: float, totals: LossTotals) -> None:
        if weight:
            value = spec.loss.item() if self._guard is None else spec.loss.detach().float()
            totals.loss += value * (1 if totals.summed else weight)
            totals.weight += weight

    def _watching(self, batch: LocalBatch | None, micro_batches: list[MicroBatch]) -> Any:
        is_sliced = len(micro_batches) > 1 or (batch is not None and batch.whole_rows is not None)
        # A hook on a layer would make torch compile the model once more.
        hooks_layers = is_sliced and not self._options.compile
        rows = [micro_batch.rows for micro_batch in micro_batches if micro_batch.rows]
        return self._checks.watching_layers(rows, hooks_layers, self._batcher.size is not None)

    def _remote_gradients(self, optimizers: Sequence[str] | None = None) -> list[torch.Tensor]:
        by_id = self.dynamic.remote_gradients(optimizers).values()
        return [*self._reducer.remote_gradients(optimizers), *(own.values for own in by_id)]

    def _parameters_of(self, names: Sequence[str]) -> list[torch.Tensor]:
        groups = (group for name in names for group in self._state.optimizers[name].param_groups)
        return list({id(p): p for group in groups for p in group["params"]}.values())

    def _optimizers_for(self, spec: EstimatorSpec) -> tuple[str, ...]:
        optimizers = self._state.optimizers
        if spec.optimize is None:
            return tuple(optimizers)
        names = (spec.optimize,) if isinstance(spec.optimize, str) else tuple(spec.optimize)
        for name in names:
            if name not in optimizers:
                raise ModelFnError(
                    f"EstimatorSpec(optimize={name!r}) names no optimizer. "
                    f"{suggest(name, optimizers)} To name optimizers, return a dict of them."
                )
        return names

    def _check_loss(self, loss: torch.Tensor, rows: int, is_first: bool) -> None:
        if is_first and gradients_of(self._parameters):
            raise ModelFnError(
                "model_fn called backward(). torchest runs backward and the update: return only "
                "the loss. For a gradient inside the loss, use torch.autograd.grad."
            )
        if not loss.requires_grad and not self._checked:
            raise ModelFnError(
                "The loss does not depend on any trainable parameter. Compute it with model_fn's "
                "`model` argument, outside torch.no_grad() and without detach()."
            )
        check_ownership(loss, self._state.model, rows)


def _nests_backward(loss: torch.Tensor) -> bool:
    return any("Checkpoint" in node.name() for node in graph_nodes(loss))
