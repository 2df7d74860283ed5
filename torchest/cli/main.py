"""The `torchest` command, and how its errors reach the user."""

from typing import Any

import click

from torchest.cli.run import run
from torchest.core.errors import PeerLostError, TorchestError
from torchest.core.tracebacks import user_traceback
from torchest.version import __version__

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except TorchestError as error:
            click.echo(f"Error: {error}", err=True)
            context.exit(PeerLostError.exit_code if isinstance(error, PeerLostError) else 1)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            context.exit(_INTERRUPTED)
        except Exception as error:
            click.echo(user_traceback(error), err=True)
            context.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="torchest")
def main() -> None:
    """Train PyTorch models with the Estimator API, in one process or on a cluster."""


main.add_command(run)
