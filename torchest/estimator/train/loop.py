"""The training loop. There is only this one, and it never asks which strategy it runs under."""

import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchest.checkpoint.folder import open_latest, steps_on_disk
from torchest.checkpoint.layout import MODEL, OPTIMIZER
from torchest.checkpoint.model_dir_id import check_shared_model_dir, ensure_model_dir_id
from torchest.checkpoint.saver import Sections, Snapshot
from torchest.core import seeds
from torchest.core.checksums import tensor_checksums
from torchest.core.errors import CorruptCheckpointError
from torchest.core.estimator_spec import ModeKeys
from torchest.distribute.engine import EngineSetup, StepDecision, StepPlan, StopReason
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.replica import Replica
from torchest.distribute.runtime import Runtime
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.hooks import Hooks, Run
from torchest.estimator.run_config import (
    RunConfig,
    as_task,
    saves_checkpoints,
)
from torchest.estimator.train.changed_params import param_checksums
from torchest.estimator.train.checkpoint_manager import CheckpointManager
from torchest.estimator.train.preemption import Preemption
from torchest.estimator.train.reporting import Reporter
from torchest.estimator.train.resume import (
    ResumePlan,
    clip_to_stop_hooks,
    plan_resume,
    settle_history,
)
from torchest.estimator.train.rollback import set_aside_later
from torchest.estimator.train.training_job import RetryState, TrainingJob, TrainOutcome
from torchest.estimator.warm_start.sources import COLUMNS
from torchest.estimator.warm_start.targets import column_rows
from torchest.optim.modes import evaluation_weights
from torchest.state.finite_check import FiniteCheck
from torchest.state.hook_state import HookState
from torchest.state.model_flags import ModelFlags
from torchest.state.optimizer_state import skipping_known_groups
from torchest.step.nan_guard import nan_loss_error
from torchest.step.threads import has_small_steps, using_threads
from torchest.summary.recording import recording

logger = logging.getLogger(__name__)

