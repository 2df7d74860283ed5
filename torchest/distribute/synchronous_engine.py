"""The engine for replicas that take every step together, be they one or many."""

import contextlib
import copy
from typing import Any, NamedTuple

import torch

from torchest.checkpoint.layout import MODEL, OPTIMIZER
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.saver import Snapshot
from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.errors import ModelFnError
from torchest.distribute.engine import (
    ControlFlags,
    Engine,
    EngineSetup,
    StepDecision,
    StepResult,
    StopReason,
)
from torchest.distribute.input.replica_input import LocalBatch
from torchest.distribute.input.sync_iterator import SyncInputIterator, different_lengths
from torchest.distribute.lockstep import MicroBatch, MicroBatcher
from torchest.distribute.mirrored.ddp_reducer import DDPReducer
from torchest.distribute.mirrored.drift_check import DriftCheck
from torchest.distribute.replica import Replica
from torchest.optim.modes import evaluation_weights, with_modes
from torchest.state.model_state import capture_model, restore_model
from torchest.state.optimizer_state import OptimizerState
from torchest.step.nan_guard import CHECK_STEPS, DeviceNanGuard
from torchest.step.train_step import LossTotals

# Stands in for a step's weight when replicas cannot know it beforehand. It is near enough to keep
# fp16 gradients in range, and dividing by a power of two is exact.
_UNKNOWN_WEIGHT = 1024.0
# The checks that cost a walk over the model or its graph run in the first rounds, and then rarely.
_FIRST_INSPECTED, _INSPECTED_EVERY = 4, 500


class _StepFlags(NamedTuple):
    """What each replica says in a round, and then the sum of what all said."""

    has_batch: float = 0
    halt: float = 0  # asked to stop before this round began, so the round does not count
    stop: float = 0
    checkpoint: float = 0
    preempt: float = 0
    loss: float = 0
    weight: float = 0
    summed: float = 0
    has_findings: float = 0  # of `SplitChecks`


