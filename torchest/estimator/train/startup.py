"""The start of a call of `train`: the trainers agree on a resume, and each builds its state."""

import logging
from dataclasses import replace
from typing import Any

import torch

from torchest.checkpoint.folder import open_latest, steps_on_disk
from torchest.checkpoint.model_dir_id import check_shared_model_dir, ensure_model_dir_id
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.snapshot import Snapshot
from torchest.core import progress
from torchest.core.errors import ConfigError, CorruptCheckpointError, MismatchError
from torchest.core.estimator_spec import ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.distribute.engine import EngineSetup, StepPlan
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.replica import Replica
from torchest.distribute.runtime import Runtime
from torchest.distribute.sync_batch_norm import synchronize_batch_norms
from torchest.estimator.hooks import active_hooks, overrides, planned_stops
from torchest.estimator.run_config import RunConfig, as_task, saves_checkpoints
from torchest.estimator.train.changed_params import param_checksums, warn_of_changes
from torchest.estimator.train.restart_limit import count_start
from torchest.estimator.train.resume import ResumePlan, plan_resume
from torchest.estimator.train.training_job import TrainingJob
from torchest.state.call_state import CallState, Phase, TrainLimits
from torchest.state.hook_state import HookState
from torchest.step.step_options import StepOptions

logger = logging.getLogger(__name__)

_NO_EPOCHS = (
    "every_n_epochs would never evaluate, since the training input has no end. Use every_n_steps, "
    "or replace the input's repeat() with TrainSpec(epochs=None)."
)
_OTHER_DATA = (
    "The last call was interrupted after %d epoch(s) of other data, and this one trains only the "
    "epochs that were left. To train all of them, pass resume_input=False."
)
_REPEATED_DATA = (
    "The span %r seems to have the same data as %r, which is now trained on again. Check that the "
    "input names each span's own files."
)


def start_call(
    job: TrainingJob, runtime: Runtime, replica: Replica
) -> tuple[ResumePlan, EngineSetup]:
    """Builds this replica's model, input and `TrainState`, and restores the last checkpoint."""
    config = as_task(job.config, replica.task)
    resume = _agree_on_resume(job, config, replica, job.limits, job.retry.call_id)
    seed = resume.call.seed
    module = _build_model(job, config, runtime, replica, seed)
    if job.warm_start is not None and resume.saved is None:
        job.warm_start.apply(module.model, seed, replica.task.rank)
    inputs = open_input(job, config, replica, seed)
    if inputs.source.endless and any(own.epochs for own in resume.plan.evaluations):
        raise ConfigError(_NO_EPOCHS)
    resume = _adapt_to_data(resume, inputs, job, config, replica)
    resume.record_data(inputs.identity, job.evaluator is not None)
    if config.is_chief:
        _warn_of_repeated_data(resume.call)
    setup = _build_state(job, config, resume, module, inputs)
    state = setup.state
    if resume.saved is not None:
        tensors = runtime.trainers_hold_weights
        saved = Checkpoint(resume.saved.path) if tensors else resume.saved
        state.load_state_dict(saved, replica.group, tensors=tensors, hooks=bool(resume.before))
    state.call, state.input = resume.call, resume.position
    return resume, setup


def join_call(
    job: TrainingJob, runtime: Runtime, replica: Replica, resume: ResumePlan, snapshot: Snapshot
) -> EngineSetup:
    """Like `start_call`, for a call that is running. `snapshot` is the state of another replica."""
    config, seed = as_task(job.config, replica.task), resume.call.seed
    module = _build_model(job, config, runtime, replica, seed)
    setup = _build_state(job, config, resume, module, open_input(job, config, replica, seed))
    setup.state.load_state_dict(snapshot, replica.group)
    job.retry.call_id = resume.call.id
    return setup


def open_input(job: TrainingJob, config: RunConfig, replica: Replica, seed: int) -> ReplicaInput:
    """The training input of `replica`."""
    params, context = job.factories.params, replica.input_context
    return job.input_fn.open(ModeKeys.TRAIN, params, config, seed, replica.device, context)


def _build_model(
    job: TrainingJob, config: RunConfig, runtime: Runtime, replica: Replica, seed: int
) -> ModelFnModule:
    model = runtime.prepare_model(lambda: job.factories.blueprint(config, seed), replica)
    progress.tick()
    if config.sync_batch_norm and replica.task.world_size > 1:
        synchronize_batch_norms(model)
    return runtime.prepare_module(job.factories.wrap(model, config, replica.device), replica)


