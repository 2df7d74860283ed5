"""`torchest serve`."""

import re
import socket
import threading

import click

from torchest.cli.output import show_log
from torchest.core import files
from torchest.core.errors import ConfigError, import_extra
from torchest.export.export_dir import is_export
from torchest.export.serving.registry import ModelRegistry

_POSITIVE = click.FloatRange(0, min_open=True)
_SHUTDOWN_SECS = 30


@click.command(context_settings={"show_default": True})
@click.argument("export_dir")
@click.option("--name", help="The model's name in URLs.  [default: the folder's name]")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8501, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--versions", default=1, type=click.IntRange(1), help="How many exports to serve.")
@click.option("--poll-secs", default=1.0, type=_POSITIVE, help="How often to look for new ones.")
@click.option("--max-body-mb", default=16.0, type=_POSITIVE, help="The largest request, in MiB.")
def serve(
    export_dir: str,
    name: str | None,
    host: str,
    port: int,
    versions: int,
    poll_secs: float,
    max_body_mb: float,
) -> None:
    """Serve the newest export in EXPORT_DIR with TensorFlow Serving's REST API.

    A new export takes over once it has loaded. Give one export's own folder to stay with it. The
    model's URL is printed when it is ready. There is no authentication.

    \b
    Example:
      torchest serve runs/a/export/best --name a
      curl -d '{"instances": [{"x": [1, 2]}]}' localhost:8501/v1/models/a:predict
    """
    uvicorn = import_extra("uvicorn", "serve")
    import_extra("starlette", "serve")
    from torchest.export.serving.app import build_app

    show_log(everything=True)
    if name is not None and not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"--name may hold letters, digits and . _ - but is {name!r}.")
    served = ModelRegistry(export_dir, versions)
    name = name or _default_name(export_dir)
    app = build_app(served, name, int(max_body_mb * 2**20))
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_SECS
    )
    stop = threading.Event()
    with _listen(host, port) as listener:
        threading.Thread(target=served.follow, args=(poll_secs, stop), daemon=True).start()
        address = f"[{host}]" if ":" in host else host
        click.echo(f"http://{address}:{listener.getsockname()[1]}/v1/models/{name}")
        try:
            uvicorn.Server(config).run([listener])
        finally:
            stop.set()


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
