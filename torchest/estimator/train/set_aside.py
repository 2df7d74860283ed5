"""Setting aside what came after the step that a job goes on from.

A job goes back by a rollback, when its `checkpoint` file is edited, or when its newest checkpoint
is damaged. Later checkpoints, results and exports then describe a run that no longer exists.
"""

import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from torchest.checkpoint import codec, layout
from torchest.checkpoint.best import best_path, read_best
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.folder import steps_on_disk, write_checkpoint_state
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import listing
from torchest.export import export_dir as exports
from torchest.summary.entries import LogEntry
from torchest.summary.trackers.tensorboard_tracker import TensorBoardTracker
from torchest.summary.writer import get_writer

logger = logging.getLogger(__name__)

_JOURNAL_VERSION = 1


def set_aside_later(model_dir: str, step: int) -> None:
    """Moves all that is of a later step than `step` into a new folder in `abandoned`."""
    later = list(later_than(model_dir, step))
    if not later:
        return
    check_owner(model_dir)
    aside = files.join(model_dir, new_aside())
    logger.warning(
        "The job goes on from step %d. What came after that no longer counts, and is moved into "
        "%s: %s.",
        step,
        aside,
        listing(later, 8),
    )
    with naming_write_errors(aside):
        _end_curves(model_dir, step)
        for name in reversed(later):  # the checkpoints last, so that a kill leaves them to be found
            files.move(files.join(model_dir, name), files.join(aside, name))


def new_aside() -> str:
    """A folder, within `model_dir`, for what is set aside now."""
    return files.join(layout.ABANDONED, f"{time.time():.6f}")


class Moves(NamedTuple):
    """One stage of a rollback, or of its undoing. Doing it twice is like doing it once.

    Attributes:
        paths: What is moved, and where to, within `model_dir`.
        step: Evaluation curves end at this step.
        curves: The scalars that follow then, by folder and step.
        listed: The checkpoints that are listed afterwards, the newest last.
    """

    paths: list[tuple[str, str]]
    step: int
    curves: dict[str, dict[int, dict[str, float]]]
    listed: list[int]

    @property
    def restores(self) -> bool:
        """Whether it brings anything back."""
        return not all(target.startswith(layout.ABANDONED) for _, target in self.paths)


def make_moves(model_dir: str, stages: list[Moves]) -> None:
    """Does `stages` in turn. They are written down first, so that a kill cannot leave them half."""
    with naming_write_errors(path := _journal(model_dir)):
        for number, stage in enumerate(stages):
            left = codec.encode([list(own) for own in stages[number:]])
            write_document(path, "moves", _JOURNAL_VERSION, {"stages": left})
            if not stage.restores:  # a reader must never be sent to a checkpoint that is not there
                write_checkpoint_state(model_dir, stage.listed)
            for source, target in stage.paths:
                check_owner(model_dir)
                if files.exists(files.join(model_dir, source)):
                    files.move(files.join(model_dir, source), files.join(model_dir, target))
            _end_curves(model_dir, stage.step)
            for name, points in stage.curves.items():
                entries = [LogEntry(step, own, source=name) for step, own in points.items()]
                TensorBoardTracker(model_dir).write(entries)
            write_checkpoint_state(model_dir, stage.listed)
        files.remove(path)


def has_moves(model_dir: str) -> bool:
    """Whether a rollback, or its undoing, was interrupted."""
    return files.exists(_journal(model_dir))


def finish_moves(model_dir: str) -> list[Moves]:
    """Finishes what `make_moves` has begun, if anything, and returns those stages."""
    if not has_moves(model_dir):
        return []
    saved = read_document(_journal(model_dir), "moves", _JOURNAL_VERSION)
    make_moves(model_dir, stages := [Moves(*stage) for stage in codec.decode(saved["stages"])])
    return stages


def _journal(model_dir: str) -> str:
    return files.join(model_dir, "state", "moves.json")


def _end_curves(model_dir: str, step: int) -> None:
    for name in evaluation_names(model_dir):
        writer = get_writer(files.join(model_dir, name))
        writer.mark_restart(step + 1)
        writer.flush()


def later_than(model_dir: str, step: int) -> Iterator[str]:
    """The paths, within `model_dir`, of what is later than `step`."""
    for other in steps_on_disk(model_dir):
        if other > step and layout.is_complete(path := layout.checkpoint_path(model_dir, other)):
            yield files.split(path)[1]
    for name in files.list_names(files.join(model_dir, "export")):
        # An export is never older than the one before it, so most are not read.
        for path in reversed(exports.list_exports(files.join(model_dir, "export", name))):
            if (signature := exports.intact_signature(path)) is not None:
                if signature["global_step"] <= step:
                    break
                yield files.join("export", name, files.split(path)[1])
    for name in evaluation_names(files.join(model_dir, "state")):
        for record in files.list_names(files.join(model_dir, "state", name)):
            if (stem := record.removesuffix(".json")).isdecimal() and int(stem) > step:
                yield files.join("state", name, record)
    if (best := read_best(model_dir)) is not None and best.step > step:
        yield best_path("")


def evaluation_names(folder: str) -> list[str]:
    """The folders of the evaluation sets in `folder`."""
    return [name for name in files.list_names(folder) if name.partition("_")[0] == "eval"]
