"""`Trainer`: one process's part in a call of `train`, across the groups that it is a member of."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from torchest.checkpoint.folder import open_latest
from torchest.checkpoint.layout import STATE
from torchest.checkpoint.model_dir_id import check_shared_model_dir
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.collectives.group import DetachedGroup
from torchest.core import seeds
from torchest.core.errors import (
    CheckpointError,
    ConfigError,
    InputError,
    MismatchError,
    PeerLostError,
)
from torchest.distribute.replica import Replica, running
from torchest.distribute.runtime import Runtime
from torchest.estimator.hooks import overrides
from torchest.estimator.run_config import saves_checkpoints
from torchest.estimator.train.handover import Handover, Survivor, plan_handover, send_state
from torchest.estimator.train.loop import TrainLoop
from torchest.estimator.train.recoverable_loop import Briefing, RecoverableLoop
from torchest.estimator.train.restart_limit import count_start
from torchest.estimator.train.startup import join_call, start_call
from torchest.estimator.train.training_job import TrainingJob, TrainOutcome
from torchest.state.call_state import CallState, Phase

logger = logging.getLogger(__name__)


class Trainer:
    """Call `run` in each group. If it `keeps_state`, a fault between two calls costs no step.

    Attributes:
        members: The ranks of its last group, as long as it holds a state.
        furthest_step: The highest step that it has completed.
    """

    def __init__(self, job: TrainingJob, runtime: Runtime, keeps_state: bool) -> None:
        self.members: list[int] | None = None
        self.furthest_step = -1
        self._job, self._runtime, self._keeps_state = job, runtime, keeps_state
        self._loop: TrainLoop | None = None

    def run(self, replica: Replica) -> TrainOutcome | None:
        """Trains until the call ends, or returns None when the group is to be formed again."""
        is_suspended = False
        try:
            with seeds.claimed(), seeds.preserved():
                if not (self._keeps_state and self._rejoin(replica)):
                    self._start(replica)
                assert self._loop is not None
                outcome = self._loop.run()
            replica.group.will_regroup |= outcome is None
            is_suspended = self._suspend()
            return outcome
        except RuntimeError:  # as from a broken collective. Any other error ends the task.
            is_suspended = self._suspend()
            raise
        finally:
            if self._loop is not None:
                self.furthest_step = max(self.furthest_step, self._loop.step)
            self.members = list(replica.group.members) if is_suspended else None
            if not is_suspended:
                self._close()

    def check_signals(self) -> None:
        """Raises if a signal has asked this task to end. Call it while waiting for a group."""
        if isinstance(self._loop, RecoverableLoop):
            self._loop.check_signals()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            is_restarted = isinstance(error, PeerLostError | SystemExit | KeyboardInterrupt)
            if is_restarted and isinstance(self._loop, RecoverableLoop):
                self._loop.save_alone()
        finally:
            self._close()

    def _suspend(self) -> bool:
        return isinstance(self._loop, RecoverableLoop) and self._loop.suspend()

    def _close(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close()

    def _start(self, replica: Replica) -> None:
        self._close()
        before = replica.group.direct_calls()
        resume, setup = start_call(self._job, self._runtime, replica)
        setup.is_recoverable = self._keeps_state
        kind = RecoverableLoop if self._keeps_state else TrainLoop
        self._loop = loop = kind(self._job, self._runtime, replica, resume, setup)
        if isinstance(loop, RecoverableLoop) and replica.group.direct_calls() != before:
            loop.start_up = "a factory or the input_fn calls torch.distributed"
        loop.connect(replica)
        loop.begin()

    def _rejoin(self, replica: Replica) -> bool:
        """Continues from the state of the replica that is furthest ahead, if that can be done."""
        group, job = replica.group, self._job
        loop = self._loop if isinstance(self._loop, RecoverableLoop) else None
        reports = group.all_gather(report := loop.report() if loop else None)
        plan = plan_handover(reports, is_exact=job.min_replicas is None)
        newest = None
        if plan.source is not None and (source := reports[plan.source]) is not None:
            newest = (
                open_latest(job.model_dir, (STATE,)) if self._needs_disk(replica, plan) else None
            )
            plan = group.broadcast(_checked_with_disk(plan, source, newest, job))
        if plan.remark is not None and group.rank == 0:
            outcome = (
                "all replicas go back to the last checkpoint"
                if plan.source is None
                else "the replicas that return take the chief's"
            )
            logger.warning("Since %s, %s.", plan.remark, outcome)
        if plan.source is None:
            return False
        is_source = loop is not None and report is not None and group.rank == plan.source
        own = loop.briefing(report) if loop and report and is_source else None
        briefing: Briefing = group.broadcast(own, plan.source)  # type: ignore[assignment]
        snapshot = None
        if plan.receivers:
            snapshot = send_state(loop.state_dict() if loop and is_source else None, group, plan)
        if loop is not None and report is not None and report.call_id != briefing.report.call_id:
            self._close()
            loop = None
        is_new = loop is None
        with _refusing_misfits(replica) if is_new else contextlib.nullcontext():
            if snapshot is not None:
                if newest is not None:
                    _add_chiefs_part(snapshot, newest)
                alone = dataclasses.replace(replica, group=DetachedGroup(group))
                with running(alone):
                    self._loop = loop = loop or self._join(alone, briefing, snapshot)
                    loop.take_over(snapshot, briefing, is_new)
            assert loop is not None
            if group.rank == 0:
                self._announce(replica, loop.step, newest)
            loop.rejoin(replica, plan, briefing, is_new)
        return True

    def _needs_disk(self, replica: Replica, plan: Handover) -> bool:
        config = self._job.config
        has_use = 0 in plan.receivers or config.max_restarts_without_progress is not None
        return replica.group.rank == 0 and has_use and saves_checkpoints(config)

    def _join(self, replica: Replica, briefing: Briefing, snapshot: Snapshot) -> RecoverableLoop:
        """Builds this process's objects for a call that is running."""
        job, resume = self._job, briefing.resume
        MismatchError.check(replica.task.name, vars(job.limits), vars(resume.call.limits))
        if resume.model_dir_id is not None:
            check_shared_model_dir(job.model_dir, resume.model_dir_id, replica.task.name)
        setup = join_call(job, self._runtime, replica, resume, snapshot)
        setup.is_recoverable = True
        return RecoverableLoop(job, self._runtime, replica, resume, setup)

    def _announce(self, replica: Replica, step: int, newest: Checkpoint | None) -> None:
        job, size, total = self._job, replica.group.size, replica.task.world_size
        if (limit := job.config.max_restarts_without_progress) is not None:
            count_start(job.model_dir, limit, newest.step if newest else None, step)
        level = logging.INFO if size == total else logging.WARNING
        logger.log(level, "Training goes on from step %d, on %d of %d replicas.", step, size, total)


