"""`torchest status`."""

import dataclasses
import datetime
import sys
import time

import click

from torchest import operations
from torchest.cli.output import print_json
from torchest.cli.tables import aligned, cell, titled_table
from torchest.cluster.health.task_reports import BEAT_SECS, LIVE, TaskReport
from torchest.core.errors import listing


@click.command()
@click.argument("model_dir")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the parameters.")
@click.option("--watch", is_flag=True, help="Print it again every two seconds, until the job ends.")
def status(model_dir: str, as_json: bool, watch: bool) -> None:
    """Show what the job in MODEL_DIR is doing, and each of its tasks.

    It only reads files, so it works from any machine that sees the folder.

    \b
    Example:
      torchest status s3://bucket/runs/a --watch
    """
    while True:
        job = operations.status(model_dir)
        if as_json:
            print_json(dataclasses.asdict(job))
        else:
            if watch and sys.stdout.isatty():
                click.clear()
            click.echo(_text(job))
        if not (watch and job.state in LIVE):
            return
        time.sleep(BEAT_SECS)


def _text(job: operations.JobStatus) -> str:
    left = None if job.secs_left is None else datetime.timedelta(seconds=round(job.secs_left))
    spans = [f"{name} ({step})" for name, step in reversed(job.spans.items())]
    facts = {
        "State": job.state,
        "Step": job.step if job.last_step is None else f"{job.step} of {job.last_step}",
        "Rate": job.steps_per_sec and f"{job.steps_per_sec:.4g} steps/s",
        "Time left": left,
        "Slowest": job.slowest,
        "Checkpoints": listing(job.checkpoints[::-1], 8),
        "Spans": listing(spans, 8),
        "Unfinished span": job.unfinished_span,
    }
    parts = ["\n".join(aligned([own for own in facts.items() if own[1] not in (None, "")]))]
    if job.message:
        parts.append("\n".join(map(cell, job.message.splitlines())))
    if job.tasks:
        parts.append(titled_table("tasks", list(map(_row, job.tasks))))
    return "\n\n".join(parts)


def _row(task: TaskReport) -> dict[str, object]:
    own_secs, share = task.own_step_secs, task.input_wait
    return {
        "task": task.name,
        "state": task.state,
        "step": task.step,
        "steps/s": task.steps_per_sec and f"{task.steps_per_sec:.4g}",
        "own ms/step": own_secs and f"{1000 * own_secs:.4g}",
        "input wait": None if share is None else f"{share:.0%}",
        "host": task.host,
        "pid": task.pid,
    }
