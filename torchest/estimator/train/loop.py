"""The training loop. There is only this one, and it never asks which strategy it runs under."""

import contextlib
import logging
import math
from collections.abc import Callable

from torchest.checkpoint.layout import MODEL, OPTIMIZER
from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.health.task_reports import StepCounts
from torchest.core import progress, seeds
from torchest.core.checksums import tensor_checksums
from torchest.core.errors import TableFullError
from torchest.core.estimator_spec import ModeKeys
from torchest.core.phases import phase
from torchest.distribute.engine import ControlFlags, EngineSetup, StepDecision, StopReason
from torchest.distribute.replica import Replica
from torchest.distribute.runtime import Runtime
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.hooks import Hooks, Run
from torchest.estimator.run_config import as_task, saves_checkpoints
from torchest.estimator.train.announcements import announce_end, announce_start
from torchest.estimator.train.call_record import record_call
from torchest.estimator.train.checkpoint_manager import CheckpointManager
from torchest.estimator.train.input_wait import InputWait
from torchest.estimator.train.preemption import Preemption
from torchest.estimator.train.reporting import Reporter
from torchest.estimator.train.restart_limit import forget_starts
from torchest.estimator.train.resume import ResumePlan, Start
from torchest.estimator.train.set_aside import set_aside_later
from torchest.estimator.train.startup import planned_last_step
from torchest.estimator.train.training_job import TrainingJob, TrainOutcome
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.state.call_state import Phase
from torchest.state.finite_check import FiniteCheck
from torchest.state.model_state import watch_frozen
from torchest.state.optimizer_state import skipping_known_groups
from torchest.state.unsaved_changes import UnsavedChanges
from torchest.step.nan_guard import nan_loss_error
from torchest.step.threads import on_one_thread, suits_one_thread
from torchest.summary.recording import recording

logger = logging.getLogger(__name__)

_EARLY_STEPS = 2
_RATE_IS_ZERO = (
    "The learning rate was 0 at step %d and is still 0 at step %d. If the schedule has run out, "
    "lengthen it, or let the lr_scheduler factory take total_steps."
)
_CHANGED_TOO_LATE = (
    "A hook changed the weights in end(), which runs after the last checkpoint, so the change is "
    "not saved. Make it in after_step when run.global_step == run.last_step, or in after_evaluate."
)


