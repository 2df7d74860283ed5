"""The limits that uvicorn lacks: on open connections, on headers, and on a client that stalls."""

import json
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from torchest.export.serving.admission import ServingLimits

_HEADER_BYTES = 2**16


class LimitedConnection(HttpToolsProtocol):
    """A connection that is cut if its client is slow to send headers, or to read an answer."""

    def __init__(self, *arguments: Any, limits: ServingLimits, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._limits, self._since = limits, time.monotonic()
        self._header_bytes: int | None = 0  # None while a body is due

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._limits.timeout_secs, self._check)
        if len(self.connections) > self._limits.connections:
            self._refuse(503, "Too many connections are open. Raise --max-connections.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _HEADER_BYTES:
            self._refuse(431, f"The headers are larger than {_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._since = time.monotonic()
        super().on_response_complete()

    def _check(self) -> None:
        timeout = self._limits.timeout_secs
        left = self._since + timeout - time.monotonic()
        is_unread = self.transport.get_write_buffer_size() > 0
        if self.cycle is not None and not self.cycle.response_complete and not is_unread:
            left = timeout  # the application has the request, and keeps its own time
        if left > 0:
            self._timer = self.loop.call_later(left, self._check)
            return
        if not is_unread:
            self._refuse(408, "No whole request arrived within --timeout-secs.")
        self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            body = json.dumps({"error": message}).encode()
            headers = b"content-type: application/json\r\nconnection: close\r\n"
            length = b"content-length: %d\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + length + body)
            self.transport.close()
