"""`torchest serve` in a process of its own, and a plain HTTP client for it."""

import http.client
import json
from urllib.parse import urlsplit
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import wait_for
from torchest.export.serving.admission import ServingLimits
from torchest.export.serving.protocol import read_request
from torchest.export.serving.served_version import ServedVersion


def respond_to(model, method, body):
    """The response of `model` to one request, without a server."""
    call = read_request(
        ServedVersion({"serving_default": model}), method, body, ServingLimits.values
    )
    return call.reply(model(call.endpoint.sizer.measure(call.features, ServingLimits.values)[0]))


class Server:
    def __init__(self, cluster, *arguments):
        def run():
            from torchest.cli.main import main

            main(["serve", "--port", "0", *map(str, arguments)])

        self.task = cluster.spawn("serve", run)
        wait_for(lambda: self.task.stdout or self.task.process.wait(0) is not None, "the server")
        assert self.task.stdout, self.task.stderr
        self.url, *others = map(urlsplit, self.task.stdout.split())
        self.grpc = others[0].netloc if others else None

    def call(self, suffix="", body=None, path=None, headers=None):
        """The status and the JSON of a GET or, given a body, a POST."""
        connection = http.client.HTTPConnection(self.url.netloc, timeout=30)
        try:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(
                "GET" if body is None else "POST",
                path or self.url.path + suffix,
                data,
                headers or {},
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

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        with urlopen(f"http://{self.url.netloc}/metrics", timeout=30) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        samples = (own for family in families for own in family.samples if own.name == name)
        return sum(own.value for own in samples if labels.items() <= own.labels.items())
