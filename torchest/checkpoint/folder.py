"""The checkpoints of a `model_dir`, and the state file that lists them."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from torchest.checkpoint import layout
from torchest.checkpoint.best import BEST, read_best
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files
from torchest.core.errors import CheckpointError, CorruptCheckpointError

logger = logging.getLogger(__name__)

STATE_FILE = "checkpoint"
_LINE = re.compile(r'^\s*(model_checkpoint_path|all_model_checkpoint_paths)\s*:\s*"(.+)"', re.M)


@dataclass(frozen=True)
class CheckpointState:
    """What the state file says: the newest checkpoint's path, and all that are listed."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]


def get_checkpoint_state(checkpoint_dir: files.PathLike) -> CheckpointState | None:
    """Reads the state file of `checkpoint_dir`. None if there is none."""
    try:
        text = files.read(path := files.join(checkpoint_dir, STATE_FILE)).decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnicodeDecodeError as error:
        raise CorruptCheckpointError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8, "
            "or remove it to go on from the newest checkpoint."
        ) from None
    lines = [(key, files.join(checkpoint_dir, name)) for key, name in _LINE.findall(text)]
    newest = [path for key, path in lines if key == "model_checkpoint_path"]
    listed = [path for key, path in lines if key != "model_checkpoint_path"]
    return CheckpointState(newest[0], listed or newest) if newest else None


def write_checkpoint_state(model_dir: str, steps: list[int]) -> None:
    """Lists `steps`, the last as the newest. Names are relative, so the folder can be moved."""
    lines = [f'model_checkpoint_path: "model.ckpt-{steps[-1]}"\n']
    lines += [f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in steps]
    files.publish(files.join(model_dir, STATE_FILE), "".join(lines).encode())


def steps_on_disk(model_dir: files.PathLike) -> list[int]:
    """The steps that have a folder, committed or not, in rising order."""
    steps = map(layout.step_of, files.list_names(model_dir))
    return sorted(step for step in steps if step is not None)


def latest_checkpoint(checkpoint_dir: files.PathLike) -> str | None:
    """The path of the newest checkpoint in `checkpoint_dir`, or None."""
    return next(iter(_newest_first(os.fspath(checkpoint_dir))), None)


def _newest_first(model_dir: str) -> Iterable[str]:
    # The state file decides, so that editing it rolls a job back, as it does in TensorFlow.
    state = get_checkpoint_state(model_dir)
    newest = None if state is None else state.model_checkpoint_path
    found = newest is not None and layout.is_complete(newest)
    if newest is not None and found:
        yield newest
    limit = None if newest is None else layout.step_of(newest)
    steps = steps_on_disk(model_dir)[::-1]
    for step in sorted(steps, key=lambda step: limit is not None and step >= limit):
        path, is_later = layout.checkpoint_path(model_dir, step), step >= (limit or 0)
        if limit is not None and is_later and found:
            return  # later steps are a fallback, used only if no other checkpoint exists
        if layout.is_complete(path):
            found = found or limit is None or not is_later
            yield path


def weights_of(model_dir: str, step: int) -> str | None:
    """The `weights_id` of the checkpoint of `step`, or None if that is gone or damaged."""
    try:
        return Checkpoint(layout.checkpoint_path(model_dir, step)).weights_id
    except CheckpointError:
        return None


def open_latest(model_dir: str, verify: Iterable[str] | None = None) -> Checkpoint | None:
    """The newest checkpoint whose sections `verify` (by default, all) are intact."""
    state = get_checkpoint_state(model_dir)
    damage = None
    newest = state.model_checkpoint_path if state else None
    is_gone = newest and not (layout.is_complete(newest) or files.exists(f"{newest}.index"))
    if newest and is_gone and get_checkpoint_state(model_dir) == state:  # not just pruned
        message = "%s is missing. Looking for an earlier checkpoint, or else a later one."
        logger.warning(message, files.join(newest, layout.MANIFEST))
    for path in _newest_first(model_dir):
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(verify)
        except CorruptCheckpointError as error:
            logger.warning("%s Looking for an earlier checkpoint.", error)
            damage = damage or error
        else:
            return checkpoint
    if get_checkpoint_state(model_dir) != state:  # a running job has saved and pruned meanwhile
        return open_latest(model_dir, verify)
    if newest and files.exists(f"{newest}.index"):
        raise CheckpointError(
            f"{model_dir} holds TensorFlow checkpoints. Use a new model_dir, and pass this one as "
            "warm_start_from."
        )
    if damage is None and state is None:
        return None
    cause = damage or f"Its {STATE_FILE} file names {newest}."
    raise CorruptCheckpointError(
        f"No checkpoint in {model_dir} is intact. {cause} Restore the files, or start again in a "
        "new model_dir."
    )


def open_checkpoint(path: files.PathLike, verify: Iterable[str] | None = ()) -> Checkpoint:
    """The checkpoint at `path`, or the newest intact one if that is a `model_dir`.

    `<model_dir>/best` is an alias for the best checkpoint, unless that folder exists.
    """
    path = os.fspath(path)
    if files.split(path)[1] == BEST and not files.exists(path):
        return _open_best(files.split(path)[0])
    if layout.is_complete(path) or layout.step_of(path) is not None:
        return Checkpoint(path)
    checkpoint = open_latest(path, verify)
    if checkpoint is None:
        raise CheckpointError(
            f"There is no checkpoint in {path}. Train first, or point to a folder that has one."
        )
    return checkpoint


def _open_best(model_dir: str) -> Checkpoint:
    if (best := read_best(model_dir)) is None:
        raise CheckpointError(
            f"{model_dir} has no best checkpoint. train_and_evaluate keeps one if it is given "
            "EvalSpec(best_metric=...), once an evaluation has had a finite value of that metric."
        )
    newest = layout.step_of(latest_checkpoint(model_dir) or "")
    if weights_of(model_dir, best.step) != best.weights or best.step > (newest or 0):
        raise CheckpointError(
            f"The best checkpoint of {model_dir}, that of step {best.step}, was removed or rolled "
            "back. Run the job again to rank those that remain."
        )
    return Checkpoint(layout.checkpoint_path(model_dir, best.step))
