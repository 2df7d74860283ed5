"""The `torchest` command."""

from typing import Any

import click

from torchest.cli.check import check
from torchest.cli.errors import reporting_errors
from torchest.cli.evaluate import evaluate
from torchest.cli.export import export
from torchest.cli.init import init
from torchest.cli.inspect import inspect
from torchest.cli.json_schema import schema
from torchest.cli.predict import predict
from torchest.cli.run import run
from torchest.cli.serve import serve
from torchest.cli.server import server
from torchest.version import __version__


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        with reporting_errors():
            return super().invoke(context)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="torchest")
def main() -> None:
    """Train PyTorch models with the Estimator API, in one process or on a cluster."""


main.add_command(init)
main.add_command(check)
main.add_command(run)
main.add_command(evaluate)
main.add_command(predict)
main.add_command(export)
main.add_command(serve)
main.add_command(inspect)
main.add_command(schema)
main.add_command(server)
