"""Whose state counts after a fault, and how often a job may start without progress."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchest as te
from torchest.estimator.train.handover import Handover, Position, Survivor, plan_handover
from torchest.estimator.train.restart_limit import count_start, forget_starts


def at(step, rank=0, size=3, call_id="call", **fields):
    return Survivor(call_id, Position(step, 0, 0, 0), slot=(rank, size), **fields)


@given(st.lists(st.none() | st.integers(4, 6), min_size=1, max_size=5))
def test_the_furthest_survivor_is_the_source_and_all_behind_it_receive(steps):
    reports = [step and at(step, rank, len(steps)) for rank, step in enumerate(steps)]
    plan = plan_handover(reports, is_exact=True)
    if not any(steps):
        assert plan == Handover()
        return
    furthest = max(filter(None, steps))
    assert steps[plan.source] == furthest
    assert [steps[rank] != furthest for rank in range(len(steps))] == [
        rank in plan.receivers for rank in range(len(steps))
    ]
    assert plan.keeps_input


def test_a_source_whose_hooks_have_not_begun_the_next_step_is_preferred():
    plan = plan_handover([at(5, is_mid_step=True), None, at(5, 2, is_saving=True)], True)
    assert (plan.source, plan.is_saving) == (2, False)


def test_a_smaller_group_reads_other_slices():
    assert not plan_handover([at(5), at(5, 2)], False).keeps_input


def test_a_task_that_slept_through_the_end_of_its_call_takes_the_chiefs_state():
    plan = plan_handover([at(5), at(9, 1, call_id="earlier")], False)
    assert (plan.source, plan.receivers) == (0, (1,))


@pytest.mark.parametrize(
    ("reports", "is_exact", "source", "remark"),
    [
        ([at(5, differs="x"), None], True, None, "its own version of x"),
        ([at(5, differs="x"), None], False, 0, "its own version of x"),
        ([None, at(5, differs="x")], False, None, "its own version of x"),
        ([at(5, checksums={"y": 1}), at(5, checksums={"y": 2}), None], True, None, "version of y"),
        ([at(5, checksums={"y": 1, "z": 1}), at(5, checksums={"y": 1}), None], True, 0, None),
        ([at(4, chief_only="x"), at(5, chief_only="x")], True, None, "only the chief holds x"),
        ([at(5, chief_only="x"), None], True, 0, None),
        ([at(5, differs="x"), at(5, differs="x")], True, 0, None),
        ([at(5, start_up="a barrier"), None], False, None, "a barrier"),
    ],
)
def test_what_no_survivor_holds_is_never_lost_without_a_word(reports, is_exact, source, remark):
    plan = plan_handover(reports, is_exact)
    assert plan.source == source
    assert plan.remark is None if remark is None else remark in plan.remark


def test_starts_count_until_there_is_a_newer_checkpoint_or_a_survivor_has_got_further(tmp_path):
    def start(checkpoint, step):
        count_start(str(tmp_path), 2, checkpoint, step)

    for checkpoint, step in [(None, 0), (0, 0), (0, 0), (5, 5), (5, 7), (5, 8), (5, 8), (5, 9)]:
        start(checkpoint, step)
    for step in (5, 9):
        with pytest.raises(te.ClusterError, match="started 2 times from the checkpoint of step 5"):
            start(5, step)
    forget_starts(str(tmp_path))
    start(5, 5)
