"""The versions that a server has loaded, kept in step with a folder of exports."""

import logging
import threading
import time
from dataclasses import dataclass

from torchest.core import files
from torchest.core.errors import ExportError, TorchestError
from torchest.export import export_dir
from torchest.export.model import load_signatures
from torchest.export.serving.served_version import ServedVersion

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECS, _LAST_RETRY_SECS = 1.0, 60.0


@dataclass(frozen=True)
class LoadFailure:
    """Why a version did not load. It is tried again, because a copy may have been under way."""

    message: str
    pause: float
    retry_at: float


class ModelRegistry:
    """The newest `keep` exports in `base` that load. If `base` is one export, that one.

    A refresh replaces the two dicts whole, so a request needs no lock, and keeps the model that it
    started with.

    Attributes:
        available: The models, by version.
        failed: The versions that would be served if they loaded.
    """

    def __init__(self, base: str, keep: int = 1) -> None:
        self._base, self._keep = base, keep
        self.available: dict[int, ServedVersion] = {}
        self.failed: dict[int, LoadFailure] = {}
        self._is_orphaned = False
        export_dir.find_export(base)
        self.refresh()
        if not self.available:
            raise ExportError(next((f.message for f in self.failed.values()), f"{base} is empty."))

    def refresh(self) -> None:
        """Loads and warms up new versions, and then drops those that they replace."""
        available: dict[int, ServedVersion] = {}
        failed: dict[int, LoadFailure] = {}
        for version, path in sorted(self._on_disk().items(), reverse=True):
            if len(available) == self._keep:
                break
            found = self.available.get(version) or self._load(version, path)
            if isinstance(found, LoadFailure):
                failed[version] = found
            else:
                available[version] = found
        if self.available and not available and not self._is_orphaned:
            logger.warning(
                "%s has no export that loads any more. Version %d is still served, until it has.",
                self._base,
                max(self.available),
            )
        self._is_orphaned = not available
        self.available, self.failed = available or self.available, failed

    def follow(self, every_secs: float, stop: threading.Event) -> None:
        """Refreshes until `stop` is set."""
        while not stop.wait(every_secs):
            try:
                self.refresh()
            except Exception as error:  # a store that is down must not end the watch
                logger.warning("Could not look for new exports in %s: %s", self._base, error)

    def _on_disk(self) -> dict[int, str]:
        if export_dir.is_export(self._base):
            paths = [self._base]
        elif paths := export_dir.list_exports(self._base):
            export_dir.warn_of_unfinished(self._base, paths[-1])
        names = {files.split(path)[1]: path for path in paths}
        return {int(name) if name.isdecimal() else 1: path for name, path in names.items()}

    def _load(self, version: int, path: str) -> ServedVersion | LoadFailure:
        last = self.failed.get(version)
        if last is not None and time.monotonic() < last.retry_at:
            return last
        try:
            served = ServedVersion(load_signatures(path))
        except TorchestError as error:
            if last is None:
                logger.warning("Version %d is not served. %s", version, error)
            pause = min(2 * last.pause, _LAST_RETRY_SECS) if last else _FIRST_RETRY_SECS
            return LoadFailure(str(error), pause, time.monotonic() + pause)
        served.warm_up()
        step = served.endpoint(None).model.global_step
        logger.info("Loaded version %d, of step %d.", version, step)
        return served
