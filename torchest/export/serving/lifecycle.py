"""Starting a server's parts on one event loop, and draining them on SIGTERM."""

import asyncio
import functools
import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn

from torchest.export.serving.app import RestApp
from torchest.export.serving.http_connection import LimitedConnection
from torchest.export.serving.model_service import ModelService

logger = logging.getLogger(__name__)

_SHUTDOWN_SECS = 30


def run_server(
    service: ModelService,
    listener: socket.socket,
    host: str,
    grpc_port: int | None,
    poll_secs: float,
    drain_secs: float,
    announce: Callable[[str], None],
) -> None:
    """Serves until a signal comes. `announce` is given the addresses once they answer."""
    connection: Any = functools.partial(LimitedConnection, limits=service.limits)
    config = uvicorn.Config(
        RestApp(service),
        http=connection,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECS,
    )
    address = f"[{host}]" if ":" in host else host

    class DrainingServer(uvicorn.Server):
        grpc: Any = None

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            lines = [f"http://{address}:{listener.getsockname()[1]}/v1/models/{service.name}"]
            if grpc_port is not None:
                from torchest.export.serving.grpc_service import start_grpc

                self.grpc, port = await start_grpc(service, address, grpc_port)
                lines.append(f"grpc://{address}:{port}")
            await super().startup(sockets)
            announce("\n".join(lines))

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.is_draining = True
            logger.info("Stopping, once the requests under way have been answered.")
            await asyncio.sleep(drain_secs)
            others = [self.grpc.stop(_SHUTDOWN_SECS)] if self.grpc else []
            await asyncio.gather(super().shutdown(sockets), *others)

    stop = threading.Event()
    threading.Thread(target=service.registry.follow, args=(poll_secs, stop), daemon=True).start()
    try:
        with service.queue.running():
            DrainingServer(config).run([listener])
    finally:
        stop.set()
