"""The `torchest` command."""

import copy
from typing import Any

import click

from torchest.cli.agent import agent
from torchest.cli.check import check
from torchest.cli.compare import compare
from torchest.cli.evaluate import evaluate
from torchest.cli.export import export
from torchest.cli.init import init
from torchest.cli.inspect import inspect
from torchest.cli.json_schema import schema
from torchest.cli.output import reporting_errors
from torchest.cli.predict import predict
from torchest.cli.rollback import rollback
from torchest.cli.run import run
from torchest.cli.serve import serve
from torchest.cli.status import status
from torchest.cli.verify import verify
from torchest.version import __version__


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        with reporting_errors():
            return super().invoke(context)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="torchest")
def main() -> None:
    """Train PyTorch models with the Estimator API, in one process or on a cluster."""


for command, summary in (
    (init, "Write a job to start from."),
    (check, "Look for mistakes in a job, and show this task's role."),
    (verify, "Check that a job gives the same results on replicas, resumed and exported."),
    (run, "Train and evaluate a job, or resume it."),
    (status, "Show how far a job is, and what each task is doing."),
    (compare, "Show the parameters and metrics of runs side by side."),
    (rollback, "Go back to an earlier checkpoint, or undo that."),
    (evaluate, "Evaluate a job's checkpoint."),
    (predict, "Write predictions for the rows of a file."),
    (export, "Export a job's checkpoint."),
    (serve, "Serve an export over TensorFlow Serving's REST and gRPC APIs."),
    (inspect, "Show what a model_dir or an export holds."),
    (schema, "Print the JSON Schema of job files."),
    (agent, "Wait for jobs, as one task of a standing cluster."),
):
    command.short_help = summary
    main.add_command(command)

_server = copy.copy(agent)
_server.hidden = True
main.add_command(_server, "server")  # an alias
