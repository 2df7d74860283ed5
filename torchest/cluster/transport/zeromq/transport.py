"""`ZeroMq`: the transport that authenticates and encrypts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchest.cluster.transport.addresses import Address, is_loopback
from torchest.cluster.transport.channel import TOKEN_VARIABLE
from torchest.cluster.transport.rpc import Handler, Peer, Transport
from torchest.cluster.transport.zeromq.keys import Keys, read_job_token
from torchest.core.errors import ConfigError, import_extra


@dataclass(frozen=True)
class ZeroMq(Transport):
    """Each process reads the token from its own environment, so this object never carries it."""

    encrypt: bool = True
    name = "zmq"
    picks_its_port = False

    def start(self, hosts: Sequence[str]) -> None:
        import_extra("zmq", "zmq")
        self._keys(*hosts)

    def serve(self, handler: Handler, name: str, address: Address) -> str:
        from torchest.cluster.transport.zeromq import server

        port = server.serve(handler, name, address, self._keys(address.host))
        return str(Address(address.host, port))

    def connect(self, name: str, url: str, timeout: float) -> Peer:
        from torchest.cluster.transport.zeromq.client import ZmqPeer

        address = Address.parse(url, name)
        return ZmqPeer(name, address, timeout, self._keys(address.host))

    def _keys(self, *hosts: str) -> Keys:
        token = read_job_token()
        if not token and (remote := [host for host in hosts if not is_loopback(host)]):
            raise ConfigError(
                f'transport="zmq" needs a shared secret, since {remote[0]} is not on loopback. '
                f"Set {TOKEN_VARIABLE} to the same long random text for every task."
            )
        return Keys.of(token, self.encrypt)
