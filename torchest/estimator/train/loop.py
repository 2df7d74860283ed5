"""The training loop. There is only this one, and it never asks which strategy it runs under."""

import contextlib
import logging
import math
from collections.abc import Callable

from torchest.checkpoint.layout import MODEL, OPTIMIZER
from torchest.checkpoint.snapshot import Snapshot
from torchest.core import seeds
from torchest.core.checksums import tensor_checksums
from torchest.core.estimator_spec import ModeKeys
from torchest.distribute.engine import ControlFlags, StepDecision, StopReason
from torchest.distribute.replica import Replica
from torchest.distribute.runtime import Runtime
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.hooks import Hooks, Run
from torchest.estimator.run_config import as_task, saves_checkpoints
from torchest.estimator.train.announcements import announce_end, announce_start
from torchest.estimator.train.checkpoint_manager import CheckpointManager
from torchest.estimator.train.preemption import Preemption
from torchest.estimator.train.reporting import Reporter
from torchest.estimator.train.resume import Start
from torchest.estimator.train.rollback import set_aside_later
from torchest.estimator.train.startup import planned_last_step, start_call
from torchest.estimator.train.training_job import TrainingJob, TrainOutcome
from torchest.optim.modes import evaluation_weights
from torchest.state.call_state import Phase
from torchest.state.finite_check import FiniteCheck
from torchest.state.optimizer_state import skipping_known_groups
from torchest.step.nan_guard import nan_loss_error
from torchest.step.threads import has_small_steps, using_threads
from torchest.summary.recording import recording

logger = logging.getLogger(__name__)

_RATE_IS_ZERO = (
    "The learning rate was 0 at step %d and is still 0 at step %d. If the schedule has run out, "
    "lengthen it, or let the lr_scheduler factory take total_steps."
)
_CHANGED_TOO_LATE = (
    "A hook changed the weights in end(), which runs after the last checkpoint, so the change is "
    "not saved. Make it in after_step when run.global_step == run.last_step, or in after_evaluate."
)


def train_on(job: TrainingJob, runtime: Runtime, replica: Replica) -> TrainOutcome:
    """Runs this replica's part of `job`."""
    with seeds.claimed(), seeds.preserved(), contextlib.ExitStack() as stack:
        return _TrainLoop(job, runtime, replica, stack).run()