_IDLE = (
    "The learning rate was 0 at step %d and is still 0 at step %d. If the schedule has run out, "
    "lengthen it, or let the lr_scheduler factory take total_steps."
)
_OTHER_DATA = (
    "The last call was interrupted after %d epoch(s) of other data, and this one trains only the "
    "epochs that were left. To train all of them, pass resume_input=False."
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
        factories, config, device = job.factories, as_task(job.config, replica.task), replica.device
        resume = _open(job, config, replica)
        model = runtime.prepare_model(lambda: factories.build_model(config, resume.seed), replica)
        module = factories.wrap(model, config, device)
        if job.warm_start is not None and resume.checkpoint is None:
            job.warm_start.apply(module.model, resume.seed, replica.task.rank)
        inputs = job.input_fn.open(
            ModeKeys.TRAIN, factories.params, config, resume.seed, device, replica.input_context
        )
        self._resume = resume = _for_data(resume, inputs, job, config, replica)
        last_step = _last_step(resume.plan, inputs)
        self._learner = factories.build_learner(module, config, last_step, job.criterion)
        self._flags = ModelFlags(module.model)
        self._one_thread = config.fast_paths and has_small_steps(module.model, inputs)
        plan = clip_to_stop_hooks(resume.plan, job.hooks)
        setup = EngineSetup(
            self._learner,
            inputs,
            plan,
            resume.step,
            resume.position,
            resume.checkpoint,
            resume.state,
            job.model_dir,
            resume.identity,
            {**vars(job.limits), "params": param_checksums(factories.params, by_type=True)},
            [type(hook).__name__ for hook in job.hooks if hook.needs_synchronous_steps],
        )
        self._engine = runtime.make_engine(replica, setup)
        stack.callback(self._engine.close)
        if resume.state.get("flags"):  # after the engine, which goes by the factory's flags
            self._flags.load_state_dict(resume.state["flags"])
        self._finite = FiniteCheck.of(module.model)

        self._run = Run(ModeKeys.TRAIN, config, module.model, resume.step, self._learner.optimizers)
        self._run.epoch, self._run.last_step = self._engine.epoch, _last_step(plan, inputs)
        self._run.first_step = settle_history(
            resume, job.limits, inputs.identity, bool(job.evaluator)
        )
        self._control = self._run._control
        is_past_end = plan.last_step is not None and plan.last_step <= resume.step
        self._control.stop = resume.call["stopping"] or is_past_end
        self._hooks = Hooks(job.hooks, self._run, config.is_chief)
        stack.callback(self._hooks.close)
        self._hook_state = HookState(job.hooks, self._hooks.active, replica.group)
        if resume.checkpoint is not None:
            self._hook_state.load_state_dict(resume.state["hooks"])
        self._reporter = Reporter(config, job.model_dir, resume.step, bool(resume.checkpoint))
        stack.callback(self._reporter.flush)
        is_pinned = job.evaluator.is_pinned if job.evaluator else None
        self._checkpoints = CheckpointManager(
            self._run, job.model_dir, resume, job.listeners, self._capture, is_pinned
        )
        stack.callback(self._checkpoints.close)
        self._preemption = Preemption()
        stack.enter_context(self._preemption.listening(self._control))

    def run(self) -> TrainOutcome:
        self._announce(self._resume)
        if self._run.is_chief and saves_checkpoints(
            self._run.config
        ):  # now that the job has proved to fit
            set_aside_later(self._job.model_dir, self._resume.step)
        with skipping_known_groups(self._run.optimizers.values()):
            self._hooks.begin()
        before = self._resume.state.get("call", {})
        self._hook_state.after_begin(before.get("id") == self._resume.call["id"])
        was_idle = self._resume.step > 0 and self._learner.is_idle()
        if self._engine.saves_here:
            if self._job.evaluator is not None:
                self._job.evaluator.begin(self._target(), self._job.heartbeat)
            self._checkpoints.begin()
            if self._engine.step == self._resume.step:
                self._review(final=False)  # one that a kill came before
        while (decision := self._rounds()).stop_reason is None:
            self._checkpoints.save()
            self._review(final=False)
        if decision.save:
            self._wind_up(decision.stop_reason)
        self._checkpoints.end()
        self._announce_end(decision.stop_reason)
        if was_idle and self._learner.is_idle() and self._run.global_step > self._resume.step + 1:
            self._log(logging.WARNING, _IDLE, self._resume.step, self._run.global_step)
        if decision.stop_reason is not StopReason.PREEMPTED and self._changes_weights(
            "end", self._hooks.end
        ):
            self._log(logging.WARNING, _CHANGED_TOO_LATE)
        review, heartbeat = self._job.evaluator, self._job.heartbeat
        done, result, token = self._engine.finish(
            (
                self._resume.call["finished"],
                review.result() if review else None,
                heartbeat.token if heartbeat else None,
            )
        )
        return TrainOutcome(result, token, None if done else self._preemption.exception())

    def _wind_up(self, stop_reason: StopReason) -> None:
        """Saves the last checkpoint. The call is finished only when that has been reviewed too."""
        call = self._resume.call
        call["ended"] = stop_reason is not StopReason.PREEMPTED
        call["stopped"] = stop_reason is StopReason.STOPPED
        call["finished"] = call["ended"] and self._job.evaluator is None
        if not saves_checkpoints(self._run.config):
            self._finite(self._run.global_step, self._run.model.state_dict(), {})
        self._checkpoints.save()
        if call["ended"] and not call["finished"]:
            self._review(final=True)
            if not any(self._replica.group.all_gather(self._control.preempt)):
                call["finished"] = True
                self._checkpoints.save()

    def _rounds(self) -> StepDecision:
        """Trains until there is a checkpoint to save, or the call ends."""
        decision = StepDecision()
        with using_threads(1) if self._one_thread else contextlib.nullcontext():
            while not decision.save and decision.stop_reason is None:
                decision = self._round()
        return decision

    def _round(self) -> StepDecision:
        engine, run, hooks, control = self._engine, self._run, self._hooks, self._control
        if self._checkpoints.is_due():
            control.checkpoint = True
        batch = engine.next_batch(control)
        run.global_step, run.epoch = engine.step, engine.epoch
        seeds.seed_all(seeds.derive(self._resume.seed, engine.step, self._rank))
        summaries = self._reporter.start_step(engine.step + 1, run.optimizers)
        with recording(summaries):
            if batch is not None:
                hooks.before_step()
            update = engine.compute(batch, control)  # synchronous replicas meet here
            if update is not None:
                if batch is None:  # only now is it clear that other shards still have rows
                    hooks.before_step()
                # A loss that is a tensor is being watched on its device.
                if isinstance(update.loss, float) and not math.isfinite(update.loss):
                    cause = self._finite.explain(run.model, batch and batch.value)
                    raise nan_loss_error(update.loss, engine.step + 1, cause)
                run.spec, run._loss = update.spec, update.loss
                hooks.before_update()
                engine.apply(update._replace(optimize=()) if self._job.dry else update)
                run.global_step, self._job.retry.has_stepped = engine.step, True
                hooks.after_step()
                self._reporter.end_step(engine.step, update, summaries)
        decision = engine.end_step(control)
        run.global_step, run.epoch = engine.step, engine.epoch
        return decision

    def _capture(self, tensors: bool) -> Snapshot:
        snapshot, group = self._engine.snapshot(tensors), self._replica.group
        stopping = any(group.all_gather(self._control.stop))
        snapshot.state["call"] = {**self._resume.call, "stopping": stopping}
        snapshot.state["hooks"] = self._hook_state.state_dict()
        snapshot.state["flags"] = self._flags.state_dict()
        snapshot.state[COLUMNS] = column_rows(self._run.model)

        def check(sections: Sections) -> None:
            self._finite(snapshot.step, sections.get(MODEL, {}), sections.get(OPTIMIZER, {}))

        snapshot.check = check
        return snapshot

    def _review(self, final: bool) -> None:
        call, review = self._resume.call, self._job.evaluator
        if review is None or not (final or call["reviewed"] < self._run.global_step):
            return
        with evaluation_weights(self._run.optimizers.values()):
            evaluations = review(self._target(), final, call["reviewed"])
        if not evaluations:
            return

        def pass_on() -> None:
            for metrics in evaluations:
                self._learner.schedules.after_evaluation(metrics)
                self._hooks.after_evaluate(dict(metrics))
                call["reviewed"] = metrics["global_step"]

        # What the hooks and schedulers make of the results belongs to this step's checkpoint.
        has_changed = self._changes_weights("after_evaluate", pass_on)
        if has_changed or not final:
            self._checkpoints.save(tensors=has_changed)
        if has_changed and final:
            self._review(final)  # the job's result is that of the weights which it leaves

    def _changes_weights(self, method: str, call_hooks: Callable[[], None]) -> bool:
        """Calls the hooks, and tells whether they have changed a tensor on any replica."""
        if not self._hooks.listen_to(method):
            call_hooks()
            return False
        before = tensor_checksums(self._learner.tensors())
        call_hooks()
        has_changed = tensor_checksums(self._learner.tensors()) != before
        return any(self._replica.group.all_gather(has_changed))

    def _target(self) -> EvalTarget:
        return EvalTarget(
            self._learner.module,
            self._replica,
            self._run.config,
            self._run.global_step,
            self._resume.seed,
            lambda: self._checkpoints.path,
            lambda: self._control.preempt,
        )

    def _log(self, level: int, message: str, *arguments: Any) -> None:
        if self._run.is_chief:
            logger.log(level, message, *arguments)

    def _announce(self, resume: ResumePlan) -> None:
        origin = f"from {resume.checkpoint}" if resume.checkpoint else f"in {self._job.model_dir}"
        if self._engine.step != resume.step:
            origin = f"from step {self._engine.step}, which the running job has reached"
        trainers = self._replica.task.world_size
        where = f"{trainers} trainers" if trainers > 1 else "1 trainer"
        self._log(logging.INFO, "Training %s, on %s (%s)", origin, where, self._replica.device.type)

    def _announce_end(self, stop_reason: StopReason) -> None:
        step, resume, limits = self._run.global_step, self._resume, self._job.limits
        wanted = resume.plan.last_step
        if stop_reason is StopReason.INPUT and step == resume.plan.first_step:
            left = " left in this pass" if resume.position.is_mid_pass else ""
            self._log(logging.WARNING, "The input has no batch%s, so nothing was trained.", left)
        elif step == resume.plan.first_step:
            reason = self._run.stop_reason or stop_reason.value
            self._log(logging.WARNING, "Nothing was trained, because %s.", reason)
        elif stop_reason is StopReason.INPUT and wanted is not None and step < wanted:
            limit = f"max_steps={wanted}" if limits.steps is None else f"step {wanted}"
            message = (
                "The input ended at step %d, below %s. To go on, repeat the input or pass "
                "epochs=None."
            )
            self._log(logging.WARNING, message, step, limit)
        else:
            self._log(logging.INFO, "Training ended at step %d: %s.", step, stop_reason.value)


def _open(job: TrainingJob, config: RunConfig, replica: Replica) -> ResumePlan:
    retried = replica.group.all_gather(job.retry.call_id)

    def decide() -> ResumePlan:
        checkpoint = open_latest(job.model_dir)
        resume = plan_resume(
            job.limits, config, job.factories.params, checkpoint, job.warm_start, retried
        )
        if resume.checkpoint is None and (steps := steps_on_disk(job.model_dir)) and steps[-1]:
            raise CorruptCheckpointError(
                f"No checkpoint in {job.model_dir} is intact: that of step {steps[-1]} has no "
                "manifest. Restore the files, or start again in a new model_dir."
            )
        if saves_checkpoints(config) and replica.task.launcher.is_external:
            resume.identity = ensure_model_dir_id(job.model_dir)
        return resume

    resume = replica.from_chief(decide)
    if resume.identity is not None:
        check_shared_model_dir(job.model_dir, resume.identity, replica.task.name)
    job.retry.call_id = resume.call["id"]
    return resume


def _for_data(
    resume: ResumePlan, inputs: ReplicaInput, job: TrainingJob, config: RunConfig, replica: Replica
) -> ResumePlan:
    """`resume`, or a new call if it would leave new data unread because the last one had ended."""
    if job.limits.resume_input or job.limits.epochs is None:
        return resume
    if not replica.group.broadcast(resume.carries_on_with_other(inputs.identity)):
        return resume
    if not resume.call["stopping"]:
        if config.is_chief:
            logger.warning(_OTHER_DATA, resume.position.epoch - resume.plan.first_epoch)
        return resume
    anew = replace(job, limits=replace(job.limits, resume_input=False), retry=RetryState())
    resume = _open(anew, config, replica)
    resume.call["limits"], job.retry.call_id = vars(job.limits), resume.call["id"]
    return resume


def _last_step(plan: StepPlan, inputs: ReplicaInput) -> int | None:
    """Where training is meant to end, for schedules and progress bars."""
    if plan.last_step is not None or inputs.sharded:
        return plan.last_step
    if plan.end_epoch is None or inputs.source.length is None:
        return None
    return plan.first_step + (plan.end_epoch - plan.first_epoch) * inputs.source.length
