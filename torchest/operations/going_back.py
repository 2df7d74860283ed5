"""`rollback` and its undoing. Nothing is ever deleted: what no longer counts is moved aside."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchest.checkpoint import codec, layout
from torchest.checkpoint.best import best_path
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.folder import get_checkpoint_state, latest_checkpoint
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.writing import naming_write_errors
from torchest.cluster.health.task_reports import LIVE
from torchest.core import files
from torchest.core.checks import check_int
from torchest.core.errors import CheckpointError, ConfigError, listing
from torchest.estimator.job.model_dir_lock import lock_model_dir
from torchest.estimator.train import set_aside
from torchest.estimator.train.set_aside import Moves
from torchest.export.export_dir import list_exports
from torchest.operations.job_status import status, tasks_of
from torchest.operations.model_dirs import check_model_dir, kept_steps
from torchest.summary.event_reader import read_scalars
from torchest.summary.writer import clear_writers

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# What a folder in `abandoned` holds: as a rollback left it, as an undoing did, and once it is back.
_RECORD, _DISPLACED, _UNDONE = "rollback.json", "displaced.json", "undone.json"


@dataclass(frozen=True)
class Rollback:
    """What a rollback, or its undoing, has done. Paths are within `model_dir`.

    Attributes:
        step: The step that the job now goes on from.
        folder: Where things were set aside, if any were.
        set_aside: What was moved there.
        restored: What was moved back.
    """

    step: int
    folder: str | None
    set_aside: list[str]
    restored: list[str]


def rollback(model_dir: files.PathLike, to: int | str) -> Rollback:
    """Makes the job go on from the checkpoint of the step `to`, or from the end of that span.

    Later checkpoints, results and exports move into `abandoned`. It is refused while the job runs.
    If it is killed, the next rollback or the job itself finishes it.
    """
    with _holding(model_dir) as folder:
        set_aside.finish_moves(folder)
        step = _step_of(folder, to)
        Checkpoint(layout.checkpoint_path(folder, step)).verify()
        later = list(set_aside.later_than(folder, step))
        moves, aside = _moves_aside(folder, step, later)
        if later:
            _write_record(folder, files.join(aside, _RECORD), moves)
        set_aside.make_moves(folder, [moves])
    _warn_of_no_export(folder, later)
    return Rollback(step, aside if later else None, later, [])


def undo_rollback(model_dir: files.PathLike, aside: files.PathLike | None = None) -> Rollback:
    """Brings back what the last rollback set aside. What was trained since is set aside instead.

    Args:
        model_dir: Where the job is.
        aside: The folder in `abandoned` to bring back, if it is another. That may be one that an
            undoing has made.
    """
    with _holding(model_dir) as folder:
        if any(stage.restores for stage in set_aside.finish_moves(folder)):
            return Rollback(_listed(folder)[-1], None, [], [])  # an undoing was interrupted
        before, record = _find_record(folder, aside)
        saved = read_document(files.join(folder, before, record), "rollback", FORMAT_VERSION)
        step, listed, paths, curves = codec.decode(saved["content"])
        _check_whole(folder, before, paths)
        kept = {*kept_steps(folder)}
        if listed[-1] <= step and listed[-1] not in kept:
            raise CheckpointError(f"{before} goes with step {listed[-1]}, which has been pruned.")
        later = list(set_aside.later_than(folder, step))
        later += [path for path in _exports_after(folder, paths) if path not in later]
        if (
            best_path("") in paths
            and best_path("") not in later
            and files.exists(best_path(folder))
        ):
            later.append(best_path(""))
        away, new = _moves_aside(folder, step, later)
        if later:
            _write_record(folder, files.join(new, _DISPLACED), away)
        listed = [own for own in listed if own in kept or own > step]
        back = [(files.join(before, path), path) for path in reversed(paths)]
        back.append((files.join(before, record), files.join(before, _UNDONE)))
        set_aside.make_moves(folder, [*[away] * bool(later), Moves(back, step, curves, listed)])
    _warn_of_no_export(folder, later)
    return Rollback(listed[-1], new if later else None, later, paths)


@contextlib.contextmanager
def _holding(model_dir: files.PathLike) -> Iterator[str]:
    folder = check_model_dir(model_dir)
    if running := [task.name for task in tasks_of(folder) if task.state in LIVE]:
        raise ConfigError(
            f"The job in {folder} is running ({listing(running)}). Stop all its tasks first. One "
            "that was killed on another machine counts as running for half a minute."
        )
    with lock_model_dir(folder):
        try:
            yield folder
        finally:
            clear_writers()


def _step_of(model_dir: str, to: int | str) -> int:
    spans, newest = status(model_dir).spans, _listed(model_dir)[-1:]
    kept = [step for step in kept_steps(model_dir) if not newest or step <= newest[0]]
    step: Any = to
    if isinstance(to, str):
        number = int(to) if to.isdecimal() else layout.step_of(to)
        if (step := spans.get(to, number)) != number and number in kept:
            raise ConfigError(
                f"{to} is both a step and a span, which ended at step {step}. Say which, with "
                f"model.ckpt-{number} or model.ckpt-{step}."
            )
    if step is not None:
        check_int("to", step, 0)
    if step in kept:
        return int(step)
    usable = [f"{name!r} ({own})" for name, own in spans.items() if own in kept]
    what = f"no span {to!r}" if step is None else f"no checkpoint of step {step}"
    what += f", where {to!r} ended" * (to in spans)
    pruned = (
        ", which has been pruned or was never saved"
        if kept and 0 <= (step or -1) < kept[-1]
        else ""
    )
    raise CheckpointError(
        f"{model_dir} has {what}{pruned}. It has the steps {listing(kept[::-1], 30) or 'none'}"
        + (f", and the spans {listing(usable[::-1], 30)}." if usable else ".")
    )


def _listed(model_dir: str) -> list[int]:
    """The checkpoints that the state file lists, the newest last."""
    state = get_checkpoint_state(model_dir)
    newest = layout.step_of(latest_checkpoint(model_dir) or "")
    steps = map(layout.step_of, state.all_model_checkpoint_paths if state else ())
    return [] if newest is None else [*(s for s in steps if s is not None and s < newest), newest]


def _moves_aside(model_dir: str, step: int, later: list[str]) -> tuple[Moves, str]:
    aside = set_aside.new_aside()
    paths = [(path, files.join(aside, path)) for path in later]
    return Moves(paths, step, {}, [*(own for own in _listed(model_dir) if own < step), step]), aside


def _write_record(model_dir: str, record: str, moves: Moves) -> None:
    curves = {
        name: {k: v for k, v in read_scalars(files.join(model_dir, name)).items() if k > moves.step}
        for name in set_aside.evaluation_names(model_dir)
    }
    content = [moves.step, _listed(model_dir), [source for source, _ in moves.paths], curves]
    with naming_write_errors(path := files.join(model_dir, record)):
        write_document(path, "rollback", FORMAT_VERSION, {"content": codec.encode(content)})


def _find_record(model_dir: str, wanted: files.PathLike | None) -> tuple[str, str]:
    """The folder `wanted` and its record, or else those of the last rollback that still stands."""
    name_wanted = None if wanted is None else files.split(os.fspath(wanted).rstrip("/"))[1]
    others = []
    for name in sorted(files.list_names(files.join(model_dir, layout.ABANDONED)), reverse=True):
        held = files.list_names(files.join(model_dir, aside := files.join(layout.ABANDONED, name)))
        for record in {_RECORD, _DISPLACED}.intersection(held if len(held) > 1 else ()):
            if name == name_wanted or (wanted is None and record == _RECORD):
                return aside, record
            others.append(aside)
    what = "no rollback to undo" if wanted is None else f"nothing to bring back from {wanted}"
    hint = f" These can be brought back by name: {listing(others, 12)}." if others else ""
    raise ConfigError(f"{model_dir} has {what}.{hint}")


def _exports_after(model_dir: str, paths: list[str]) -> Iterator[str]:
    """The exports that a server would prefer to those among `paths`, for their higher numbers."""
    versions = [files.split(path) for path in paths if path.startswith("export/")]
    for base in sorted({base for base, _ in versions}):
        first = min(int(name) for own, name in versions if own == base)
        names = (files.split(path)[1] for path in list_exports(files.join(model_dir, base)))
        yield from (files.join(base, name) for name in names if int(name) >= first)


def _warn_of_no_export(model_dir: str, moved: list[str]) -> None:
    for base in sorted({files.split(path)[0] for path in moved if path.startswith("export/")}):
        if not list_exports(path := files.join(model_dir, base)):
            logger.warning(
                "No export is left in %s, so a server that watches it keeps serving the model that "
                "was set aside. Export this step into that folder, with `torchest export -o` or by "
                "running the job.",
                path,
            )


def _check_whole(model_dir: str, aside: str, paths: list[str]) -> None:
    if gone := [path for path in paths if not files.exists(files.join(model_dir, aside, path))]:
        raise CheckpointError(
            f"That cannot be undone, because {files.join(model_dir, aside)} no longer "
            f"holds {listing(gone)}. Put that back, or remove the folder."
        )
