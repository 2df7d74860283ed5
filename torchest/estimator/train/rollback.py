"""Setting aside what came after the step that a job goes on from.

A job goes back when its `checkpoint` file is edited, or its newest checkpoint is damaged. Later
checkpoints, results and exports then describe a run that no longer exists.
"""

import logging
import time
from collections.abc import Iterator

from torchest.checkpoint import layout
from torchest.checkpoint.best import best_path, read_best
from torchest.checkpoint.folder import steps_on_disk
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import listing
from torchest.export import export_dir as exports
from torchest.summary.writer import get_writer

logger = logging.getLogger(__name__)


def set_aside_later(model_dir: str, step: int) -> None:
    """Moves all that is of a later step than `step` into a new folder in `abandoned`."""
    later = list(later_than(model_dir, step))
    if not later:
        return
    check_owner(model_dir)
    aside = files.join(model_dir, layout.ABANDONED, f"{time.time():.3f}")
    logger.warning(
        "The job goes on from step %d. What came after that no longer counts, and is moved into "
        "%s: %s.",
        step,
        aside,
        listing(later, 8),
    )
    with naming_write_errors(aside):
        for name in _evaluation_names(model_dir):
            writer = get_writer(files.join(model_dir, name))
            writer.mark_restart(step + 1)
            writer.flush()
        for name in reversed(later):  # the checkpoints last, so that a kill leaves them to be found
            files.move(files.join(model_dir, name), files.join(aside, name))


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
    for name in _evaluation_names(files.join(model_dir, "state")):
        for record in files.list_names(files.join(model_dir, "state", name)):
            if (stem := record.removesuffix(".json")).isdecimal() and int(stem) > step:
                yield files.join("state", name, record)
    if (best := read_best(model_dir)) is not None and best.step > step:
        yield best_path("")


def _evaluation_names(folder: str) -> list[str]:
    return [name for name in files.list_names(folder) if name.partition("_")[0] == "eval"]
