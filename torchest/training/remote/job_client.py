"""The standalone client: sending a job to the long-running servers of a cluster."""

import contextlib
import functools
import logging
import pickle
import queue
import socket
import sys
import sysconfig
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import cloudpickle

from torchest.cluster.health.failures import Failure
from torchest.cluster.launch import launchers
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.launch.processes import pack
from torchest.cluster.topology.cluster_spec import ClusterSpec
from torchest.cluster.topology.task import Task
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.channel import Channel, read_token, versions
from torchest.cluster.transport.store import is_listening
from torchest.core import files
from torchest.core.errors import AbsentPeerError, ClusterError, ConfigError, listing
from torchest.core.polling import poll
from torchest.estimator.estimator import Estimator, with_context
from torchest.estimator.run_config import DistributeConfig, as_task

_Endings = queue.Queue[tuple["_Remote", Failure | None, bytes]]  # bytes: the pickled result
_HEARTBEAT_SECS = 0.1


class _Remote:
    """A connection to one task's server, which reserves that server until it is closed."""

    def __init__(self, task: Task, timeout: float, stack: contextlib.ExitStack) -> None:
        self.task, self.name = task, f"{task.type}:{task.index}"
        address = task.address_of(task.type, task.index)
        peer = f"The server of {self.name} at {address}"
        try:
            connection = stack.enter_context(socket.create_connection(address, timeout))
            stack.callback(_hang_up, connection)
            self.channel = Channel(connection, read_token(), peer, is_client=True)
            greeting, _ = self.channel.receive()
        except OSError as error:
            raise ClusterError(f"{peer} does not answer: {error}") from None
        if greeting["busy"]:
            raise ClusterError(f"{peer} is busy with another job. Try again when that has ended.")
        for what, ours in versions().items():
            if greeting["versions"][what] != ours:
                raise ClusterError(
                    f"{peer} has {what} {greeting['versions'][what]}, but this client has {ours}. "
                    "Install the same version on both."
                )
        self.job_address = Address(address.host, greeting["port"])
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.channel.send({})
                time.sleep(_HEARTBEAT_SECS)

    def listen(self, endings: _Endings) -> None:
        """Shows the task's output, and then reports how it ended."""
        try:
            while not (message := self.channel.receive())[0].get("ended"):
                if "log" in message[0]:
                    sys.stderr.write(f"[{self.name}] {message[0]['log']}\n")
            failure = message[0]["failure"]
            endings.put((self, failure and Failure.loads(failure), message[1]))
        except OSError as error:
            endings.put((self, Failure(f"The server of {self.name} is gone: {error}", True), b""))


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def run_remotely(fn: Callable[..., Any], estimator: Estimator, *arguments: Any) -> Any:
    """Runs `fn(estimator, *arguments)` on every task of the remote cluster.

    Returns the chief's result. However this call ends, the servers cancel what still runs.
    """
    config = estimator.config
    assert config.experimental_distribute is not None
    cluster = ClusterSpec(config.experimental_distribute.remote_cluster)
    roles = [(job, index) for job in cluster.jobs for index in cluster.task_indices(job)]
    tasks = [Task(job, index, cluster, launchers.TF_CONFIG) for job, index in roles]
    if not any(task.is_chief for task in tasks):
        raise ConfigError(
            f"remote_cluster needs a chief or a worker 0, but is {cluster.as_dict()}."
        )
    read_token()
    run = functools.partial(_run_as_task, fn, _for_the_cluster(estimator), *arguments)
    job = _pack_with_local_modules(run)
    job_id = uuid.uuid4().hex
    _wait_for_servers(tasks, config.startup_timeout_secs)
    with contextlib.ExitStack() as stack:
        remotes = [_Remote(task, config.timeout_secs, stack) for task in tasks]
        addresses: dict[str, dict[int, str]] = {}
        for remote in remotes:
            addresses.setdefault(remote.task.type, {})[remote.task.index] = str(remote.job_address)
        endings: _Endings = queue.Queue()
        for remote in remotes:
            own = {"type": remote.task.type, "index": remote.task.index}
            tf_config = {"cluster": addresses, "task": own}
            header = {"tf_config": tf_config, "timeout": config.timeout_secs, "job": job_id}
            with contextlib.suppress(OSError):  # `listen` reports the broken connection
                remote.channel.send(header, job)
            threading.Thread(target=remote.listen, args=(endings,), daemon=True).start()
        result = None
        for _ in remotes:
            remote, failure, reply = endings.get()
            if failure is not None:
                raise failure.error()
            result = pickle.loads(reply) if remote.task.is_chief else result
        return result


def _wait_for_servers(tasks: list[Task], seconds: float) -> None:
    away = {f"{t.type}:{t.index}": t.address_of(t.type, t.index) for t in tasks}

    def all_listen() -> bool:
        for name in [name for name, address in away.items() if is_listening(address)]:
            del away[name]
        return not away

    if not poll(all_listen, seconds):
        names = listing(f"{name} at {address}" for name, address in away.items())
        raise AbsentPeerError(
            f"No server appeared in {seconds:g} s for {names}. Run `torchest agent` there."
        )


def _for_the_cluster(estimator: Estimator) -> Estimator:
    config, model_dir = estimator.config, estimator.model_dir
    if files.is_local(model_dir):  # a server has another working folder
        model_dir = files.locate(model_dir)[1]
    distribute = DistributeConfig(config.train_distribute, config.eval_distribute)
    sent = config.replace(
        model_dir=model_dir,
        experimental_distribute=distribute,
        train_distribute=None,
        eval_distribute=None,
    )
    return with_context(estimator, config=sent)


def _run_as_task(fn: Callable[..., Any], estimator: Estimator, *arguments: Any) -> Any:
    estimator = with_context(estimator, config=as_task(estimator.config, read_environment().task))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchest").setLevel(logging.INFO)
    return fn(estimator, *arguments)


def _pack_with_local_modules(job: Callable[[], Any]) -> bytes:
    """Sends the code of the user's own modules along. Installed packages must be on the servers."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    local = [
        module
        for name, module in list(sys.modules.items())
        if (path := str(getattr(module, "__dict__", {}).get("__file__"))).endswith(".py")
        and not (path.startswith(installed) or "-packages" in path)
        and name == module.__name__
        and name.partition(".")[0] not in ("torchest", "torch", "__main__")
        and name not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        return pack(job)
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)
