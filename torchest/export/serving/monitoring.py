"""A server's Prometheus metrics. No label is taken from a request, so their number is bounded."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class ServerMetrics:
    """What one server has done, and what it holds now."""

    content_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(
        self, model: str, waiting: Callable[[], int], versions: Callable[[], Iterable[int]]
    ) -> None:
        self._model, self._waiting, self._versions = model, waiting, versions
        self._registry = registry = prometheus.CollectorRegistry()
        seconds = prometheus.Histogram(
            "torchest_request_seconds",
            "The time from the arrival of a request to its answer.",
            ["model", "protocol", "method", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._seconds = functools.cache(functools.partial(seconds.labels, model))
        self._rows = prometheus.Histogram(
            "torchest_batch_rows",
            "The rows in one call of the model.",
            ["model"],
            buckets=[2**power for power in range(13)],
            registry=registry,
        ).labels(model)
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, protocol: str, method: str, status: int, seconds: float) -> None:
        """Records an answer. For gRPC too, `status` is that of HTTP."""
        self._seconds(protocol, method, status).observe(seconds)

    def count_call(self, rows: int) -> None:
        """Records a call of the model."""
        self._rows.observe(rows)

    def collect(self) -> Iterator[Any]:
        """The gauges, which Prometheus's registry asks for."""
        waiting = GaugeMetricFamily(
            "torchest_queued_requests", "The requests that await an answer.", labels=["model"]
        )
        waiting.add_metric([self._model], self._waiting())
        served = GaugeMetricFamily(
            "torchest_version_available", "1 for each version served.", labels=["model", "version"]
        )
        for version in self._versions():
            served.add_metric([self._model, str(version)], 1)
        yield from (waiting, served)

    def page(self) -> bytes:
        """All of them, in Prometheus's text format."""
        return prometheus.generate_latest(self._registry)
