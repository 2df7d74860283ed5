"""The failure detector and the stall monitor, with a clock that the test turns."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchest.cluster.health import stalls
from torchest.cluster.health.detector import FailureDetector
from torchest.cluster.topology.task import Task
from torchest.core import progress


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def test_a_peer_is_dead_only_after_the_timeout_and_a_heartbeat_revives_it():
    detector = FailureDetector(10, clock=(clock := Clock()))
    clock.now += 4
    detector.heard("a")
    clock.now += 10
    assert (detector.is_dead("a"), detector.is_dead("never heard")) == (False, True)
    assert detector.is_dead("a", timeout=9)
    clock.now += 0.1
    assert detector.is_dead("a")
    detector.heard("a")
    assert detector.silence("a") == 0


def test_only_a_changed_value_is_a_heartbeat():
    detector = FailureDetector(10, clock=(clock := Clock()))
    changes = []
    for value in (None, None, 1, 1, 1):
        changes.append(detector.observe("a", value))
        clock.now += 4
    assert (changes, detector.silence("a")) == ([True, False, True, False, False], 12)


@given(st.lists(st.floats(0, 1000), max_size=30))
def test_time_in_which_the_observer_was_suspended_does_not_count(gaps):
    detector = FailureDetector(10, max_gap=1, clock=(clock := Clock()))
    for gap in gaps:
        clock.now += gap
        detector.silence("a")
    assert detector.silence("a") == pytest.approx(sum(min(gap, 1) for gap in gaps), abs=1e-6)


def test_without_a_timeout_a_stall_gives_a_warning_with_its_stack_every_five_minutes(caplog):
    monitor = stalls.StallMonitor(Task(), None, None, clock := Clock())

    def stuck_here(seconds):
        for _ in range(seconds):
            clock.now += 1
            assert not monitor.look()

    stuck_here(290)
    progress.tick()
    stuck_here(290)
    assert not caplog.messages
    stuck_here(320)
    first, second = caplog.messages
    assert first.startswith("worker:0 (rank 0) has made no progress for 300 s")
    assert "for 600 s" in second
    assert "in stuck_here" in second
