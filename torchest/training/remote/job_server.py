"""A long-running server that takes one job at a time, and runs each in a new process."""

import contextlib
import functools
import json
import logging
import os
import socket
import threading
from typing import Any, NoReturn

from torchest.cluster.launch import processes
from torchest.cluster.launch.processes import Process, relay_lines
from torchest.cluster.transport import addresses
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.channel import TOKEN_VARIABLE, Channel, read_token, versions
from torchest.cluster.transport.zeromq.keys import JOB_TOKEN_VARIABLE, job_token
from torchest.core.errors import ClusterError

logger = logging.getLogger(__name__)

_HANDSHAKE_SECS = 10.0
_MAX_HANDSHAKES = 64


class JobServer:
    """Listens at `address`. It unpickles nothing itself, and serves only authenticated clients."""

    def __init__(self, address: Address) -> None:
        self._token = read_token()
        self._listener = addresses.listen(address, "The server")
        self.address = Address(address.host, self._listener.getsockname()[1])
        self._busy = threading.Lock()
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        processes.warm_up()

    def serve_forever(self) -> NoReturn:
        """Accepts clients."""
        while True:
            connection, (host, *_) = self._listener.accept()
            if not self._handshakes.acquire(blocking=False):
                connection.close()
                continue
            threading.Thread(
                target=self._serve_client, args=(connection, host), daemon=True
            ).start()

    def _serve_client(self, connection: socket.socket, host: str) -> None:
        with connection:
            try:
                connection.settimeout(_HANDSHAKE_SECS)
                channel = Channel(connection, self._token, f"The client at {host}", is_client=False)
            except ClusterError as error:
                logger.warning("%s", error)
                return
            except OSError:  # a health check, most likely
                return
            finally:
                self._handshakes.release()
            with contextlib.suppress(OSError):
                if not self._busy.acquire(timeout=1):  # a cancelled job may be just ending
                    channel.send({"busy": True})
                    return
                try:
                    last_message = self._run_job(channel, connection)
                finally:
                    self._busy.release()
                    logger.info("Idle.")
                channel.send(*last_message)
                while connection.recv(4096):  # closing on unread heartbeats would lose the message
                    pass

    def _run_job(self, channel: Channel, connection: socket.socket) -> tuple[dict[str, Any], bytes]:
        with addresses.reserve_port(self.address) as port:
            channel.send({"busy": False, "versions": versions(), "port": port.getsockname()[1]})
            connection.settimeout(6 * _HANDSHAKE_SECS)
            while not (message := channel.receive())[1]:  # only heartbeats until the job arrives
                pass
            header, job = message
            connection.settimeout(header["timeout"])
            name = "{type}:{index}".format(**header["tf_config"]["task"])
            logger.info("Running a job as %s.", name)
            environ = {**os.environ, "TF_CONFIG": json.dumps(header["tf_config"])}
            environ.pop(TOKEN_VARIABLE, None)
            environ[JOB_TOKEN_VARIABLE] = job_token(self._token, header.get("job", ""))
            with relay_lines(functools.partial(_forward, channel)) as output:
                process = Process(name, job, environ=environ, output=(output, output))
                with contextlib.closing(process):
                    while process.wait(0) is None:
                        channel.receive()  # a client that is gone or silent has cancelled its job
                        channel.send({})
                    failure = process.failure()
                    return {"ended": True, "failure": failure and failure.dumps()}, process.reply


def _forward(channel: Channel, line: str) -> None:
    with contextlib.suppress(OSError):
        channel.send({"log": line})
