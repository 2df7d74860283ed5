"""The engine for replicas that take every step together, whether there are one or many."""

from typing import Any

from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.collectives.group import Group
from torchest.distribute.engine import ControlFlags, Engine, EngineSetup, StepDecision, StopReason
from torchest.distribute.input.sync_iterator import SyncInputIterator, different_lengths
from torchest.distribute.lockstep import LockstepBatcher
from torchest.distribute.replica import Replica
from torchest.step.buffer_backup import BufferBackup
from torchest.step.local_batch import LocalBatch
from torchest.step.reducer import Reducer, StepFlags
from torchest.step.train_step import StepResult, TrainStep


class SynchronousEngine(Engine):
    """The replicas' requests are summed with their gradients, so all make the same decision.

    Attributes:
        reader: This replica's input.
    """

    def __init__(self, replica: Replica, setup: EngineSetup, reducer: Reducer) -> None:
        state, plan = setup.state, setup.plan
        self._state, self._plan, self._group = state, plan, replica.group
        self._sharded = setup.inputs.sharded
        since = plan.first_epoch, state.step - plan.first_step
        self.reader = setup.reader or SyncInputIterator(
            setup.inputs, replica.group, state.input, since=since
        )
        self._reducer, self._is_recoverable = reducer, setup.is_recoverable
        self._backup = (setup.is_recoverable and BufferBackup(state.model)) or None
        batcher = LockstepBatcher(replica, state.model, setup.options.micro_batch_size)
        options = setup.options
        if setup.is_recoverable:  # it may be told to save while a step is half done
            options = options._replace(may_update_early=False)
        self._train_step = TrainStep(state, setup.module, options, batcher, reducer)
        self._flags = StepFlags()
        self._halting, self._is_mid_call = False, True

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self.reader.epoch

    def next_batch(self, control: ControlFlags) -> LocalBatch | None:
        self._halting = control.stop
        batch = self.reader.next()  # even when halting: the replicas compare their first batches
        return None if self._halting else batch

    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        if self._backup is not None:
            self._backup.save()
        try:
            totals = self._train_step.backward(batch, self.reader.template)
            preempt = control.preempt or control.overflow is not None
            requests = control.stop, control.checkpoint, preempt, self._group.has_applicants
            own = StepFlags(batch is not None, self._halting, *requests)
            self._flags = flags = self._train_step.reduce(totals, own)
        except RuntimeError:
            if self._backup is not None:
                self._backup.restore()
            raise
        control.checkpoint = False
        if flags.halt or not flags.has_batch:
            return None
        if not self._sharded and flags.has_batch != self._group.size:
            raise different_lengths()
        return self._train_step.normalize(totals)

    def apply(self, result: StepResult) -> None:
        self._train_step.clip(result)
        self._train_step.update(result)
        self.reader.advance()

    def end_step(self, control: ControlFlags) -> StepDecision:
        control.overflow = self._train_step.dynamic.overflow
        decision = self._decide(control)
        self._is_mid_call = decision.stop_reason in (None, StopReason.PREEMPTED)
        return decision

    def check(self) -> None:
        self._train_step.check()
        if self._is_recoverable:  # a replica that returns reads on from here
            self._state.input = self.reader.position(self._is_mid_call)

    def detach(self, group: Group) -> None:
        """Leaves the group for a stand-in. Only `snapshot` and `close` may follow."""
        self._group = group
        self.reader.detach(group)
        self._reducer.close()

    def snapshot(self, tensors: bool = True) -> Snapshot:
        self._state.input = self.reader.position(self._is_mid_call)
        return self._state.state_dict(self._group)

    def finish(self, result: Any) -> Any:
        return self._group.broadcast(result)

    def close(self) -> None:
        self.reader.close()
        self._reducer.close()

    def _decide(self, control: ControlFlags) -> StepDecision:
        flags, plan, step = self._flags, self._plan, self._state.step
        stop, save, preempt = bool(flags.stop), bool(flags.checkpoint), bool(flags.preempt)
        if self._group.size == 1:  # with no one to agree with, the latest requests count at once
            stop, save = control.stop, save or control.checkpoint
            preempt = control.preempt or control.overflow is not None
            control.checkpoint = False
        if flags.has_batch and not flags.halt:
            if step == plan.last_step:
                return StepDecision(True, StopReason.STEPS)
            save = save or plan.saves_at_step(step)
        elif not flags.halt:
            was_empty = not self.reader.is_mid_pass
            self.reader.next_epoch()
            if not was_empty:
                self._state.lr_schedulers.after_epoch()
            if was_empty or self.epoch == plan.end_epoch:
                return StepDecision(True, StopReason.INPUT)
            save = save or plan.saves_at_epoch(self.epoch)
        if stop or preempt:
            return StepDecision(True, StopReason.STOPPED if stop else StopReason.PREEMPTED)
        return StepDecision(save, regroup=bool(flags.regroup))
