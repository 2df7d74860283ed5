"""Listing a new checkpoint in the state file, and then removing those that are too old."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from torchest.checkpoint import folder, layout
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files
from torchest.core.errors import CheckpointError


@dataclass(frozen=True)
class Retention:
    """Which checkpoints stay.

    Attributes:
        keep_max: How many of the newest. None or 0 keeps all.
        keep_every_hours: One older checkpoint per this span stays for good.
        is_wanted: Whether a step is still needed, by an evaluator for example.
    """

    keep_max: int | None = None
    keep_every_hours: float = float("inf")
    is_wanted: Callable[[int], bool] | None = None

    def commit(self, model_dir: str, step: int, since: float) -> None:
        """Makes `step` the newest checkpoint and prunes. Training here began at `since`."""
        if not self.keep_max:
            folder.write_checkpoint_state(model_dir, [step])  # as TensorFlow: nothing to track
            return
        listed = [*self._listed_before(model_dir, step), step]
        old = listed[: -self.keep_max]
        # An evaluator claims a checkpoint and then checks that it is still listed, while we
        # unlist it and then look for a claim: at least one of us sees the other.
        wanted = self._wanted(old)
        folder.write_checkpoint_state(model_dir, [*wanted, *listed[-self.keep_max :]])
        expired = [candidate for candidate in old if candidate not in wanted]
        if late := self._wanted(expired):
            folder.write_checkpoint_state(model_dir, sorted({*listed} - {*expired} | {*late}))
        self._prune(model_dir, listed, [s for s in expired if s not in late], since)

    def _wanted(self, steps: list[int]) -> list[int]:
        return [step for step in steps if self.is_wanted is not None and self.is_wanted(step)]

    @staticmethod
    def _listed_before(model_dir: str, step: int) -> list[int]:
        state = folder.get_checkpoint_state(model_dir)
        paths = [] if state is None else state.all_model_checkpoint_paths
        steps = {layout.step_of(path) for path in paths if layout.is_complete(path)}
        return sorted(s for s in steps if s is not None and s < step)

    def _prune(self, model_dir: str, listed: list[int], expired: list[int], since: float) -> None:
        for step in folder.steps_on_disk(model_dir):
            path = layout.checkpoint_path(model_dir, step)
            if step >= listed[-1] or (step in listed and step not in expired):
                continue
            if not layout.is_complete(path):  # left by a kill
                files.remove(path)
            elif step not in expired:
                since = max(since, _created(path))
            elif _created(path) - since >= self.keep_every_hours * 3600:
                since = _created(path)
            else:
                files.remove(files.join(path, layout.MANIFEST))  # first: it is whole or it is gone
                files.remove(path)


def _created(path: str) -> float:
    with contextlib.suppress(CheckpointError):
        return Checkpoint(path).created
    return 0.0
