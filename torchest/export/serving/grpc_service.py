"""The gRPC side: services, status codes and limits. It needs the `grpc` extra."""

import asyncio
import functools
import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from torchest.core.errors import ConfigError
from torchest.export.serving import grpc_calls
from torchest.export.serving.admission import RequestError, as_refusal
from torchest.export.serving.grpc_messages import CLASSES, PACKAGE
from torchest.export.serving.model_service import ModelService
from torchest.export.signature import DEFAULT_SIGNATURE

_REQUESTS = {
    "PredictionService": {
        "Predict": "PredictRequest",
        "Classify": "ClassificationRequest",
        "Regress": "RegressionRequest",
        "GetModelMetadata": "GetModelMetadataRequest",
    },
    "ModelService": {"GetModelStatus": "GetModelStatusRequest"},
}
_COMPUTED = {
    "Predict": grpc_calls.predict,
    "Classify": grpc_calls.classify,
    "Regress": grpc_calls.regress,
}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
# gRPC tells the size of a message only once it is whole, so uploads are bounded by their number.
_MOST_UPLOADS = 32


async def start_grpc(service: ModelService, address: str, port: int) -> tuple[Any, int]:
    """A server that runs on this event loop, and its port."""
    limits, methods = service.limits, _GrpcMethods(service)
    options = {
        "grpc.max_receive_message_length": min(limits.body_bytes, 2**31 - 1),
        "grpc.max_allowed_incoming_connections": limits.connections,
        "grpc.server_handshake_timeout_ms": int(limits.timeout_secs * 1000),
        "grpc.max_connection_idle_ms": 300_000,
        "grpc.so_reuseport": 0,  # or a second server on the port would silently get half the calls
    }
    server = grpc.aio.server(options=list(options.items()))
    for name, requests in _REQUESTS.items():
        # On the wire a call is a stream of one message. Taking it as a stream lets the handler
        # refuse it, or give up on it, before the message has arrived.
        handlers = {
            method: grpc.stream_unary_rpc_method_handler(
                functools.partial(methods.handle, method, CLASSES[request])
            )
            for method, request in requests.items()
        }
        generic = grpc.method_handlers_generic_handler(f"{PACKAGE}.{name}", handlers)
        server.add_generic_rpc_handlers([generic])
    try:
        port = server.add_insecure_port(f"{address}:{port}")
    except RuntimeError:
        raise ConfigError(
            f"Cannot listen on {address}:{port}. Choose another --host or --grpc-port."
        ) from None
    await server.start()
    return server, port


class _GrpcMethods:
    def __init__(self, service: ModelService) -> None:
        self._service, self._uploads, self._arriving = service, asyncio.Semaphore(_MOST_UPLOADS), 0

    async def handle(self, method: str, kind: Any, _: Any, context: Any) -> bytes:
        start, status = time.perf_counter(), 499  # unless it is answered, the client has left
        try:
            answer = await self._answer(method, kind, context)
            status = 200
            return answer
        except Exception as error:
            refusal = as_refusal(error)
            status = refusal.status
            context.set_code(_CODES[status])
            context.set_details(refusal.message[:600])  # clients limit the size of a trailer
            return b""
        finally:
            if method in _COMPUTED:
                seconds = time.perf_counter() - start
                self._service.metrics.count_request("grpc", method.lower(), status, seconds)

    async def _answer(self, method: str, kind: Any, context: Any) -> bytes:
        service = self._service
        if method in _COMPUTED:
            service.queue.check_room()
        if self._arriving >= service.limits.queue + _MOST_UPLOADS:
            raise RequestError(503, "Too many requests are arriving. Try again later.")
        self._arriving += 1
        try:
            data = await asyncio.wait_for(self._read(context), service.limits.timeout_secs)
            request = kind.FromString(data)
        except asyncio.TimeoutError:
            raise RequestError(408, "The request did not arrive within --timeout-secs.") from None
        except DecodeError:
            raise RequestError(400, f"The request is not a valid {kind.__name__}.") from None
        finally:
            self._arriving -= 1
        asked = request.model_spec
        service.check_name(asked.name)
        if asked.version_label:
            raise RequestError(400, "There are no version labels. Give a version, or none.")
        number = asked.version.value if asked.HasField("version") else None
        if method == "GetModelStatus":
            return grpc_calls.from_json("GetModelStatusResponse", service.statuses(number))
        number, version = service.version(number)
        signature = asked.signature_name or DEFAULT_SIGNATURE
        spec = {"name": service.name, "version": {"value": number}, "signature_name": signature}
        if method == "GetModelMetadata":
            return grpc_calls.metadata(version, request, spec)
        read = functools.partial(_COMPUTED[method], version, request, spec, service.limits.values)
        return await service.queue.submit(read, len(data))

    async def _read(self, context: Any) -> bytes:
        async with self._uploads:
            data = await context.read()
        if not isinstance(data, bytes):
            raise RequestError(400, "The call ended without a request.")
        return data
