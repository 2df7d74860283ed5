"""What the REST and the gRPC side share: the model's name, its versions, the queue, the metrics."""

from typing import Any

from torchest.core.errors import listing
from torchest.export.serving.admission import RequestError, ServingLimits
from torchest.export.serving.monitoring import ServerMetrics
from torchest.export.serving.registry import ModelRegistry
from torchest.export.serving.request_queue import RequestQueue
from torchest.export.serving.served_version import ServedVersion


class ModelService:
    """`registry`, served as the model `name`.

    Attributes:
        is_draining: Whether the server has been told to stop.
    """

    def __init__(self, registry: ModelRegistry, name: str, limits: ServingLimits) -> None:
        self.registry, self.name, self.limits = registry, name, limits
        self.metrics: ServerMetrics = ServerMetrics(
            name, lambda: self.queue.waiting, lambda: registry.available
        )
        self.queue: RequestQueue = RequestQueue(limits, self.metrics.count_call)
        self.is_draining = False

    def check_name(self, name: str) -> None:
        """Refuses a request for another model."""
        if name != self.name:
            raise RequestError(404, f"The model here is {self.name!r}, not {name!r:.100}.")

    def version(self, number: int | None) -> tuple[int, ServedVersion]:
        """That version, or the newest. A request keeps it even if it is replaced meanwhile."""
        available = self.registry.available
        number = max(available) if number is None else number
        if number not in available:
            raise self._not_served(number)
        return number, available[number]

    def statuses(self, version: int | None) -> dict[str, Any]:
        """A `GetModelStatusResponse`, in its JSON form."""
        errors = {number: failure.message for number, failure in self.registry.failed.items()}
        errors |= dict.fromkeys(self.registry.available, "")
        if version is not None and version not in errors:
            raise self._not_served(version)
        statuses = [
            {
                "version": str(number),
                "state": "END" if error else "AVAILABLE",
                "status": {"error_code": "DATA_LOSS" if error else "OK", "error_message": error},
            }
            for number, error in sorted(errors.items(), reverse=True)
            if version in (None, number)
        ]
        return {"model_version_status": statuses}

    def _not_served(self, version: int) -> RequestError:
        served = listing(self.registry.available)
        return RequestError(404, f"Version {version} is not served. These are: {served}.")
