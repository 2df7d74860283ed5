"""`torchest serve`."""

import re
import socket
from typing import Any

import click
import torch

from torchest.cli.output import show_log
from torchest.core import files
from torchest.core.errors import ConfigError, import_extra
from torchest.export.export_dir import is_export
from torchest.export.serving.admission import ServingLimits
from torchest.export.serving.registry import ModelRegistry

_POSITIVE, _COUNT = click.FloatRange(0, min_open=True), click.IntRange(1)
_PORT = click.IntRange(0, 65535)


def _limit(flag: str, default: float, help: str) -> Any:
    kind = _COUNT if isinstance(default, int) else _POSITIVE
    return click.option(flag, default=default, type=kind, help=help)


@click.command(context_settings={"show_default": True})
@click.argument("export_dir")
@click.option("--name", help="The model's name in URLs.  [default: the folder's name]")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8501, type=_PORT, help="0 takes a free one.")
@click.option("--grpc-port", type=_PORT, help="Also serve gRPC, on this port. 0 takes a free one.")
@click.option("--versions", default=1, type=_COUNT, help="How many exports to serve.")
@click.option("--poll-secs", default=1.0, type=_POSITIVE, help="How often to look for new ones.")
@_limit("--max-body-mb", 16.0, "The largest request, in MiB, once it is inflated.")
@_limit("--max-values", ServingLimits.values, "The most values in a padded request and its answer.")
@_limit("--max-queue", ServingLimits.queue, "How many requests may wait.")
@_limit("--max-batch-rows", ServingLimits.batch_rows, "The most rows to join. 1 joins no requests.")
@_limit("--max-connections", ServingLimits.connections, "How many may be open, on each port.")
@_limit("--timeout-secs", ServingLimits.timeout_secs, "How long a request may arrive, or wait.")
@click.option(
    "--drain-secs",
    default=0.0,
    type=click.FloatRange(0),
    help="How long to go on taking requests after SIGTERM, while /ready answers 503.",
)
@click.option("--threads", type=_COUNT, help="For torch.  [default: one less than it would take]")
def serve(
    export_dir: str,
    name: str | None,
    host: str,
    port: int,
    grpc_port: int | None,
    versions: int,
    poll_secs: float,
    max_body_mb: float,
    max_values: int,
    max_queue: int,
    max_batch_rows: int,
    max_connections: int,
    timeout_secs: float,
    drain_secs: float,
    threads: int | None,
) -> None:
    """Serve the newest export in EXPORT_DIR with TensorFlow Serving's REST and gRPC APIs.

    A new export takes over once it has loaded. Give one export's own folder to stay with it. The
    model's URL is printed when it is ready, and then the gRPC address. There is no authentication.

    \b
    Example:
      torchest serve runs/a/export/best --name a
      curl -d '{"instances": [{"x": [1, 2]}]}' localhost:8501/v1/models/a:predict
    """
    for module in "uvicorn", "starlette", "httptools", "prometheus_client":
        import_extra(module, "serve")
    if grpc_port is not None:
        import_extra("grpc", "grpc")
    from torchest.export.serving.lifecycle import run_server
    from torchest.export.serving.model_service import ModelService

    show_log(everything=True)
    if name is not None and not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"--name may hold letters, digits and . _ - but is {name!r}.")
    # torch's threads spin while they wait for each other, so the connections get a core to spare.
    torch.set_num_threads(threads or max(torch.get_num_threads() - 1, 1))
    body_bytes = int(max_body_mb * 2**20)
    limits = ServingLimits(
        body_bytes, max_values, max_queue, max_batch_rows, max_connections, timeout_secs
    )
    registry = ModelRegistry(export_dir, versions)
    service = ModelService(registry, name or _default_name(export_dir), limits)
    with _listen(host, port) as listener:
        run_server(service, listener, host, grpc_port, poll_secs, drain_secs, click.echo)


def _default_name(export_dir: str) -> str:
    parent, name = files.split(files.locate(export_dir)[1])
    if name.isdecimal() and is_export(export_dir):
        name = files.split(parent)[1]
    return re.sub(r"[^\w.-]", "_", name) or "model"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
