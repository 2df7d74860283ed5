"""`torchest serve` in a process of its own, and a plain HTTP client for it."""

import http.client
import json
from urllib.parse import urlsplit

from tests.support.cluster import wait_for


class Server:
    def __init__(self, cluster, *arguments):
        def run():
            from torchest.cli.main import main

            main(["serve", "--port", "0", *map(str, arguments)])

        self.task = cluster.spawn("serve", run)
        wait_for(lambda: self.task.stdout or self.task.process.wait(0) is not None, "the server")
        assert self.task.stdout, self.task.stderr
        self.url = urlsplit(self.task.stdout.strip())

    def call(self, suffix="", body=None, path=None):
        """The status and the JSON of a GET or, given a body, a POST."""
        connection = http.client.HTTPConnection(self.url.netloc, timeout=30)
        try:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(
                "GET" if body is None else "POST", path or self.url.path + suffix, data
            )
            response = connection.getresponse()
            assert response.getheader("Content-Type") == "application/json"
            return response.status, json.loads(response.read())
        finally:
            connection.close()

    def ask(self, suffix="", body=None):
        status, answer = self.call(suffix, body)
        assert status == 200, answer
        return answer
