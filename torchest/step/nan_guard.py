"""Refusing a NaN loss without making the host wait for the GPU on every step."""

import math
from collections.abc import Collection

import torch
from torch.optim import Optimizer

from torchest.core.errors import NanLossDuringTrainingError
from torchest.state.train_state import TrainState
from torchest.step.step_options import StepOptions

DEFERRING_DEVICES = ("cuda",)
CHECK_STEPS = 100


def nan_loss_error(
    loss: float, step: int, cause: str | None = None, was_applied: bool = False
) -> Exception:
    """The error for a `loss` that is NaN or infinite in the step numbered `step`."""
    outcome = (
        "nothing from that step on was saved"
        if was_applied
        else "that step was neither applied nor saved"
    )
    return NanLossDuringTrainingError(
        f"The loss is {loss} in step {step}, so {outcome}. "
        + (cause or "Lower the learning rate, set clip_grad_norm, or look for NaNs in the input.")
    )


class DeviceNanGuard:
    """Keeps the verdict on the device. From the first bad loss on, `optimizers` make no update.

    A fused optimizer skips its kernel while its `found_inf` is set, which is how loss scaling
    works too. The host asks with `check`: before anything is saved, and now and then.
    """

    def __init__(self, optimizers: Collection[Optimizer], device: torch.device, step: int) -> None:
        self._failed = torch.zeros((), device=device)
        self._good_steps = torch.full((), step, dtype=torch.float64, device=device)
        self._first_bad_loss = torch.zeros((), device=device)
        self._blocks = bool(optimizers)
        for optimizer in optimizers:
            optimizer.found_inf = self._failed  # type: ignore[attr-defined]

    def watch(self, loss: torch.Tensor) -> None:
        """Takes in a step's loss, before that step's update."""
        self._first_bad_loss = torch.where(self._failed.bool(), self._first_bad_loss, loss)
        self._failed.copy_(~self._first_bad_loss.isfinite())
        self._good_steps += 1 - self._failed

    def check(self) -> None:
        """Waits for the device, and raises if any loss so far was bad."""
        if not math.isfinite(loss := self._first_bad_loss.item()):
            raise nan_loss_error(loss, int(self._good_steps) + 1, was_applied=not self._blocks)


def guard_for(
    state: TrainState, device: torch.device, options: StepOptions
) -> DeviceNanGuard | None:
    """The guard for a replica that is alone, or None if each step is to read its loss."""
    optimizers = state.optimizers.values()
    is_costly = options.fast_paths and device.type in DEFERRING_DEVICES
    if not is_costly or state.lr_schedulers.needs_loss:
        return None
    stock = all(type(o).__module__.startswith("torch.optim") for o in optimizers)
    fused = all(group.get("fused") for o in optimizers for group in o.param_groups)
    if optimizers and stock and fused and state.scaler is None:
        return DeviceNanGuard(optimizers, device, state.step)
    return DeviceNanGuard((), device, state.step) if options.gpu_fast_paths else None
