"""Stepping the learning-rate schedulers at the right moments."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau


class Schedules:
    """One scheduler per optimizer, stepped after each global step or after each epoch.

    `ReduceLROnPlateau` needs a loss. If the job evaluates, it is stepped with the loss of each
    evaluation; if not, with the mean training loss of the step or the epoch.

    Attributes:
        schedulers: The schedulers, by the names of their optimizers.
        needs_loss: Whether any of them goes by the training loss.
    """

    def __init__(self, schedulers: dict[str, Any], interval: str, evaluates: bool) -> None:
        self.schedulers = schedulers
        self._interval = interval
        plateaus = any(isinstance(s, ReduceLROnPlateau) for s in schedulers.values())
        self.needs_loss = plateaus and not evaluates
        self._loss_sum, self._losses = 0.0, 0
        for scheduler in schedulers.values():
            # A schedule follows the global step, even on steps that this optimizer sits out.
            # torch would warn that it was stepped first.
            if hasattr(scheduler, "optimizer"):
                scheduler.optimizer._opt_called = True

    def after_step(self, loss: float | None) -> None:
        """Counts a global step. `loss` is None if another worker took it."""
        if not self.schedulers:
            return
        if loss is not None and self.needs_loss:
            self._loss_sum, self._losses = self._loss_sum + loss, self._losses + 1
        if self._interval == "step":
            self._step()

    def after_epoch(self) -> None:
        """Counts a pass over the input."""
        if self._interval == "epoch":
            self._step()

    def after_evaluation(self, loss: float) -> None:
        """Passes on an evaluation's loss."""
        for scheduler in self.schedulers.values():
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(loss)

    def _step(self) -> None:
        for scheduler in self.schedulers.values():
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            elif self._losses:
                scheduler.step(self._loss_sum / self._losses)
        self._loss_sum, self._losses = 0.0, 0

    def state_dict(self) -> dict[str, Any]:
        """The losses since the schedulers last stepped. Their own state is saved apart."""
        return {"loss_sum": self._loss_sum, "losses": self._losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reverse of `state_dict`."""
        self._loss_sum, self._losses = state["loss_sum"], state["losses"]
