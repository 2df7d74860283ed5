"""The HTTP side: paths, status codes and the reading of a body. It needs the `serve` extra."""

import asyncio
import functools
import re
import time
import zlib

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from torchest.export.serving import protocol
from torchest.export.serving.admission import RequestError, as_refusal
from torchest.export.serving.model_service import ModelService
from torchest.export.serving.signature_defs import signature_defs

_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,19}))?"
    rf"(?::(?P<method>{'|'.join(protocol.METHODS)})|/(?P<metadata>metadata))?/?"
)
_READY, _METRICS = "/ready", ("/metrics", "/monitoring/prometheus/metrics")


class RestApp:
    """An ASGI application with TensorFlow Serving's routes, readiness and metrics."""

    def __init__(self, service: ModelService) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, start = self._service, time.perf_counter()
        path = _PATH.fullmatch(scope["path"])
        method = path["method"] if path else None
        try:
            response = await self._respond(scope, path, receive)
        except Exception as error:
            refusal = as_refusal(error)
            headers = {
                405: {"Allow": "POST" if method else "GET"},
                408: {"Connection": "close"},
                503: {"Retry-After": "1"},
            }
            status = refusal.status
            response = JSONResponse({"error": refusal.message}, status, headers.get(status))
        response.raw_headers.append((b"x-content-type-options", b"nosniff"))
        if service.is_draining and response.status_code != 408:
            response.raw_headers.append((b"connection", b"close"))
        if method:
            seconds = time.perf_counter() - start
            service.metrics.count_request("rest", method, response.status_code, seconds)
        await response(scope, receive, send)

    async def _respond(
        self, scope: Scope, path: re.Match[str] | None, receive: Receive
    ) -> Response:
        service = self._service
        if path is not None:
            service.check_name(path["name"])
        elif scope["path"] not in (_READY, *_METRICS):
            raise RequestError(404, f"No such path. Try POST /v1/models/{service.name}:predict.")
        allowed = ("POST",) if path and path["method"] else ("GET", "HEAD")
        if scope["method"] not in allowed:
            raise RequestError(405, f"This path takes {allowed[0]}.")
        if path is None:
            if scope["path"] in _METRICS:
                return Response(service.metrics.page(), media_type=service.metrics.content_type)
            if service.is_draining:
                raise RequestError(503, "The server is stopping.")
            return JSONResponse({"ready": True})
        asked = int(path["version"]) if path["version"] else None
        if path["metadata"]:
            number, version = service.version(asked)
            spec = {"name": service.name, "signature_name": "", "version": str(number)}
            metadata = {"signature_def": {"signature_def": signature_defs(version)}}
            return JSONResponse({"model_spec": spec, "metadata": metadata})
        if not path["method"]:
            return JSONResponse(service.statuses(asked))
        body = await self._body(dict(scope["headers"]), receive)
        version, limit = service.version(asked)[1], service.limits.values
        read = functools.partial(protocol.read_request, version, path["method"], body, limit)
        return Response(await service.queue.submit(read, len(body)), media_type="application/json")

    async def _body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        queue, limit = self._service.queue, self._service.limits.body_bytes
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"x-gzip"):
            shown = encoding.decode("latin-1")
            raise RequestError(415, f"Content-Encoding may be gzip, but is {shown!r:.40}.")
        inflater = None if encoding == b"identity" else zlib.decompressobj(zlib.MAX_WBITS | 16)
        declared = int(headers.get(b"content-length", 0))
        _check_size(declared, limit)
        queue.check_room(declared)
        deadline = time.monotonic() + self._service.limits.timeout_secs
        body, held, received, more = bytearray(), 0, 0, True
        try:
            while more:
                message = await _next_part(receive, deadline)
                chunk, more = message["body"], message.get("more_body", False)
                received += len(chunk)
                body += inflater.decompress(chunk, limit + 1 - len(body)) if inflater else chunk
                _check_size(max(received, len(body)), limit)
                if inflater and (inflater.unused_data or not (more or inflater.eof)):
                    raise zlib.error("it is not one whole stream")
                before, held = held, 0
                queue.resize_upload(before, len(body))
                held = len(body)
        except zlib.error as error:
            raise RequestError(400, f"The body is not valid gzip: {error}.") from None
        finally:
            queue.resize_upload(held, 0)
        return bytes(body)


async def _next_part(receive: Receive, deadline: float) -> Message:
    # This is what `asyncio.wait_for` does, without the cost of a task for each request.
    task, late = asyncio.current_task(), list[bool]()
    assert task is not None
    left = deadline - time.monotonic()
    timer = task.get_loop().call_later(left, lambda: late.append(task.cancel()))
    try:
        message = await receive()
    except asyncio.CancelledError:
        if not late:
            raise
        raise RequestError(408, "The body did not arrive within --timeout-secs.") from None
    finally:
        timer.cancel()
    if message["type"] != "http.request":
        raise RequestError(400, "The body ended early.")
    return message


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(
            413,
            f"The body is larger than {limit} bytes. Send fewer rows, or raise the server's "
            "--max-body-mb.",
        )
