"""Pruning: listing a new checkpoint in the state file, and deleting the old ones."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from torchest.checkpoint import folder, layout
from torchest.checkpoint.best import read_best
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files
from torchest.core.errors import CheckpointError


@dataclass
class Retention:
    """Decides which checkpoints of one `model_dir` are kept. The best one is never pruned.

    It lists the folder once and then tracks it in memory, so the cost of a save does not grow with
    the number of checkpoints.

    Attributes:
        keep_max: How many of the newest to keep. None or 0 keeps all.
        keep_every_hours: One older checkpoint per this interval is kept permanently.
        is_pinned: Whether a step is still needed, by an evaluator for example.
    """

    keep_max: int | None = None
    keep_every_hours: float = float("inf")
    is_pinned: Callable[[int], bool] | None = None
    _listed: list[int] | None = field(default=None, init=False)
    _unlisted: list[int] = field(default_factory=list, init=False)  # not in the state file
    _last_kept_at: float = field(default=0.0, init=False)

    def commit(self, model_dir: str, step: int, since: float) -> None:
        """Makes `step` the newest checkpoint and prunes. `since` is when training started."""
        if not self.keep_max:
            folder.write_checkpoint_state(model_dir, [step])  # as TensorFlow: nothing to track
            return
        if self._listed is None:
            self._listed, self._last_kept_at = _listed_steps(model_dir), since
            self._unlisted = sorted({*folder.steps_on_disk(model_dir)} - {*self._listed})
        listed = [*(earlier for earlier in self._listed if earlier < step), step]
        old, newest = listed[: -self.keep_max], listed[-self.keep_max :]
        # An evaluator claims a checkpoint and then checks that it is still listed, while we
        # unlist it and then look for a claim: at least one of us sees the other.
        pinned = self._pinned(model_dir, old)
        folder.write_checkpoint_state(model_dir, [*pinned, *newest])
        if late := self._pinned(model_dir, sorted({*old} - {*pinned})):
            pinned = sorted([*pinned, *late])
            folder.write_checkpoint_state(model_dir, [*pinned, *newest])
        self._listed = [*pinned, *newest]
        self._sweep_unlisted(model_dir, step)
        for expired in sorted({*old} - {*pinned}):
            self._expire(layout.checkpoint_path(model_dir, expired))

    def _pinned(self, model_dir: str, steps: list[int]) -> list[int]:
        # Claims are read first, because an evaluator records the best before it drops its claim.
        claimed = {step for step in steps if self.is_pinned is not None and self.is_pinned(step)}
        best = read_best(model_dir) if steps else None
        return [step for step in steps if step in claimed or (best and best.step == step)]

    def _sweep_unlisted(self, model_dir: str, newest: int) -> None:
        """Deletes unlisted folders that a crash left incomplete. Complete ones are permanent."""
        while self._unlisted and self._unlisted[0] <= newest:
            path = layout.checkpoint_path(model_dir, step := self._unlisted.pop(0))
            if not layout.is_complete(path):
                files.remove(path)
            elif step != newest:
                self._last_kept_at = max(self._last_kept_at, _created(path))

    def _expire(self, path: str) -> None:
        if (created := _created(path)) - self._last_kept_at >= self.keep_every_hours * 3600:
            self._last_kept_at = created
            return
        files.remove(files.join(path, layout.MANIFEST))  # first, so a crash leaves it uncommitted
        files.remove(path)


def _listed_steps(model_dir: str) -> list[int]:
    state = folder.get_checkpoint_state(model_dir)
    paths = [] if state is None else state.all_model_checkpoint_paths
    steps = {layout.step_of(path) for path in paths if layout.is_complete(path)}
    return sorted(step for step in steps if step is not None)


def _created(path: str) -> float:
    with contextlib.suppress(CheckpointError):
        return Checkpoint(path, amended=False).created
    return 0.0