class TrainLoop:
    """One replica's loop. Call `connect`, `begin`, `run` and, whatever happens, `close`."""

    def __init__(
        self,
        job: TrainingJob,
        runtime: Runtime,
        replica: Replica,
        resume: ResumePlan,
        setup: EngineSetup,
    ) -> None:
        self._job, self._runtime, self._replica = job, runtime, replica
        self._rank = replica.task.rank
        self._resume, self._setup, self._state = resume, setup, setup.state
        config, state, plan = as_task(job.config, replica.task), setup.state, setup.plan
        self._one_thread = config.fast_paths and suits_one_thread(state.model, setup.inputs.source)
        self._pending: StepDecision | None = None  # what is still to do about the last step
        self._must_rewrite = False  # whether hooks may have changed that step's saved weights
        self._is_whole = False  # False while a fault would leave the state half changed
        self._was_at_zero = self._has_ended = False

        is_past_end = plan.last_step is not None and plan.last_step <= state.step
        self._control = control = ControlFlags(is_past_end or state.call.phase is Phase.STOPPING)
        run = Run(ModeKeys.TRAIN, config, state.model, state.step, state.optimizers, control)
        run.epoch, run.first_step = state.input.epoch, state.call.history_from
        run.last_step = planned_last_step(plan, setup.inputs)
        self._run, self._hooks = run, Hooks(job.hooks, run, config.is_chief)
        self._input_wait = InputWait(
            lambda: setup.inputs.waited_secs, in_collectives=lambda: self._replica.group.waited_secs
        )
        resumes = bool(resume.saved or state.step)
        self._reporter = Reporter(config, job.model_dir, state.step, resumes, self._input_wait)
        self._checkpoints = CheckpointManager(job, run, resume, self._snapshot)
        self._preemption = Preemption()
        self._unsaved = UnsavedChanges(state.model, state.optimizers)
        self._stack = stack = contextlib.ExitStack()
        stack.callback(lambda: setup.inputs.source.close())
        self._engines = stack.enter_context(contextlib.ExitStack())
        for close in (self._hooks.close, self._reporter.flush, self._checkpoints.close):
            stack.callback(close)
        stack.enter_context(self._preemption.listening(control))

    @property
    def step(self) -> int:
        """The global step."""
        return self._state.step

    def connect(self, replica: Replica) -> None:
        """Makes the engine. The replicas call it together."""
        with self._state.flags.as_built():  # so that a resumed run lays its gradients out as before
            self._engine = self._runtime.make_engine(replica, self._setup)
        self._engines.pop_all()  # the last engine's reader may live on in this one
        self._engines.callback(self._engine.close)
        self._replica, self._run.epoch = replica, self._engine.epoch
        if (reporter := self._job.reporter) is not None:
            reporter.follow(self._state.call.id, self._counts)

    def begin(self) -> None:
        """Calls the hooks' `begin`, and saves and evaluates the state that the call starts from."""
        job, state, resume = self._job, self._state, self._resume
        self._finite = FiniteCheck.of(state.model)
        if self._run.is_chief:
            announce_start(resume, state.step, job.model_dir, self._replica)
            if saves_checkpoints(self._run.config):  # only now that the checkpoint is known to fit
                set_aside_later(job.model_dir, resume.step)
                record_call(job, self._setup, self._runtime.strategy, self._replica.task)
        self._begin_hooks(resume.start is Start.RESUME)
        self._was_at_zero = resume.step > 0 and state.lr_schedulers.is_at_zero()
        if self._engine.saves_here:
            if job.evaluator is not None:
                job.evaluator.begin(self._eval_target(), job.heartbeat)
            self._checkpoints.begin()
            if state.step == resume.step:
                self._evaluate(final=False)  # if a crash has left this step's evaluation undone
        self._is_whole = True

    def run(self) -> TrainOutcome | None:
        """Trains to the end of the call. Returns None if the group must be formed again first."""
        while True:
            decision = self._pending = self._pending or self._train_to_next_decision()
            if decision.save or self._is_early():
                self._inspect()
            if decision.stop_reason is StopReason.PREEMPTED:
                reasons = self._replica.group.all_gather(self._control.overflow)
                self._control.overflow = next(filter(None, reasons), None)
            if decision.stop_reason is StopReason.PREEMPTED and self._others_go_on():
                self._checkpoints.save()
                self._pending, self._replica.group.will_regroup = None, True
                leaves = self._control.preempt
                return TrainOutcome(None, None, self._preemption.exception()) if leaves else None
            if decision.stop_reason is not None:
                return self._end(decision.save, decision.stop_reason)
            if decision.save:
                self._checkpoints.save(tensors=self._must_rewrite)
                self._evaluate(final=False)
            self._pending, self._must_rewrite = None, False
            if decision.regroup:
                return None

    def close(self) -> None:
        """Releases the input, the hooks and the signals, and lets a write in flight finish."""
        self._stack.close()

    def _counts(self) -> StepCounts:
        return StepCounts(self._state.step, self._run.last_step, *self._input_wait.totals)

    def _begin_hooks(self, is_interrupted_call: bool) -> None:
        optimizers = self._state.optimizers.values()
        if self._run.config.fast_paths:  # before a hook can take a pointer to a weight
            watch_frozen(self._state.model, optimizers)
        with skipping_known_groups(optimizers):
            self._hooks.begin()
        self._state.hooks.after_begin(is_interrupted_call, warns=self._replica.group.rank == 0)

    def _train_to_next_decision(self) -> StepDecision:
        self._input_wait.resume()
        with on_one_thread() if self._one_thread else contextlib.nullcontext():
            while not (any(decision := self._round()) or self._is_early()):
                pass
        return decision

    def _is_early(self) -> bool:
        """Whether to check the replicas now, long before the first checkpoint does."""
        return 0 < self._state.step - self._resume.step <= _EARLY_STEPS

    def _inspect(self) -> None:
        self._engine.check()
        self._unsaved.warn()

    def _others_go_on(self) -> bool:
        """Whether a signal ends only the workers that it was sent to."""
        is_elastic = self._job.min_replicas is not None and self._control.overflow is None
        return is_elastic and not self._replica.group.broadcast(self._control.preempt)

    def _round(self) -> StepDecision:
        engine, state, run = self._engine, self._state, self._run
        hooks, control = self._hooks, self._control
        progress.tick()
        if self._checkpoints.is_due():
            control.checkpoint = True
        with phase("input"):
            batch = engine.next_batch(control)
        run.global_step, run.epoch = state.step, engine.epoch
        self._seed_step()
        summaries = self._reporter.start_step(state.step + 1, run.optimizers)
        with recording(summaries):
            if batch is not None:
                self._before_step()
            result = engine.compute(batch, control)  # synchronous replicas all-reduce here
            if result is not None:
                if batch is None:  # only now is it clear that other shards still have rows
                    self._before_step()
                self._is_whole = False
                # A loss that is a tensor is checked by `DeviceNanGuard`.
                if isinstance(result.loss, float) and not math.isfinite(result.loss):
                    cause = self._finite.explain(run.model, batch and batch.value)
                    raise nan_loss_error(result.loss, state.step + 1, cause)
                run.spec, run.loss = result.spec, result.loss
                hooks.before_update()
                with phase("update"):
                    engine.apply(result._replace(optimize=()) if self._job.dry else result)
                run.global_step = state.step
                hooks.after_step()
                self._reporter.end_step(state.step, result, summaries)
                self._is_whole = True
        self._end_attempt()
        decision = engine.end_step(control)
        run.global_step, run.epoch = state.step, engine.epoch
        return decision

    def _seed_step(self) -> None:
        state = self._state
        seeds.seed_all(seeds.derive(state.call.seed, state.step, self._rank))

    def _before_step(self) -> None:
        self._is_whole = False
        self._hooks.before_step()
        self._is_whole = True

    def _end_attempt(self) -> None:
        """Called when the replicas have agreed on whether a step counts."""

    def _end(self, saves: bool, stop_reason: StopReason) -> TrainOutcome:
        job, run, state, first = self._job, self._run, self._state, self._resume.step
        if saves:
            self._save_last(stop_reason)
        is_first_time, self._has_ended = not self._has_ended, True
        if is_first_time:
            self._checkpoints.end()
        if is_first_time and run.is_chief:
            announce_end(self._resume, run, stop_reason)
            if self._was_at_zero and state.lr_schedulers.is_at_zero() and state.step > first + 1:
                logger.warning(_RATE_IS_ZERO, first, state.step)
        if stop_reason is not StopReason.PREEMPTED:
            end = self._hooks.end if is_first_time else lambda: None
            if self._changes_weights("end", end) and run.is_chief:
                logger.warning(_CHANGED_TOO_LATE)
        if run.is_chief and run.config.max_restarts_without_progress is not None:
            forget_starts(job.model_dir)
        is_finished, result, token, overflow = self._engine.finish(
            (
                state.call.phase is Phase.FINISHED,
                job.evaluator.result() if job.evaluator else None,
                job.heartbeat.token if job.heartbeat else None,
                self._control.overflow,
            )
        )
        interruption = TableFullError(overflow) if overflow else self._preemption.exception()
        return TrainOutcome(result, token, None if is_finished else interruption)

    def _save_last(self, stop_reason: StopReason) -> None:
        """Saves the last checkpoint. The call is finished only when that has been evaluated too."""
        call = self._state.call
        call.stopped = stop_reason is StopReason.STOPPED
        if stop_reason is not StopReason.PREEMPTED:
            call.advance(Phase.ENDED if self._job.evaluator else Phase.FINISHED)
        if not saves_checkpoints(self._run.config):
            self._finite(self._state.step, fixed_state(self._state.model), {})
        self._checkpoints.save(tensors=self._must_rewrite)
        if call.phase is Phase.ENDED:
            self._evaluate(final=True)
            if not any(self._replica.group.all_gather(self._control.preempt)):
                call.advance(Phase.FINISHED)
                self._checkpoints.save()

    def _snapshot(self, tensors: bool) -> Snapshot:
        if any(self._replica.group.all_gather(self._control.stop)):
            self._state.call.advance(Phase.STOPPING)
        snapshot = self._engine.snapshot(tensors)
        snapshot.check = lambda sections: self._finite(
            snapshot.step, sections.get(MODEL, {}), sections.get(OPTIMIZER, {})
        )
        return snapshot

    def _evaluate(self, final: bool) -> None:
        state, evaluator = self._state, self._job.evaluator
        # A step may come here twice, and be due for another set once it has ended a pass.
        since = min(state.call.last_evaluated, state.call.first_step)
        if evaluator is None or not (final or since < self._run.global_step):
            return
        with phase("evaluation"), state.evaluation_weights():
            evaluations = evaluator(self._eval_target(), final, state.call.last_evaluated)
        if not evaluations:
            return

        def pass_on() -> None:
            for metrics in evaluations:
                state.lr_schedulers.after_evaluation(metrics)
                self._hooks.after_evaluate(dict(metrics))
                state.call.last_evaluated = metrics["global_step"]

        # What the hooks and schedulers make of the results belongs to this step's checkpoint.
        self._must_rewrite = self._hooks.listen_to("after_evaluate")
        self._must_rewrite = has_changed = self._changes_weights("after_evaluate", pass_on)
        if has_changed or not final:
            self._checkpoints.save(tensors=has_changed)
        self._must_rewrite = False
        if has_changed and final:
            self._evaluate(final)  # the job's result must be that of its last weights

    def _changes_weights(self, method: str, call_hooks: Callable[[], None]) -> bool:
        """Calls the hooks, and tells whether they have changed a tensor on any replica."""
        if not self._hooks.listen_to(method):
            call_hooks()
            return False
        before = tensor_checksums(self._state.tensors())
        was_whole, self._is_whole = self._is_whole, False
        call_hooks()
        self._is_whole = was_whole
        has_changed = tensor_checksums(self._state.tensors()) != before
        return any(self._replica.group.all_gather(has_changed))

    def _eval_target(self) -> EvalTarget:
        return EvalTarget(
            self._setup.module,
            self._replica,
            self._run.config,
            self._run.global_step,
            self._state.call.seed,
            lambda: self._checkpoints.path,
            lambda: self._control.preempt,
            ended_epoch=self._state.input.ended_epoch,
        )
