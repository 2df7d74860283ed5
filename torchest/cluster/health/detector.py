"""`FailureDetector`: the one rule by which any task is taken for dead."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any

Clock = Callable[[], float]

_NOTHING = object()


class FailureDetector:
    """Measures how long each peer has been silent, by the observer's own clock.

    A peer counts as dead after `timeout` seconds of silence. One that has never been heard has
    been silent since the detector was made. The detector does no input or output: its owner passes
    it heartbeats from a store, a file or a call.

    If the owner does not look for more than `max_gap` seconds, as when it was itself suspended,
    only `max_gap` of that time counts against its peers.
    """

    def __init__(
        self, timeout: float, max_gap: float = math.inf, clock: Clock = time.monotonic
    ) -> None:
        self.timeout, self._max_gap, self._clock = timeout, max_gap, clock
        self._looked_at, self._awake = clock(), 0.0
        self._heard_at: dict[Hashable, float] = {}
        self._values: dict[Hashable, Any] = {}

    def heard(self, peer: Hashable) -> None:
        """Notes a heartbeat of `peer`."""
        self._heard_at[peer] = self._now()

    def observe(self, peer: Hashable, value: Any) -> bool:
        """Notes a value that `peer` keeps changing. Returns whether it has changed."""
        is_new = self._values.get(peer, _NOTHING) != value
        if is_new:
            self._values[peer] = value
            self.heard(peer)
        return is_new

    def silence(self, peer: Hashable) -> float:
        """The seconds since `peer` was last heard."""
        return self._now() - self._heard_at.get(peer, 0.0)

    def is_dead(self, peer: Hashable, timeout: float | None = None) -> bool:
        """Whether `peer` has been silent for longer than `timeout`, by default the detector's."""
        return self.silence(peer) > (self.timeout if timeout is None else timeout)

    def _now(self) -> float:
        before, self._looked_at = self._looked_at, self._clock()
        self._awake += min(self._looked_at - before, self._max_gap)
        return self._awake