@contextlib.contextmanager
def _refusing_misfits(replica: Replica) -> Iterator[None]:
    """The job has been running with its model and input, so the fault is this task's alone."""
    try:
        yield
    except (CheckpointError, ConfigError, InputError) as error:
        raise MismatchError(f"{replica.task.name} cannot join the running job. {error}") from None


def _checked_with_disk(
    plan: Handover, source: Survivor, newest: Checkpoint | None, job: TrainingJob
) -> Handover:
    """`plan`, unless a returning chief finds that its checkpoint and the source do not agree."""
    if newest is None or 0 not in plan.receivers:
        return plan
    if newest.step > source.position.step:
        return Handover(remark="the replicas that are left are behind the last checkpoint")
    saved = CallState.from_state(newest.state("call"))
    evaluated = saved.last_evaluated if saved.id == source.call_id else newest.step
    on_chief = [hook for hook in job.hooks if not hook.run_on_all_workers]
    if evaluated < source.position.last_evaluated and overrides(on_chief, "after_evaluate"):
        return Handover(remark="the chief was lost before it had saved its last evaluation")
    return plan


def _add_chiefs_part(snapshot: Snapshot, newest: Checkpoint) -> None:
    """Adds the state of the hooks that run on the chief alone, and a stop that they asked for."""
    values = snapshot.values
    values["hooks"] = [{**newest.state("hooks")[0], **values["hooks"][0]}]
    call, saved = CallState.from_state(values["call"]), CallState.from_state(newest.state("call"))
    if saved.id == call.id and saved.phase is Phase.STOPPING:
        call.advance(Phase.STOPPING)
        values["call"] = call.to_state()
