"""From a strategy's arguments to its transport."""

from torchest.cluster.transport.rpc import Transport
from torchest.cluster.transport.torch_rpc import TorchRpc
from torchest.cluster.transport.zeromq.transport import ZeroMq
from torchest.core.errors import ConfigError, ConfigTypeError


def transport_named(name: str, encrypt: bool = True) -> Transport:
    """The transport for `transport=name`. It opens and imports nothing yet."""
    if not isinstance(encrypt, bool):
        raise ConfigTypeError(f"encrypt must be True or False, but is {encrypt!r}.")
    if name not in (TorchRpc.name, ZeroMq.name):
        raise ConfigError(f'transport must be "rpc" or "zmq", but is {name!r}.')
    return ZeroMq(encrypt) if name == ZeroMq.name else TorchRpc()
