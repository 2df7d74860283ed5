"""An S3 server on loopback, behind a relay that can be cut.

The server is moto, or SeaweedFS if `TORCHEST_WEED` names its program:

    micromamba create -y -p DIR -c conda-forge seaweedfs
    TORCHEST_WEED=DIR/bin/weed pytest tests/faults/test_object_store.py
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import uuid

import botocore.config
import botocore.exceptions
import botocore.session

from tests.support.cluster import wait_for

HOST, KEY, BUCKET = "127.0.0.1", "dummy", "bucket"
_REQUEST = re.compile(rb"^(?:GET|PUT|HEAD|POST|DELETE) /\S* HTTP/1\.1", re.M)


def _shut(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)


class Relay:
    """Passes connections on to a loopback port, and notes each request's first line."""

    def __init__(self, target):
        self.requests, self._target, self._is_cut, self._open = [], target, False, set()
        self.headers = []  # those of each PUT
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Breaks every connection, and each new one until `mend`."""
        self._is_cut = True
        _shut(*self._open.copy())

    def mend(self):
        self._is_cut = False

    def close(self):
        self.cut()
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._open.add(client)
        with contextlib.suppress(OSError), client:
            if not self._is_cut:
                with socket.create_connection((HOST, self._target)) as server:
                    back = threading.Thread(target=self._pump, args=(server, client), daemon=True)
                    back.start()
                    self._pump(client, server)
                    back.join()
        self._open.discard(client)

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                self.requests += _REQUEST.findall(data)
                if data.startswith(b"PUT /"):
                    self.headers.append(data.partition(b"\r\n\r\n")[0].decode())
                target.sendall(data)
        _shut(source, target)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def _weed_command(program, folder, port, others):
    keys = [{"accessKey": KEY, "secretKey": KEY}]
    user = {"name": KEY, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{end}" for part in ("master", "volume", "filer") for end in ("", ".grpc")]
    options = {
        **dict(zip([*names, "s3.port.grpc"], others, strict=True)),
        **{"ip": HOST, "ip.bind": HOST, "s3.ip.bind": HOST, "master.telemetry": "false"},
        **{"s3": "true", "s3.port": port, "s3.port.iceberg": 0, "s3.config": "s3.json"},
        **{"dir": ".", "filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"},
        **{"master.volumeSizeLimitMB": 64, "volume.max": 100, "volume.minFreeSpace": 0},
    }
    return [program, "server", *(f"-{name}={value}" for name, value in options.items())]


class S3Server:
    """A server with one empty bucket, for the length of a `with` block.

    Attributes:
        environ: What makes a process use `s3://bucket`, through the relay.
        relay: The link to cut.
        client: A botocore client that reaches the server even while the relay is cut.
    """

    def __init__(self, folder, weed=None):
        self._folder, self._weed = folder, weed or os.environ.get("TORCHEST_WEED")

    def __enter__(self):
        port, *others = _free_ports(8)
        self._folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
        if self._weed:
            command = _weed_command(self._weed, self._folder, port, others)
        with contextlib.ExitStack() as stack:
            self.relay = stack.enter_context(contextlib.closing(Relay(port)))
            self.environ = {
                "AWS_ENDPOINT_URL": f"http://{HOST}:{self.relay.port}",
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": KEY,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "NO_PROXY": HOST,
            }
            log = stack.enter_context(open(self._folder / "server.log", "wb"))
            environ = {**os.environ, **self.environ}
            server = stack.enter_context(
                subprocess.Popen(command, cwd=self._folder, env=environ, stdout=log, stderr=log)
            )
            stack.callback(server.kill)
            self.client = botocore.session.Session().create_client(
                "s3",
                "us-east-1",
                endpoint_url=f"http://{HOST}:{port}",
                aws_access_key_id=KEY,
                aws_secret_access_key=KEY,
                config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
            )
            stack.callback(self.client.close)
            wait_for(lambda: self._is_up(server), "the S3 server")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def keys(self, prefix=""):
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
        return [entry["Key"] for entry in found]

    def put(self, key, data=b""):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def _is_up(self, server):
        assert server.poll() is None, (self._folder / "server.log").read_text()[-2000:]
        with contextlib.suppress(
            botocore.exceptions.BotoCoreError, self.client.exceptions.ClientError
        ):
            if not self.client.list_buckets().get("Buckets"):
                self.client.create_bucket(Bucket=BUCKET)
            # SeaweedFS answers a conditional write only some seconds after the others.
            key = f"ready-{uuid.uuid4().hex}"
            self.client.put_object(Bucket=BUCKET, Key=key, Body=b"1", IfNoneMatch="*")
            self.client.delete_object(Bucket=BUCKET, Key=key)
            return True
