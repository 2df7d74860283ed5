"""Hosts with addresses of their own: network namespaces around a bridge that has its own too."""

import ctypes
import os
import subprocess
import uuid

_CLONE_NEWNET = 0x40000000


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

    def degrade(self, delay_ms, loss_percent):
        """Delays and drops the packets that each host sends."""
        netem = "netem", "delay", f"{delay_ms}ms", f"{delay_ms / 2}ms", "loss", f"{loss_percent}%"
        for host in self._numbers:
            command = "tc", "-n", self.namespace(host), "qdisc", "add", "dev", "eth0", "root"
            subprocess.run([*command, *netem], check=True, capture_output=True)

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
