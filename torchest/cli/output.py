"""What commands print: results as strict JSON on stdout, and logs and errors on stderr."""

import contextlib
import json
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click
from tqdm import tqdm

from torchest.core.errors import InputError, PeerLostError, TorchestError
from torchest.core.ranking import is_measured
from torchest.core.tracebacks import user_traceback
from torchest.export.serving.protocol import bytes_to_json

_INTERRUPTED = 130


def jsonable(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become null.

    Bytes that are not UTF-8 become `{"b64": ...}`, as in the server's replies.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {"" if key is None else str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return bytes_to_json(value)
    return value if isinstance(value, (str, int)) or value is None else str(value)


def print_json(value: Any) -> None:
    """Prints `value` on one line."""
    click.echo(json.dumps(jsonable(value)))


def print_result(result: Mapping[Any, Any], by_name: bool = False) -> None:
    """Prints a job's metrics, or those of each set `by_name`. Raises if a loss is not finite."""
    print_json(result)
    for name, metrics in result.items() if by_name else [(None, result)]:
        if not is_measured(metrics):
            raise InputError(
                f"The evaluation {f'{name!r} ' if name else ''}of step {metrics['global_step']} "
                f"has a loss of {metrics['loss']}. Check that its input has rows, and no NaN or "
                "infinite values."
            )


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + self.format(record), file=sys.stderr)


def show_log(everything: bool) -> None:
    """Sends torchest's log to standard error: all of it, or only the warnings."""
    logger = logging.getLogger("torchest")
    logger.handlers, logger.propagate = [_TqdmHandler()], False
    logger.setLevel(logging.INFO if everything else logging.WARNING)
    logging.getLogger("torchest.estimator.reporting").setLevel(logging.WARNING)  # see `Progress`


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
