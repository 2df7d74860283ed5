"""Real processes with their own TF_CONFIG, each with a deadline."""

import contextlib
import json
import os
import pickle
import socket
import time
from pathlib import Path

import cloudpickle

from torchest.cluster.launch.processes import Process, pack
from torchest.cluster.transport.addresses import LOOPBACK, Address, reserve_port

DEADLINE = 90


def wait_for(condition, what, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.01)
    return value


def is_running(pid):
    """False once a process has begun to exit, even if no one has collected its exit code yet."""
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def listening_addresses(pid):
    """The local address of each TCP socket that a process has, as the kernel lists them."""
    inodes = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            inodes.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path(f"/proc/{pid}/net/{table}")
        for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else ()):
            if f"socket:[{row[9]}]" in inodes:
                words = bytes.fromhex(row[1].split(":")[0])
                packed = b"".join(words[i : i + 4][::-1] for i in range(0, len(words), 4))
                yield socket.inet_ntop(family, packed)


class Started:
    """One process, with its output and its function's result in files."""

    def __init__(self, folder, name, fn, environ=None):
        folder.mkdir(parents=True, exist_ok=True)
        stem = folder / f"{name.replace(':', '-')}.{time.monotonic_ns()}"
        self.name = name
        self._result, self._out, self._err = (f"{stem}.{end}" for end in ("pkl", "out", "err"))
        result = self._result

        def run():
            value = fn()
            with open(result, "wb") as file:
                cloudpickle.dump(value, file)

        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            self.process = Process(
                name,
                pack(run),
                environ={**os.environ, **(environ or {})},
                output=(out.fileno(), err.fileno()),
                loud=True,
            )

    @property
    def stdout(self):
        with open(self._out) as file:
            return file.read()

    @property
    def stderr(self):
        with open(self._err) as file:
            return file.read()

    def wait(self, seconds=DEADLINE):
        code = self.process.wait(seconds)
        assert code is not None, f"{self.name} still runs after {seconds} s:\n{self.stderr}"
        return code

    def result(self):
        assert self.wait() == 0, f"{self.name} exited with {self.wait()}:\n{self.stderr}"
        with open(self._result, "rb") as file:
            return pickle.load(file)

    def is_running(self):
        return is_running(self.process.pid)

    def is_stopped(self):
        with contextlib.suppress(OSError):
            return "(stopped)" in Path(f"/proc/{self.process.pid}/status").read_text()

    def signal(self, number):
        self.process.send_signal(number)


class Cluster:
    def __init__(self, folder, counts):
        self._folder = folder
        self._ports = {
            job: [reserve_port(Address(LOOPBACK, 0)) for _ in range(n)] for job, n in counts.items()
        }
        self.spec = {
            job: [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]
            for job, holders in self._ports.items()
            if holders
        }
        self.names = [f"{job}:{index}" for job, n in counts.items() for index in range(n)]
        self._started = []

    def tf_config(self, name, spec=None):
        job, index = name.split(":")
        return json.dumps(
            {"cluster": spec or self.spec, "task": {"type": job, "index": int(index)}}
        )

    def start(self, name, fn, spec=None, environ=None):
        return self.spawn(name, fn, {"TF_CONFIG": self.tf_config(name, spec), **(environ or {})})

    def spawn(self, name, fn, environ=None):
        """Starts a process that has no TF_CONFIG."""
        self._started.append(Started(self._folder, name, fn, environ))
        return self._started[-1]

    def start_all(self, fn):
        return {name: self.start(name, fn) for name in self.names}

    def run(self, fn):
        """Runs `fn` on every task, and returns the results by name. All must exit 0."""
        tasks = self.start_all(fn)
        codes = {name: task.process.wait(DEADLINE) for name, task in tasks.items()}
        logs = "\n".join(f"--- {name}\n{task.stderr}" for name, task in tasks.items())
        assert set(codes.values()) == {0}, f"{codes}\n{logs}"
        return {name: task.result() for name, task in tasks.items()}

    def close(self):
        for started in self._started:
            started.process.close()
        for holders in self._ports.values():
            for holder in holders:
                with contextlib.suppress(OSError):
                    holder.close()
