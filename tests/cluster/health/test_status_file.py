"""What a status file tells its readers, by a clock that the test moves."""

import contextlib
import time

import pytest

from tests.support.cluster import wait_for
from torchest.cluster.health import status_file
from torchest.cluster.health.status_file import (
    CHIEF,
    FAILED,
    FINISHED,
    HeartbeatReader,
    HeartbeatWriter,
)
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core import files
from torchest.core.errors import AbsentPeerError, StorageUnavailableError
from torchest.estimator.job.chief_monitor import ChiefMonitor, JobFinished, describe_job
from torchest.state.call_state import TrainLimits

LIMITS = TrainLimits(None, None, 1)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def at(self, now, look):
        self.now = now
        return look()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def chief(tmp_path):
    return HeartbeatWriter(str(tmp_path), CHIEF, "chief:0", describe_job(Task(), LIMITS))


@pytest.fixture
def monitor(tmp_path, clock):
    return lambda: ChiefMonitor(str(tmp_path), Task(), LIMITS, Timeouts(100, 30), clock)


@contextlib.contextmanager
def failing(name):
    calls = []

    def fail(*arguments):
        calls.append(arguments)
        raise Exception("no OSError, like the errors of botocore")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, name, fail)
        yield calls


def test_silence_is_the_time_since_the_notice_changed(tmp_path, chief, clock):
    chief.update()
    reader = HeartbeatReader(str(tmp_path), CHIEF, clock)
    clock.at(10, reader.look)
    assert (reader.silence, reader.is_new, reader.is_dead(9)) == (10, False, True)
    chief.update()
    clock.at(11, reader.look)
    clock.at(13, reader.look)
    assert (reader.silence, reader.is_new, reader.is_dead(1)) == (2, True, False)


def test_an_outage_is_no_silence(tmp_path, chief, clock):
    chief.update()
    reader = HeartbeatReader(str(tmp_path), CHIEF, clock)
    with failing("read"):
        assert clock.at(50, reader.look).token == chief.token
        with pytest.raises(Exception, match="botocore"):
            reader.look(fresh=True)
    clock.at(100, reader.look)
    clock.at(101, reader.look)
    assert (reader.silence, reader.is_new) == (1, False)


@pytest.mark.parametrize("state", [FAILED, FINISHED])
@pytest.mark.parametrize("fault", ["first read", "later read", "file away"])
def test_a_failed_read_revives_no_old_job(tmp_path, chief, monitor, clock, state, fault):
    chief.update(state=state, outcome="old")
    with failing("read") if fault == "first read" else contextlib.nullcontext():
        watch = monitor()
    (tmp_path / "state").rename(tmp_path / "away")
    with contextlib.nullcontext() if fault == "file away" else failing("read"):
        clock.at(1, watch.check)
    (tmp_path / "away").rename(tmp_path / "state")
    clock.at(2, watch.check)


def test_storage_that_stays_away_ends_the_wait(monitor, clock):
    watch = monitor()
    with failing("read"):
        clock.at(1, watch.check_alive)
        clock.at(30, watch.check_alive)
        with pytest.raises(StorageUnavailableError, match=r"could not read .* for 30 s"):
            clock.at(32, watch.check_alive)


def test_the_heartbeat_outlasts_any_error(tmp_path, chief, monkeypatch):
    monkeypatch.setattr(status_file, "_BEAT_SECS", 0.01)
    with chief:
        with failing("publish") as calls:
            wait_for(lambda: len(calls) > 1, "two failed beats", 5)
        reader = HeartbeatReader(str(tmp_path), CHIEF)
        wait_for(lambda: reader.look() and reader.is_new, "a beat", 5)


def test_a_late_task_takes_a_recent_result_only_after_the_startup_timeout(chief, monitor, clock):
    chief.update(state=FINISHED, outcome="result")
    watch = monitor()
    clock.at(99, watch.check_alive)
    assert watch.status() is None
    with pytest.raises(JobFinished) as over:
        clock.at(101, watch.check_alive)
    assert over.value.result == "result"


def test_an_early_task_waits_for_the_new_chief(tmp_path, chief, monitor, clock):
    chief.update(state=FINISHED, outcome="yesterday's")
    watch = monitor()
    clock.at(99, watch.check_alive)
    (new := HeartbeatWriter(str(tmp_path), CHIEF, "chief:0", None)).update()
    clock.at(150, watch.check_alive)
    assert watch.status().token == new.token


def test_an_old_result_is_never_taken(chief, monitor, clock, monkeypatch):
    chief.update(state=FINISHED, outcome="yesterday's")
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    watch = monitor()
    with pytest.raises(AbsentPeerError, match="no sign of"):
        clock.at(101, watch.check_alive)
