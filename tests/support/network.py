"""Hosts with addresses of their own: network namespaces around a bridge that has its own too."""

import ctypes
import fcntl
import heapq
import os
import random
import select
import struct
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def enter(namespace):
    """Moves this process, before it has made a socket or a thread, into `namespace`."""
    with open(f"/var/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network:
    @classmethod
    def if_possible(cls, hosts):
        """A network, or None where namespaces cannot be made."""
        network = cls(hosts)
        try:
            network._build()
        except (OSError, subprocess.CalledProcessError):
            network.close()
            return None
        return network

    def __init__(self, hosts):
        self._switch = f"te{uuid.uuid4().hex[:8]}"
        self._numbers = {host: number for number, host in enumerate(hosts, 1)}
        self._made = []

    def namespace(self, host):
        return f"{self._switch}-{self._numbers[host]}"

    def address(self, host):
        return f"10.77.0.{self._numbers[host]}"

    def cluster_spec(self):
        spec = {}
        for host in self._numbers:
            spec.setdefault(host.split(":")[0], []).append(f"{self.address(host)}:2222")
        return spec

    def on(self, host, fn):
        """`fn`, made to run on `host`."""
        namespace = self.namespace(host)
        return lambda: enter(namespace) or fn()

    def connect(self, host, connected=True):
        """Plugs a host in, or leaves its packets to vanish."""
        change = ("master", "bridge") if connected else ("nomaster",)
        ip("-n", self._switch, "link", "set", f"port{self._numbers[host]}", *change)

    def _add(self, namespace):
        ip("netns", "add", namespace)
        self._made.append(namespace)

    def _build(self):
        self._add(self._switch)
        ip("-n", self._switch, "link", "add", "name", "bridge", "up", "type", "bridge")
        for host, number in self._numbers.items():
            self._add(own := self.namespace(host))
            pair = ("type", "veth", "peer", "name", "eth0", "netns", own)
            ip("-n", self._switch, "link", "add", "name", f"port{number}", "up", *pair)
            ip("-n", own, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                ip("-n", own, "link", "set", device, "up")
            self.connect(host)

    def close(self):
        while self._made:
            ip("netns", "delete", self._made.pop())


class LossyNetwork(Network):
    """The same hosts, around a router in this process that delays, reorders and drops packets.

    It needs only TUN devices, where `netem` would need a kernel module.
    """

    DELAY_SECS, LOSS = (0.001, 0.003), 0.005

    def __init__(self, hosts):
        super().__init__(hosts)
        self._devices, self._unplugged, self._router = {}, set(), None
        self._closing = threading.Event()

    def connect(self, host, connected=True):
        (self._unplugged.discard if connected else self._unplugged.add)(self._numbers[host])

    def _build(self):
        for host, number in self._numbers.items():
            self._add(own := self.namespace(host))
            with ThreadPoolExecutor(1) as thread:  # which alone enters the namespace
                self._devices[number] = thread.submit(_open_tun, own).result()
            ip("-n", own, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                ip("-n", own, "link", "set", device, "up")
        self._router = threading.Thread(target=self._route, daemon=True)
        self._router.start()

    def _route(self):
        chance, queue = random.Random(0), []
        while not self._closing.is_set():
            wait = max(0, queue[0][0] - time.monotonic()) if queue else 0.05
            for device in select.select(list(self._devices.values()), [], [], wait)[0]:
                packet = os.read(device, 2**16)
                is_ours = packet[0] >> 4 == 4 and packet[19] in self._devices
                ends = {packet[15], packet[19]}  # the last bytes of the two IPv4 addresses
                if is_ours and not ends & self._unplugged and chance.random() > self.LOSS:
                    due = time.monotonic() + chance.uniform(*self.DELAY_SECS)
                    heapq.heappush(queue, (due, packet))
            while queue and queue[0][0] <= time.monotonic():
                packet = heapq.heappop(queue)[1]
                os.write(self._devices[packet[19]], packet)

    def close(self):
        self._closing.set()
        if self._router is not None:
            self._router.join()
        while self._devices:
            os.close(self._devices.popitem()[1])
        super().close()


def _open_tun(namespace):
    enter(namespace)
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"eth0", _IFF_TUN | _IFF_NO_PI))
    return device