def _build_state(
    job: TrainingJob,
    config: RunConfig,
    resume: ResumePlan,
    module: ModelFnModule,
    inputs: ReplicaInput,
) -> EngineSetup:
    factories, total_steps = job.factories, planned_last_step(resume.plan, inputs)
    state = factories.build_state(module, config, resume.call, total_steps, job.criterion)
    state.hooks = HookState(job.hooks, active_hooks(job.hooks, config.is_chief))
    progress.tick()
    ends = [resume.plan.last_step, *planned_stops(job.hooks, resume.plan.first_step)]
    return EngineSetup(
        state=state,
        module=module,
        options=StepOptions(
            config.fast_paths,
            config.compile,
            config.clip_grad_norm,
            config.micro_batch_size,
            config.cuda_graphs,
            config.gpu_fast_paths,
            config.max_table_bytes,
            may_update_early=not (job.dry or overrides(job.hooks, "before_update")),
        ),
        inputs=inputs,
        plan=replace(resume.plan, last_step=min((e for e in ends if e is not None), default=None)),
        saved=resume.saved,
        model_dir=job.model_dir,
        model_dir_id=resume.model_dir_id,
        signature={
            **vars(job.limits),
            "params": param_checksums(factories.params, by_type=True),
            "the optimizers' settings": {k: _settings(own) for k, own in state.optimizers.items()},
        },
        synchronous_hooks=[type(h).__name__ for h in job.hooks if h.needs_synchronous_steps],
    )


def _warn_of_repeated_data(call: CallState) -> None:
    alike = [name for name, own in call.earlier_spans.items() if own.data == call.data]
    if alike and call.span and call.data:
        logger.warning(_REPEATED_DATA, call.span, alike[-1])


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The numbers in the groups of a new optimizer. Flags are left out, as they vary by device."""
    return {
        f"{key} of group {number}": value.tolist() if torch.is_tensor(value) else value
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if type(value) in (int, float, tuple, torch.Tensor)
    }


def planned_last_step(plan: StepPlan, inputs: ReplicaInput) -> int | None:
    """Where training is meant to end, for schedules and progress bars."""
    if plan.last_step is not None or inputs.sharded:
        return plan.last_step
    if plan.end_epoch is None or inputs.source.length is None:
        return None
    return plan.first_step + (plan.end_epoch - plan.first_epoch) * inputs.source.length


def _agree_on_resume(
    job: TrainingJob, config: RunConfig, replica: Replica, limits: TrainLimits, retry: str | None
) -> ResumePlan:
    retried, params = replica.group.all_gather(retry), job.factories.params
    is_replanned = limits is not job.limits

    def decide() -> ResumePlan:
        own = open_latest(job.model_dir)
        checkpoint = own or (job.warm_start.whole_checkpoint() if job.warm_start else None)
        if checkpoint is not None:
            warn_of_changes(checkpoint, params)
        elif (steps := steps_on_disk(job.model_dir)) and steps[-1]:
            raise CorruptCheckpointError(
                f"No checkpoint in {job.model_dir} is intact: that of step {steps[-1]} has no "
                "manifest. Restore the files, or start again in a new model_dir."
            )
        resume = plan_resume(
            limits,
            config,
            params,
            checkpoint,
            is_inherited=own is None,
            retried=retried,
            evaluations=job.evaluator.schedules if job.evaluator else (),
        )
        if (limit := config.max_restarts_without_progress) is not None and not is_replanned:
            count_start(job.model_dir, limit, own.step if own else None, own.step if own else 0)
        if saves_checkpoints(config) and replica.task.launcher.is_external:
            resume.model_dir_id = ensure_model_dir_id(job.model_dir)
        return resume

    resume = replica.from_chief(decide)
    if resume.model_dir_id is not None:
        # Without a group, the chief has started alone, and goes on without this worker.
        kind = MismatchError if replica.group.size < replica.task.world_size else ConfigError
        check_shared_model_dir(job.model_dir, resume.model_dir_id, replica.task.name, kind)
    job.retry.call_id = resume.call.id
    return resume


def _adapt_to_data(
    resume: ResumePlan, inputs: ReplicaInput, job: TrainingJob, config: RunConfig, replica: Replica
) -> ResumePlan:
    """Starts a new call instead, if finishing the last one would leave new data unread."""
    if job.limits.resume_input or job.limits.epochs is None:
        return resume
    if not replica.group.broadcast(resume.resumes_on_other_data(inputs.identity)):
        return resume
    if resume.call.phase is Phase.TRAINING:
        if config.is_chief:
            logger.warning(_OTHER_DATA, resume.position.epoch - resume.plan.first_epoch)
        return resume
    resume = _agree_on_resume(job, config, replica, replace(job.limits, resume_input=False), None)
    resume.call.limits = job.limits
    return resume
