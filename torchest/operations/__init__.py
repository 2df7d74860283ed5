"""Looking after a job from outside, with nothing but its `model_dir`."""

from torchest.operations.comparison import Comparison, RunSummary, compare
from torchest.operations.going_back import Rollback, rollback, undo_rollback
from torchest.operations.job_status import JobStatus, status

__all__ = [
    "Comparison",
    "JobStatus",
    "Rollback",
    "RunSummary",
    "compare",
    "rollback",
    "status",
    "undo_rollback",
]
