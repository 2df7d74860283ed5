"""A value as the frames of a message: a pickle, and then each large tensor or array, uncopied."""

from typing import Any

from torchest.cluster.transport import messages
from torchest.core.errors import ConfigError

MAX_MESSAGE_BYTES = 2**30
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + 64  # ZeroMQ's limit counts what the cipher adds to a frame
_OWN_FRAME_BYTES = 2**14  # a smaller tensor costs less inside the pickle

decode = messages.decode


def encode(value: Any, what: str) -> list[Any]:
    """The frames of `value`, which an error calls `what`. They share its tensors' memory."""
    frames = messages.encode(value, _OWN_FRAME_BYTES)
    if (size := sum(map(len, frames))) > MAX_MESSAGE_BYTES:
        raise ConfigError(
            f'{what} has {size:,} bytes, but a message of transport="zmq" may have '
            f"{MAX_MESSAGE_BYTES:,} at most. Use more parameter servers or smaller batches, or "
            "give a large embedding sparse=True."
        )
    return frames