class SynchronousEngine(Engine):
    """Each round ends in one all-reduce, after which every replica knows the same."""

    def __init__(self, replica: Replica, setup: EngineSetup) -> None:
        self.step = setup.step
        self._group, self._plan, self._learner = replica.group, setup.plan, setup.learner
        self._sharded = setup.inputs.sharded
        since = setup.plan.first_epoch, setup.step - setup.plan.first_step
        self._reader = SyncInputIterator(setup.inputs, replica.group, setup.position, since=since)
        self._replica, self._rounds = replica, 0
        learner, model = setup.learner, setup.learner.model
        self._optimizers = OptimizerState(learner)
        if setup.checkpoint is not None:
            checkpoint = Checkpoint(setup.checkpoint)
            restore_model(model, checkpoint, replica.group)
            self._optimizers.restore(
                setup.state["training"], checkpoint.path, checkpoint, self.step
            )
        self._batcher = MicroBatcher(replica, model, learner.micro_batch_size)
        self._step_flags, self._goes_on = _StepFlags(), True
        self._halting = self._stepped = False
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._guard: DeviceNanGuard | None = None
        optimizers = learner.optimizers.values()
        needs_loss = replica.group.size > 1 or learner.scaler or learner.schedules.needs_loss
        if (
            learner.fast_paths
            and not needs_loss
            and DeviceNanGuard.can_guard(optimizers, replica.device)
        ):
            self._guard = DeviceNanGuard(optimizers, replica.device, self.step)
        self._sum: DDPReducer | None = None
        self._check_drift: DriftCheck | None = None
        if isinstance(replica.group, ProcessGroup):
            self._mirror_model()
            self._check_drift = DriftCheck(model, replica.group)
            step_flags = len(_StepFlags._fields) + len(learner.optimizers) + self._group.size
            self._sum = DDPReducer(
                replica.group, model, learner.forward, replica.device, step_flags
            )

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self._reader.epoch

    def next_batch(self, control: ControlFlags) -> LocalBatch | None:
        self._halting = control.stop
        batch = self._reader.next()  # even when halting: the replicas compare their first batches
        return None if self._halting else batch

    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        learner, batcher = self._learner, self._batcher
        micro_batches = batcher.micro_batches(batch, self._reader.template) or []
        inspect = self._rounds < _FIRST_INSPECTED or self._rounds % _INSPECTED_EVERY == 0
        nominal: float | None = None
        if self._sum is not None or len(micro_batches) > 1:
            nominal = (batch.whole_rows if batch else None) or _UNKNOWN_WEIGHT
        # DDP reduces during the backward pass. That needs each gradient to be ready only once, and
        # no other collective meanwhile. The first round shows whether the model allows it.
        overlaps = self._rounds and len(micro_batches) == 1 and not learner.is_reentrant
        forward = None
        if self._sum is not None and overlaps and not self._replica.has_combined:
            forward = self._sum.forward
        with (
            self._watching_layers(batch, micro_batches) if inspect else contextlib.nullcontext(),
            batcher,
        ):
            totals = learner.backward(
                batcher,
                micro_batches,
                self.step,
                nominal,
                forward=forward,
                on_device=self._guard is not None,
                inspect=inspect,
            )
        if self._sum is not None and totals.spec is not None:
            batcher.checks.check_count(totals.spec, batch)
        if self._replica.has_combined and len(micro_batches) > 1:
            batcher.checks.note_gather()
        self._rounds += 1

        self._step_flags = _StepFlags(
            has_batch=batch is not None,
            halt=self._halting,
            stop=control.stop,
            checkpoint=control.checkpoint,
            preempt=control.preempt,
            loss=totals.loss,
            weight=totals.weight,
            summed=totals.summed,
            has_findings=batcher.checks.has_news,
        )
        control.checkpoint = False
        if self._sum is not None:
            self._meet(self._sum, totals, under_ddp=forward is not None)
        if self._step_flags.has_findings:
            batcher.checks.report()
        self._stepped = bool(self._step_flags.has_batch and not self._step_flags.halt)
        if not self._stepped:
            return None
        if not self._sharded and self._step_flags.has_batch != self._group.size:
            raise different_lengths()
        loss = totals.batch_loss
        if self._guard is not None:
            self._guard.watch(torch.as_tensor(loss, device=learner.module.device))
        return StepResult(loss, learner.normalize(totals, nominal), totals.spec, {})

    def apply(self, update: StepResult) -> None:
        self._learner.clip(update.optimize)
        self._learner.step(update.optimize)
        self._learner.schedules.after_step(update.loss)
        self._reader.advance()
        self.step += 1
        if self._check_drift is not None and self._rounds == 1:  # long before the first checkpoint
            self._check_drift(self.step)

    def end_step(self, control: ControlFlags) -> StepDecision:
        decision = self._decide(control)
        if self._guard is not None and (decision.save or self.step % CHECK_STEPS == 0):
            self._guard.check()
        if self._check_drift is not None and decision.save:
            self._check_drift(self.step)
        self._goes_on = decision.stop_reason in (None, StopReason.PREEMPTED)
        return decision

    def snapshot(self, tensors: bool = True) -> Snapshot:
        optimizers = self._learner.optimizers.values()
        with evaluation_weights(optimizers):
            model_tensors, model = capture_model(self._learner.model, self._group)
            if with_modes(optimizers):
                model_tensors = copy.deepcopy(model_tensors)
        optimizer_tensors, training = self._optimizers.capture()
        position = self._reader.position(is_mid_call=self._goes_on)
        state = {"model": model, "training": training, "input": position.to_state()}
        return Snapshot(self.step, {MODEL: model_tensors, OPTIMIZER: optimizer_tensors}, state)

    def finish(self, result: Any) -> Any:
        return self._group.broadcast(result)

    def close(self) -> None:
        self._reader.close()

    def _watching_layers(self, batch: LocalBatch | None, micro_batches: list[MicroBatch]) -> Any:
        if self._group.size == 1 and len(micro_batches) < 2:
            return contextlib.nullcontext()
        # A hook on a layer would make torch compile the model once more.
        is_sliced = len(micro_batches) > 1 or (not self._sharded and batch is not None)
        is_eager = self._learner.forward is self._learner.module
        rows = [micro_batch.rows for micro_batch in micro_batches if micro_batch.rows]
        may_cut = self._learner.micro_batch_size is not None
        return self._batcher.checks.watching_layers(rows, is_sliced and is_eager, may_cut)

    def _decide(self, control: ControlFlags) -> StepDecision:
        step_flags, plan = self._step_flags, self._plan
        stop, save, preempt = (
            bool(step_flags.stop),
            bool(step_flags.checkpoint),
            bool(step_flags.preempt),
        )
        if self._group.size == 1:  # with no one to agree with, the latest requests count at once
            stop, save, preempt = control.stop, save or control.checkpoint, control.preempt
            control.checkpoint = False
        if self._stepped:
            if self.step == plan.last_step:
                return StepDecision(True, StopReason.STEPS)
            save = save or plan.saves_at_step(self.step)
        elif not step_flags.halt:
            was_empty = not self._reader.is_mid_pass
            self._reader.next_epoch()
            if not was_empty:
                self._learner.schedules.after_epoch()
            if was_empty or self.epoch == plan.end_epoch:
                return StepDecision(True, StopReason.INPUT)
            save = save or plan.saves_at_epoch(self.epoch)
        if stop or preempt:
            return StepDecision(True, StopReason.STOPPED if stop else StopReason.PREEMPTED)
        return StepDecision(save)

    def _meet(self, gradients: DDPReducer, totals: LossTotals, under_ddp: bool) -> None:
        names = list(self._learner.optimizers)
        # Buffers come from the first replica that has the right ones: usually the chief.
        offer = [0.0] * self._group.size
        offer[self._group.rank] = 2 if self._halting else totals.spec is not None
        optimize = [name in totals.optimize for name in names]
        sums = gradients.finish([*self._step_flags, *optimize, *offer], under_ddp)
        self._step_flags = step_flags = _StepFlags(*sums[: len(self._step_flags)])
        totals.loss, totals.weight, totals.summed = (
            step_flags.loss,
            step_flags.weight,
            bool(step_flags.summed),
        )
        totals.optimize = {
            n for n, count in zip(names, sums[len(step_flags) :], strict=False) if count
        }
        offers = sums[-self._group.size :]
        if any(offers) and self._buffers:
            self._group.broadcast_(self._buffer_values(), offers.index(max(offers)))

    def _buffer_values(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._buffers]

    def _mirror_model(self) -> None:
        parameters = dict(self._learner.model.named_parameters())
        tensors = [*parameters.values(), *self._buffer_values()]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ModelFnError(
                "The model has lazy parameters, which replicas cannot share. Give the layers "
                "their sizes, or run the model once on an example in its factory."
            )
        own = [list(parameters), [(t.shape, t.dtype, t.requires_grad) for t in tensors]]
        everyone = self._group.all_gather(own)
        if others := [rank for rank, other in enumerate(everyone) if other != everyone[0]]:
            raise ModelFnError(
                f"Ranks 0 and {others[0]} built different models. Give every task the same code "
                "and the same params."
            )
        self._group.broadcast_(tensors)
