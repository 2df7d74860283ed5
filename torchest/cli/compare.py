"""`torchest compare`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import click

from torchest import operations
from torchest.cli.output import print_json
from torchest.cli.tables import aligned

_WIDEST = 60


@click.command()
@click.argument("model_dirs", metavar="MODEL_DIR...", nargs=-1, required=True)
@click.option("--metric", help="What decides the best.  [default: best_metric, or else the loss]")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Which value of it is the best.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of a table.")
def compare(
    model_dirs: tuple[str, ...], metric: str | None, mode: str | None, as_json: bool
) -> None:
    """Show runs side by side: the parameters that differ, and the best and the last metrics.

    \b
    Example:
      torchest compare runs/a runs/b --metric auc --mode max
    """
    found = operations.compare(*model_dirs, metric=metric, mode=mode)
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        click.echo("\n".join(aligned(list(_rows(found)))))


def _rows(found: operations.Comparison) -> Iterator[list[Any]]:
    runs = found.runs
    blank = [None] * len(runs)
    yield ["", *(run.model_dir for run in runs)]
    yield ["state", *(run.state for run in runs)]
    yield ["step", *(run.step for run in runs)]
    yield ["", *blank]
    yield ["Parameters that differ" if found.differing else "No parameter differs.", *blank]
    for name in found.differing:
        yield [f"  {name}", *(str(run.parameters.get(name, "-"))[:_WIDEST] for run in runs)]
    for name in dict.fromkeys(name for run in runs for name in run.last):
        for kind in ("best", "last"):
            results = [getattr(run, kind).get(name, {}) for run in runs]
            by = ["by {1} {0}".format(*run.ranked_by) for run in runs] if kind == "best" else blank
            yield ["", *blank]
            yield [f"{kind.capitalize()} of {name}", *by]
            for metric in dict.fromkeys(metric for own in results for metric in own):
                yield [f"  {metric}", *(own.get(metric, "-") for own in results)]
