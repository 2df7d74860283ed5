"""The resume state machine, without a model or a disk."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchest as te
from torchest.checkpoint.snapshot import Snapshot
from torchest.estimator.train.resume import Start, decide_start, plan_resume
from torchest.state.call_state import CallState, Phase, TrainLimits
from torchest.state.input_state import InputState, ShardCursor

TEN = TrainLimits(steps=10)


def call(phase, limits=TEN, **fields):
    fields = {"first_step": 20, "first_epoch": 2, "last_evaluated": 22, **fields}
    return CallState("earlier", 7, {}, 1.0, limits, phase=phase, **fields)


def planned(before, limits=TEN, batch=4, seed=None, **arguments):
    """The plan after a checkpoint of step 24, taken `batch` batches into the pass 2."""
    position = InputState(2, False, [ShardCursor(batch)])
    saved = Snapshot(24, values={"call": before.to_state(), "input": position.to_state()})
    return plan_resume(limits, te.RunConfig(random_seed=seed), {}, saved, **arguments)


@pytest.mark.parametrize(
    ("phase", "limits", "start"),
    [
        (Phase.TRAINING, TEN, Start.RESUME),
        (Phase.TRAINING, TrainLimits(steps=3), Start.RESUME),
        (Phase.TRAINING, TrainLimits(steps=10, resume_input=False), Start.NEW_PASS),
        (Phase.STOPPING, TrainLimits(steps=3), Start.RESUME),
        (Phase.ENDED, TEN, Start.RESUME),
        (Phase.ENDED, TrainLimits(steps=3), Start.NEW_PASS),
        (Phase.ENDED, TrainLimits(steps=3, resume_input=True), Start.SAME_PASS),
        (Phase.FINISHED, TEN, Start.NEW_PASS),
        (Phase.FINISHED, TrainLimits(steps=10, resume_input=True), Start.SAME_PASS),
    ],
)
def test_how_a_call_follows_the_last(phase, limits, start):
    assert decide_start(call(phase), limits) is start


@pytest.mark.parametrize("phase", Phase)
def test_a_retry_resumes_whatever_it_was_asked_and_takes_no_step_after_its_end(phase):
    limits = TrainLimits(steps=10, resume_input=False)
    plan = planned(call(phase, limits), limits, retried=[None, "earlier"])
    assert (plan.start, plan.call.id, plan.position.cursors[0].batch) == (
        Start.RESUME,
        "earlier",
        4,
    )
    assert plan.call.phase is (Phase.TRAINING if phase is Phase.TRAINING else Phase.STOPPING)


def test_a_resumed_call_ends_where_it_would_have_unless_its_steps_have_changed():
    same = planned(call(Phase.TRAINING))
    assert (same.step, same.plan.last_step, same.plan.end_epoch) == (24, 30, 3)
    assert same.call.last_evaluated == 22
    assert planned(call(Phase.TRAINING), TrainLimits(steps=3)).plan.last_step == 27


@pytest.mark.parametrize(("batch", "epoch"), [(4, 3), (0, 2)])
def test_a_new_call_starts_the_next_unread_pass(batch, epoch):
    plan = planned(call(Phase.FINISHED), batch=batch)
    assert (plan.position, plan.plan.last_step) == (InputState(epoch), 34)
    assert plan.call.id != "earlier"
    assert (plan.call.seed, plan.call.since, plan.call.last_evaluated) == (7, 1.0, 24)


def test_a_given_seed_replaces_the_stored_one():
    assert planned(call(Phase.TRAINING), seed=0).call.seed == 0


def test_another_jobs_checkpoint_is_never_resumed_and_must_leave_room():
    plan = planned(call(Phase.TRAINING), is_inherited=True)
    assert (plan.start, plan.before, plan.step, plan.call.seed) == (Start.NEW_PASS, None, 24, 7)
    with pytest.raises(te.ConfigError, match="counts the 24 steps"):
        planned(call(Phase.TRAINING), TrainLimits(max_steps=24), is_inherited=True)


@pytest.mark.parametrize(
    ("before", "data", "evaluates", "history_from"),
    [
        ({"phase": Phase.TRAINING}, "b", True, 5),
        ({"phase": Phase.FINISHED}, "a", True, 24),
        ({"phase": Phase.FINISHED}, "a", False, 5),
        ({"phase": Phase.FINISHED}, "b", False, 24),
        ({"phase": Phase.FINISHED, "stopped": True}, "a", True, 5),
        ({"phase": Phase.FINISHED, "stopped": True}, "b", True, 24),
    ],
)
def test_whose_evaluations_count_toward_early_stopping(before, data, evaluates, history_from):
    plan = planned(call(**before, data="a", history_from=5))
    plan.record_data(data, evaluates)
    assert (plan.call.data, plan.call.history_from) == (data, history_from)


@given(st.lists(st.sampled_from(Phase), min_size=1))
def test_a_phase_only_moves_forward_and_survives_a_checkpoint(phases):
    state = call(Phase.TRAINING)
    for phase in phases:
        state.advance(phase)
        assert CallState.from_state(state.to_state()) == state
    assert state.phase is max(phases)
