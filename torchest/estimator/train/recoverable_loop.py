"""The training loop of a replica whose state outlives its group."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.collectives.group import DetachedGroup
from torchest.core import seeds
from torchest.distribute.engine import StepDecision
from torchest.distribute.input.sync_iterator import InputHandover, SyncInputIterator
from torchest.distribute.replica import Replica
from torchest.distribute.synchronous_engine import SynchronousEngine
from torchest.estimator.hooks import chief_only_state
from torchest.estimator.train.handover import Handover, Position, Survivor, first_difference
from torchest.estimator.train.loop import TrainLoop
from torchest.estimator.train.resume import ResumePlan
from torchest.estimator.train.startup import open_input
from torchest.state.call_state import CallState, Phase
from torchest.state.finite_check import FiniteCheck


class Briefing(NamedTuple):
    """What the source of a handover tells the others, apart from its `TrainState`.

    Attributes:
        resume: How the call began.
        report: The source's own report.
        input: Where the input stands.
        pending: What is still to be done about the last step.
        must_rewrite: Whether that step's checkpoint may lack what hooks did after its evaluation.
        loss: The last step's loss.
        finite: Knows which weights were not finite when the call began.
    """

    resume: ResumePlan
    report: Survivor
    input: InputHandover
    pending: StepDecision | None
    must_rewrite: bool
    loss: float | None
    finite: FiniteCheck


@dataclasses.dataclass
class _BegunStep:
    """A step whose `before_step` has run. If it is taken again, that is not repeated."""

    random_state: Any
    stop: bool = False  # a request that must not call this step off


class RecoverableLoop(TrainLoop):
    """A loop that can be suspended by a fault, and continued in a new group.

    Attributes:
        start_up: Set if building the model, the input or the hooks has called a collective.
    """

    start_up: str | None = None
    _engine: SynchronousEngine
    _begun: _BegunStep | None = None
    _differs: str | None = None
    _slot = 0, 0

    def suspend(self) -> bool:
        """Leaves the group. Returns whether the state is whole: no update is half made."""
        if not self._is_whole:
            return False
        group = DetachedGroup(self._replica.group)
        self._replica = dataclasses.replace(self._replica, group=group)
        self._engine.detach(group)
        self._defer_stop()
        if self._state.step == self._job.limits.max_steps:
            self._checkpoints.wait()  # so that the task sees that training is over
        return True

    def report(self) -> Survivor:
        """What this replica holds."""
        state, call = self._state, self._state.call
        return Survivor(
            call.id,
            Position(state.step, self._engine.epoch, call.last_evaluated, call.phase),
            is_mid_step=self._begun is not None,
            is_saving=self._pending is not None,
            slot=self._slot,
            checksums=state.checksums(),
            differs=self._differs,
            chief_only=chief_only_state(self._job.hooks),
            start_up=self.start_up,
        )

    def briefing(self, report: Survivor) -> Briefing:
        """What the others need to know, if this replica is the source."""
        position = self._engine.reader.hand_over(self._state.input)
        rest = self._pending, self._must_rewrite, self._run.loss, self._finite
        return Briefing(self._resume, report, position, *rest)

    def state_dict(self) -> Snapshot:
        """This replica's own `TrainState`, while it is suspended."""
        return self._state.state_dict(self._replica.group)

    def take_over(self, snapshot: Snapshot, briefing: Briefing, is_new: bool) -> None:
        """Replaces the state with the source's, while it is suspended. No collective is called."""
        state, run, group = self._state, self._run, self._replica.group
        has_begun_last_step = not is_new and state.step + 1 == snapshot.step

        def load() -> None:
            state.load_state_dict(snapshot, group)
            state.hooks.after_begin(is_interrupted_call=False, warns=False)

        def catch_up(call_hooks: Callable[[], None]) -> None:
            # The hooks see the step, but the source's state already has their effect.
            call_hooks()
            load()

        self._is_whole, self._finite = False, briefing.finite
        self._differs, self._begun = briefing.report.differs, None
        self._control.stop |= CallState.from_state(snapshot.values["call"]).phase >= Phase.STOPPING
        run.global_step, run.epoch = snapshot.step, briefing.report.position.epoch
        if is_new:
            self._begin_hooks(is_interrupted_call=True)
            if self._job.evaluator is not None:
                self._job.evaluator.begin(None, self._job.heartbeat)
            self._checkpoints.take_over()
        else:
            load()
        if has_begun_last_step and self._hooks.listen_to("after_step"):
            run.loss = briefing.loss
            catch_up(self._hooks.after_step)
        if briefing.report.is_mid_step:
            self._seed_step()
            catch_up(self._before_step)
            self._defer_stop()
        self._is_whole = False  # until it has an engine at the new position

    def rejoin(self, replica: Replica, plan: Handover, briefing: Briefing, is_new: bool) -> None:
        """Continues in the group of `replica`. All its members call this together."""
        group, setup = replica.group, self._setup
        replica.warned |= self._replica.warned
        self._pending = briefing.pending if plan.is_saving else None
        self._must_rewrite = plan.is_saving and (self._must_rewrite or briefing.must_rewrite)
        is_receiver = group.rank in plan.receivers
        if plan.keeps_input and not is_receiver:
            reader = self._engine.reader
        else:
            if not is_new:
                self._engine.close()
                self._slot = 0, 0  # if this attempt fails too, the reader cannot be kept
                setup.inputs.source.close()
                setup.inputs = open_input(
                    self._job, self._run.config, replica, self._state.call.seed
                )
            reader = SyncInputIterator.taking_over(setup.inputs, group, briefing.input)
        reader.join(group, plan.source, is_guest=is_new)
        setup.reader = reader
        self.connect(replica)
        self._is_whole = True

    def connect(self, replica: Replica) -> None:
        super().connect(replica)
        self._slot = replica.group.rank, replica.group.size

    def save_alone(self) -> None:
        """On the chief, saves what would be lost if the task ended now, where that is exact."""
        inputs, state = self._setup.inputs, self._state
        is_exact = not (self._begun or self._differs or inputs.sharded or inputs.source.is_stateful)
        if self._run.is_chief and is_exact and self._checkpoints.is_behind(state.step):
            self._checkpoints.save()
            self._checkpoints.wait()

    def check_signals(self) -> None:
        """Raises if a signal has asked this task to end."""
        if self._control.preempt:
            raise self._preemption.exception()

    def _defer_stop(self) -> None:
        if self._begun is not None:
            self._begun.stop, self._control.stop = self._begun.stop or self._control.stop, False

    def _begin_hooks(self, is_interrupted_call: bool) -> None:
        replica = self._replica
        before = replica.collective_calls, replica.group.direct_calls()
        super()._begin_hooks(is_interrupted_call)
        if (replica.collective_calls, replica.group.direct_calls()) != before:
            self.start_up = "a hook's begin calls a collective"

    def _before_step(self) -> None:
        if (begun := self._begun) is not None:
            seeds.set_state(begun.random_state)
            self._control.stop |= begun.stop
        elif self._hooks.listen_to("before_step"):
            super()._before_step()
            self._begun = _BegunStep(seeds.get_state())

    def _end_attempt(self) -> None:
        if self._begun is not None:
            self._control.stop, self._begun = self._control.stop or self._begun.stop, None

    def _inspect(self) -> None:
        super()._inspect()
        everyone = self._replica.group.all_gather(self._state.checksums())
        self._differs = self._differs or first_difference(everyone)
