"""What a server takes on, and how it refuses the rest."""

import logging
from dataclasses import dataclass

from torchest.core.errors import TorchestError

logger = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1000


@dataclass(frozen=True)
class ServingLimits:
    """The limits of a server. `torchest serve --help` describes each."""

    body_bytes: int = 2**24
    values: int = 2**23
    queue: int = 512
    batch_rows: int = 256
    connections: int = 1000
    timeout_secs: float = 30.0

    @property
    def held_bytes(self) -> int:
        """How much the large requests that are arriving or waiting may hold together."""
        return max(4 * self.body_bytes, 2**26)


class RequestError(Exception):
    """A request gets an error. `status` is that of HTTP, and gRPC's code follows from it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        # It may quote the request, which can be long and need not be valid text.
        self.message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def as_refusal(error: Exception) -> RequestError:
    """What the caller is told of `error`. The result holds no frames, and so no request."""
    if isinstance(error, RequestError):
        return RequestError(error.status, error.message)
    if isinstance(error, TorchestError):
        return RequestError(400, str(error))
    if isinstance(error, UnicodeEncodeError):
        return RequestError(400, f"{error.object!r:.40} is not text. Send binary data as b64.")
    logger.error("A request failed.", exc_info=error)
    return RequestError(500, "The server failed. Its log has the cause.")


def check_values(count: int, limit: int) -> None:
    """Refuses a request that would come to `count` values, if that is too many."""
    if count > limit:
        raise RequestError(
            413,
            f"The request comes to {count:,} values once its rows are padded, crossed and "
            f"answered, and the limit is {limit:,}. Send fewer rows, send long rows apart from "
            "short ones, or raise the server's --max-values.",
        )
