"""Ending a job that is restarted again and again without getting any further."""

from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.errors import ClusterError, CorruptCheckpointError

FORMAT_VERSION = 1


def count_start(model_dir: str, limit: int, checkpoint_step: int | None, step: int) -> None:
    """Counts a start at `step`, and raises if `limit` starts have led to no newer checkpoint.

    Replicas that carry their state past a fault start from a later step than the checkpoint's. Such
    a start is not counted if it is further on than any before it.
    """
    record = {"checkpoint": checkpoint_step, "furthest": checkpoint_step or 0, "starts": 0}
    try:
        saved = read_document(path := _path(model_dir), "restarts", FORMAT_VERSION)
        if saved["checkpoint"] == checkpoint_step:
            record = {key: saved[key] for key in record}
    except (FileNotFoundError, CorruptCheckpointError):
        pass
    furthest, starts = record["furthest"] or 0, record["starts"] or 0
    if step <= furthest and starts >= limit:
        origin = (
            "nothing" if checkpoint_step is None else f"the checkpoint of step {checkpoint_step}"
        )
        raise ClusterError(
            f"The job has started {starts} times from {origin} without saving a newer one, which "
            "is its max_restarts_without_progress. The logs of those runs say what ended them. "
            f"Once that is mended, remove {path} or raise the limit."
        )
    record |= {"furthest": max(step, furthest), "starts": starts + (step <= furthest)}
    with naming_write_errors(path):
        write_document(path, "restarts", FORMAT_VERSION, record)


def forget_starts(model_dir: str) -> None:
    """Clears the count, after a call has ended as it should."""
    files.remove(_path(model_dir))


def _path(model_dir: str) -> str:
    return files.join(model_dir, "state", "restarts.json")
