"""How far a worker runs ahead, with a clock that the test turns."""

import itertools

import pytest

from torchest.distribute.parameter_server.worker.run_ahead import RunAhead


@pytest.mark.parametrize(
    ("is_allowed", "staleness", "step_secs", "expected"),
    [
        (True, 1, 0.001, (8, True)),
        (True, 1, 0.009, (3, True)),
        (True, 1, 0.5, (1, True)),
        (True, 1, 2.0, (1, False)),
        (True, 0, 0.001, (1, False)),
        (False, 1, 0.001, (1, False)),
    ],
)
def test_a_run_is_short_in_time_and_a_lone_worker_has_none(
    is_allowed, staleness, step_secs, expected
):
    ahead = RunAhead(is_allowed, itertools.count(0.0, step_secs).__next__)
    for _ in range(30):
        ahead.after_step(staleness)
    assert (ahead.run, ahead.overlaps) == expected
