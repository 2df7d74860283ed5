"""What the chief logs when a call of `train` starts and ends."""

import logging

from torchest.distribute.engine import StopReason
from torchest.distribute.replica import Replica
from torchest.estimator.hooks import Run
from torchest.estimator.train.resume import ResumePlan

logger = logging.getLogger(__name__)


def announce_start(resume: ResumePlan, step: int, model_dir: str, replica: Replica) -> None:
    """Says where training starts, and on what."""
    origin = f"from {resume.saved.path}" if resume.saved else f"in {model_dir}"
    if step != resume.step:
        origin = f"from step {step}, which the running job has reached"
    trainers = replica.task.world_size
    where = f"{trainers} trainers" if trainers > 1 else "1 trainer"
    logger.info("Training %s, on %s (%s)", origin, where, replica.device.type)


def announce_end(resume: ResumePlan, run: Run, stop_reason: StopReason) -> None:
    """Says why training has ended. It warns if that was sooner than the user can have meant."""
    step, wanted = run.global_step, resume.plan.last_step
    if stop_reason is StopReason.INPUT and step == resume.plan.first_step:
        left = " left in this pass" if resume.position.is_mid_pass else ""
        logger.warning("The input has no batch%s, so nothing was trained.", left)
    elif step == resume.plan.first_step:
        logger.warning("Nothing was trained, because %s.", run.stop_reason or stop_reason.value)
    elif stop_reason is StopReason.INPUT and wanted is not None and step < wanted:
        logger.warning(
            "The input ended at step %d, below %s. To go on, repeat the input or pass epochs=None.",
            step,
            f"max_steps={wanted}" if resume.call.limits.steps is None else f"step {wanted}",
        )
    else:
        logger.info("Training ended at step %d: %s.", step, stop_reason.value)
