"""The HTTP side: paths, status codes and the limit on a body. It needs the `serve` extra."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from torchest.core.errors import TorchestError, listing
from torchest.export.model import ExportedModel
from torchest.export.serving import protocol
from torchest.export.serving.registry import ModelRegistry

_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,19}))?"
    rf"(?::(?P<method>{'|'.join(protocol.METHODS)})|/(?P<metadata>metadata))?/?"
)


def build_app(registry: ModelRegistry, name: str, max_body_bytes: int) -> Starlette:
    """An application that serves `registry` as the model `name`."""
    service = _Service(registry, name, max_body_bytes)
    route = Route("/{path:path}", service.handle, methods=["GET", "POST"])
    return Starlette(routes=[route], exception_handlers={HTTPException: _error, Exception: _error})


class _Service:
    def __init__(self, registry: ModelRegistry, name: str, max_body_bytes: int) -> None:
        self._registry, self._name, self._max_body_bytes = registry, name, max_body_bytes
        # Predictions run one at a time off the event loop. torch parallelizes each of them.
        self._worker = ThreadPoolExecutor(1, "torchest-serve")

    async def handle(self, request: Request) -> Response:
        path = _PATH.fullmatch(request.scope["path"])
        if path is None:
            raise HTTPException(404, f"No such path. Try POST /v1/models/{self._name}:predict.")
        if path["name"] != self._name:
            raise HTTPException(404, f"The model here is {self._name!r}, not {path['name']!r}.")
        allowed = "POST" if path["method"] else "GET"
        if (request.method == "POST") != (allowed == "POST"):
            raise HTTPException(405, f"This path takes {allowed}.", {"Allow": allowed})
        version = int(path["version"]) if path["version"] else None
        if path["metadata"]:
            version, model = self._model(version)
            return JSONResponse(protocol.metadata(model, self._name, version))
        if not path["method"]:
            return JSONResponse({"model_version_status": self._statuses(version)})
        body = await self._body(request)
        call = self._worker.submit(protocol.answer, self._model(version)[1], path["method"], body)
        try:
            return Response(await asyncio.wrap_future(call), media_type="application/json")
        except TorchestError as error:
            raise HTTPException(400, str(error)) from None

    def _model(self, version: int | None) -> tuple[int, ExportedModel]:
        available = self._registry.available
        version = max(available) if version is None else version
        if version not in available:
            raise self._not_served(version)
        return version, available[version]

    def _statuses(self, version: int | None) -> list[dict[str, Any]]:
        errors = {number: failure.message for number, failure in self._registry.failed.items()}
        errors |= dict.fromkeys(self._registry.available, "")
        if version is not None and version not in errors:
            raise self._not_served(version)
        return [
            {
                "version": str(number),
                "state": "END" if error else "AVAILABLE",
                "status": {"error_code": "DATA_LOSS" if error else "OK", "error_message": error},
            }
            for number, error in sorted(errors.items(), reverse=True)
            if version in (None, number)
        ]

    def _not_served(self, version: int) -> HTTPException:
        served = listing(self._registry.available)
        return HTTPException(404, f"Version {version} is not served. These are: {served}.")

    async def _body(self, request: Request) -> bytes:
        limit, body = self._max_body_bytes, bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise HTTPException(
                        413,
                        f"The body is larger than {limit} bytes. Send fewer rows, or raise the "
                        "server's --max-body-mb.",
                    )
        except ClientDisconnect:
            raise HTTPException(400, "The body ended early.") from None
        return bytes(body)


def _error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        error = HTTPException(500, "The server failed. Its log has the cause.")
    message = error.detail.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": message}, error.status_code, error.headers)
