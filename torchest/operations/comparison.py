"""`compare`: runs side by side."""

from dataclasses import dataclass
from typing import Any

from torchest.checkpoint.best import read_best
from torchest.core import files
from torchest.core.errors import ConfigError
from torchest.core.ranking import Criterion, is_measured
from torchest.estimator.train.set_aside import evaluation_names
from torchest.operations.job_status import status
from torchest.summary.event_reader import read_scalars

Metrics = dict[str, float]


@dataclass(frozen=True)
class RunSummary:
    """One run. Its results are by the folder of their set, such as `eval`, with `global_step`.

    Attributes:
        model_dir: Where it is.
        state: See `JobStatus`.
        step: The global step that it has reached.
        parameters: Its values of the parameters that differ. One that it lacks is left out.
        last: The last result of each set.
        best: The best result of each set.
        ranked_by: The metric that decides which is best, and whether its `min` or `max` is.
    """

    model_dir: str
    state: str
    step: int | None
    parameters: dict[str, Any]
    last: dict[str, Metrics]
    best: dict[str, Metrics]
    ranked_by: tuple[str, str]


@dataclass(frozen=True)
class Comparison:
    """The `runs` in the order given, and the names of the parameters that are `differing`."""

    runs: list[RunSummary]
    differing: list[str]


def compare(
    *model_dirs: files.PathLike, metric: str | None = None, mode: str | None = None
) -> Comparison:
    """The parameters in which some runs differ, and each one's best and last results.

    The best is by `metric` and its `mode`, or else by each job's `best_metric`, or by the loss.
    """
    if len(model_dirs) == 1 and isinstance(model_dirs[0], list | tuple):
        model_dirs = tuple(model_dirs[0])
    if not model_dirs:
        raise ConfigError("compare needs at least one model_dir.")
    given = Criterion.of(metric or "loss", mode) if metric or mode else None
    jobs = [status(folder) for folder in model_dirs]
    recorded = [job.parameters for job in jobs if job.parameters]
    names = dict.fromkeys(name for own in recorded for name in own)
    differing = [n for n in names if len({repr(own.get(n, ...)) for own in recorded}) > 1]
    runs = []
    for job in jobs:
        own = {name: job.parameters[name] for name in differing if name in job.parameters}
        criterion, curves = given or _criterion(job.model_dir), _results(job.model_dir)
        last = {name: results[-1] for name, results in curves.items()}
        best = {name: _best(results, criterion) for name, results in curves.items()}
        if given and last and not any(given.metric in results for results in last.values()):
            given.value(next(iter(last.values())), "compare")  # raises, and lists the names
        found = {name: results for name, results in best.items() if results}
        ranked_by = criterion.metric, criterion.mode
        runs.append(RunSummary(job.model_dir, job.state, job.step, own, last, found, ranked_by))
    return Comparison(runs, differing)


def _criterion(model_dir: str) -> Criterion:
    best = read_best(model_dir)
    return Criterion.of(best.metric, best.mode) if best else Criterion.of("loss", None)


def _results(model_dir: str) -> dict[str, list[Metrics]]:
    curves = {n: read_scalars(files.join(model_dir, n)) for n in evaluation_names(model_dir)}
    return {
        name: [{"global_step": step, **scalars} for step, scalars in points.items()]
        for name, points in curves.items()
        if points
    }


def _best(results: list[Metrics], criterion: Criterion) -> Metrics | None:
    best = None
    for own in results:
        if is_measured(own) and criterion.metric in own:
            value = own[criterion.metric]
            if criterion.is_better(value, best[criterion.metric] if best else None):
                best = own
    return best
