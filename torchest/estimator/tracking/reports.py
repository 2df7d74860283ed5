"""The one way by which an entry reaches the event files and the trackers of its job."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torchest.checkpoint.model_dir_id import ensure_model_dir_id
from torchest.core.errors import PeerLostError
from torchest.estimator.run_config import RunConfig
from torchest.estimator.tracking.delivery import Delivery
from torchest.estimator.tracking.run_params import run_params
from torchest.summary.entries import LogEntry
from torchest.summary.tracker import Ending, TrackedRun
from torchest.summary.trackers.tensorboard_tracker import TensorBoardTracker

_deliveries: dict[str, list[Delivery]] = {}  # by model_dir, while a call is being tracked


@contextlib.contextmanager
def tracking(config: RunConfig, params: Any, trains: bool) -> Iterator[None]:
    """Gives the config's trackers what this process reports in the block, if it reports at all.

    A block within another, as when a hook calls `evaluate`, is part of the outer one.
    """
    model_dir = config.model_dir or ""
    if not config.trackers or model_dir in _deliveries:
        yield
        return
    flat, lock = run_params(params, config), threading.Lock()

    def describe() -> TrackedRun:
        with lock:  # or two trackers could each create an id
            return TrackedRun(ensure_model_dir_id(model_dir), model_dir, trains, flat)

    _deliveries[model_dir] = [Delivery(tracker, describe) for tracker in config.trackers]
    ending: Ending = "failed"
    try:
        yield
        ending = "finished"
    except (PeerLostError, SystemExit, KeyboardInterrupt):
        ending = "interrupted"
        raise
    finally:
        with contextlib.ExitStack() as stack:  # all end before any is waited for
            for delivery in _deliveries.pop(model_dir):
                delivery.end(ending)
                stack.callback(delivery.close)


def report(model_dir: str, entry: LogEntry) -> None:
    """Writes `entry` into the event files at once, and queues it for the trackers."""
    TensorBoardTracker(model_dir).write([entry])
    send_to_trackers(model_dir, entry)


def send_to_trackers(model_dir: str, entry: LogEntry) -> None:
    """Like `report`, but it leaves the event files out."""
    for delivery in _deliveries.get(model_dir, ()):
        delivery.send(entry)