class _TrainLoop:
    def __init__(
        self, job: TrainingJob, runtime: Runtime, replica: Replica, stack: contextlib.ExitStack
    ) -> None:
        self._job, self._replica, self._rank = job, replica, replica.task.rank
        config = as_task(job.config, replica.task)
        resume, setup = start_call(job, config, runtime, replica)
        self._resume, self._state, self._module = resume, setup.state, setup.module
        state, plan = setup.state, setup.plan
        self._one_thread = config.fast_paths and has_small_steps(state.model, setup.inputs.source)
        with state.flags.as_built():  # so that a resumed run lays its gradients out as before
            self._engine = runtime.make_engine(replica, setup)
        stack.callback(setup.inputs.source.close)
        stack.callback(self._engine.close)
        self._finite = FiniteCheck.of(state.model)

        is_past_end = plan.last_step is not None and plan.last_step <= resume.step
        self._control = control = ControlFlags(is_past_end or state.call.phase is Phase.STOPPING)
        run = Run(ModeKeys.TRAIN, config, state.model, resume.step, state.optimizers, control)
        run.epoch, run.first_step = self._engine.epoch, state.call.history_from
        run.last_step = planned_last_step(plan, setup.inputs)
        self._run, self._hooks = run, Hooks(job.hooks, run, config.is_chief)
        stack.callback(self._hooks.close)
        self._reporter = Reporter(config, job.model_dir, resume.step, resume.saved is not None)
        stack.callback(self._reporter.flush)
        self._checkpoints = CheckpointManager(job, run, resume, self._snapshot)
        stack.callback(self._checkpoints.close)
        self._preemption = Preemption()
        stack.enter_context(self._preemption.listening(control))

    def run(self) -> TrainOutcome:
        job, run, state, first = self._job, self._run, self._state, self._resume.step
        self._begin()
        was_at_zero = first > 0 and state.lr_schedulers.is_at_zero()
        while (decision := self._train_to_next_checkpoint()).stop_reason is None:
            self._checkpoints.save()
            self._evaluate(final=False)
        if decision.save:
            self._save_last(decision.stop_reason)
        self._checkpoints.end()
        if run.is_chief:
            announce_end(self._resume, run, decision.stop_reason)
            if was_at_zero and state.lr_schedulers.is_at_zero() and state.step > first + 1:
                logger.warning(_RATE_IS_ZERO, first, state.step)
        is_preempted = decision.stop_reason is StopReason.PREEMPTED
        if not is_preempted and self._changes_weights("end", self._hooks.end) and run.is_chief:
            logger.warning(_CHANGED_TOO_LATE)
        is_finished, result, token = self._engine.finish(
            (
                state.call.phase is Phase.FINISHED,
                job.evaluator.result() if job.evaluator else None,
                job.heartbeat.token if job.heartbeat else None,
            )
        )
        return TrainOutcome(result, token, None if is_finished else self._preemption.exception())

    def _begin(self) -> None:
        job, state, resume = self._job, self._state, self._resume
        if self._run.is_chief:
            announce_start(resume, state.step, job.model_dir, self._replica)
            if saves_checkpoints(self._run.config):  # only now that the checkpoint is known to fit
                set_aside_later(job.model_dir, resume.step)
        with skipping_known_groups(state.optimizers.values()):
            self._hooks.begin()
        state.hooks.after_begin(resume.start is Start.RESUME, warns=self._replica.group.rank == 0)
        if self._engine.saves_here:
            if job.evaluator is not None:
                job.evaluator.begin(self._eval_target(), job.heartbeat)
            self._checkpoints.begin()
            if state.step == resume.step:
                self._evaluate(final=False)  # if a crash has left this step's evaluation undone

    def _train_to_next_checkpoint(self) -> StepDecision:
        decision = StepDecision()
        with using_threads(1) if self._one_thread else contextlib.nullcontext():
            while not decision.save and decision.stop_reason is None:
                decision = self._round()
        return decision

    def _round(self) -> StepDecision:
        engine, state, run = self._engine, self._state, self._run
        hooks, control = self._hooks, self._control
        if self._checkpoints.is_due():
            control.checkpoint = True
        batch = engine.next_batch(control)
        run.global_step, run.epoch = state.step, engine.epoch
        seeds.seed_all(seeds.derive(state.call.seed, state.step, self._rank))
        summaries = self._reporter.start_step(state.step + 1, run.optimizers)
        with recording(summaries):
            if batch is not None:
                hooks.before_step()
            result = engine.compute(batch, control)  # synchronous replicas all-reduce here
            if result is not None:
                if batch is None:  # only now is it clear that other shards still have rows
                    hooks.before_step()
                # A loss that is a tensor is checked by `DeviceNanGuard`.
                if isinstance(result.loss, float) and not math.isfinite(result.loss):
                    cause = self._finite.explain(run.model, batch and batch.value)
                    raise nan_loss_error(result.loss, state.step + 1, cause)
                run.spec, run.loss = result.spec, result.loss
                hooks.before_update()
                engine.apply(result._replace(optimize=()) if self._job.dry else result)
                run.global_step, self._job.retry.has_stepped = state.step, True
                hooks.after_step()
                self._reporter.end_step(state.step, result, summaries)
        decision = engine.end_step(control)
        run.global_step, run.epoch = state.step, engine.epoch
        return decision

    def _save_last(self, stop_reason: StopReason) -> None:
        """Saves the last checkpoint. The call is finished only when that has been evaluated too."""
        call = self._state.call
        call.stopped = stop_reason is StopReason.STOPPED
        if stop_reason is not StopReason.PREEMPTED:
            call.advance(Phase.ENDED if self._job.evaluator else Phase.FINISHED)
        if not saves_checkpoints(self._run.config):
            self._finite(self._state.step, self._state.model.state_dict(), {})
        self._checkpoints.save()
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
        if evaluator is None or not (final or state.call.last_evaluated < self._run.global_step):
            return
        with evaluation_weights(state.optimizers.values()):
            evaluations = evaluator(self._eval_target(), final, state.call.last_evaluated)
        if not evaluations:
            return

        def pass_on() -> None:
            for metrics in evaluations:
                state.lr_schedulers.after_evaluation(metrics)
                self._hooks.after_evaluate(dict(metrics))
                state.call.last_evaluated = metrics["global_step"]

        # What the hooks and schedulers make of the results belongs to this step's checkpoint.
        has_changed = self._changes_weights("after_evaluate", pass_on)
        if has_changed or not final:
            self._checkpoints.save(tensors=has_changed)
        if has_changed and final:
            self._evaluate(final)  # the job's result must be that of its last weights

    def _changes_weights(self, method: str, call_hooks: Callable[[], None]) -> bool:
        """Calls the hooks, and tells whether they have changed a tensor on any replica."""
        if not self._hooks.listen_to(method):
            call_hooks()
            return False
        before = tensor_checksums(self._state.tensors())
        call_hooks()
        has_changed = tensor_checksums(self._state.tensors()) != before
        return any(self._replica.group.all_gather(has_changed))

    def _eval_target(self) -> EvalTarget:
        return EvalTarget(
            self._module,
            self._replica,
            self._run.config,
            self._run.global_step,
            self._state.call.seed,
            lambda: self._checkpoints.path,
            lambda: self._control.preempt,
        )
