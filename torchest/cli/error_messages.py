"""How an error reaches the user: one message, or a traceback of their own code."""

import contextlib
from collections.abc import Iterator

import click

from torchest.core.errors import PeerLostError, TorchestError
from torchest.core.tracebacks import user_traceback

_INTERRUPTED = 130


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Shows an error from the block, and exits with the code that goes with it."""
    try:
        yield
    except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except TorchestError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(error.exit_code if isinstance(error, PeerLostError) else 1) from None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        raise SystemExit(_INTERRUPTED) from None
    except Exception as error:
        click.echo(user_traceback(error), err=True)
        raise SystemExit(1) from None
