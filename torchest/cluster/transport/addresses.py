"""Reading `host:port`, listening on it, and finding the interface that leads to it."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchest.core.errors import ClusterError, ConfigError

LOOPBACK = "127.0.0.1"
_RELEASE_SECS = 2.0  # how long a killed process may take to let go of its port
_SIOCGIFADDR = 0x8915

held: dict[int, socket.socket] = {}  # by port: what `ports.hold` keeps until `listen` asks for it


class Address(NamedTuple):
    """Where a task listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, owner: str) -> "Address":
        """Reads `host:port`, `[v6]:port` or `grpc://host:port`."""
        host, _, port = text.strip().rpartition("://")[2].rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ConfigError(f"The address of {owner} must be host:port, but is {text!r}.")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Whether `host` means this machine wherever it is read. No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(address: Address, owner: str) -> socket.socket:
    """Listens on loopback if `address` is there; else everywhere, as its host may be a proxy."""
    if (listener := held.pop(address.port, None)) is not None:
        return listener
    host = LOOPBACK if address.host.lower() == "localhost" else address.host
    both = not is_loopback(host) and socket.has_dualstack_ipv6()
    host = host if is_loopback(host) else ""
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    deadline = time.monotonic() + _RELEASE_SECS
    while True:
        try:
            return socket.create_server(
                (host, address.port), family=family, backlog=4096, dualstack_ipv6=both
            )
        except OSError as error:
            is_taken = error.errno == errno.EADDRINUSE
            if not is_taken or time.monotonic() > deadline:
                raise ClusterError(
                    f"{owner} cannot listen on {address}: "
                    f"{'the port is in use' if is_taken else error.strerror}. Stop the process "
                    "that holds the port, or give this task another one."
                ) from None
        time.sleep(0.02)


def reserve_port(near: Address) -> socket.socket:
    """A socket that keeps a free port from being given out, while `listen` can still take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK if is_loopback(near.host) else "", 0))
    return holder


def own_host_towards(host: str) -> str:
    """What other machines should call this one, if they all reach `host`."""
    with contextlib.suppress(OSError):
        family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # picks a route and sends nothing
            own = probe.getsockname()[0]
            return host if is_loopback(own) else own
    return socket.gethostname()


def interface_towards(hosts: Iterable[str]) -> str | None:
    """The network interface that leads to the first of `hosts` that is another machine."""
    hosts = list(hosts)
    if all(map(is_loopback, hosts)):
        return "lo0" if sys.platform == "darwin" else "lo"
    if sys.platform != "linux":
        return None
    import fcntl

    for host in hosts:
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # picks a route and sends nothing
            own = probe.getsockname()[0]
            for _, name in () if is_loopback(own) else socket.if_nameindex():
                with contextlib.suppress(OSError):
                    reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                    if socket.inet_ntoa(reply[20:24]) == own:
                        return name
    return None


@contextlib.contextmanager
def binding_to(interface: str | None) -> Iterator[None]:
    """Has gloo, NCCL and RPC bind to `interface`, unless the user chose one.

    Left alone they bind to whatever the host's name resolves to.
    """
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
    ours = {name: interface for name in names if interface and name not in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
