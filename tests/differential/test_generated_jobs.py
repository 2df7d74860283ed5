"""Generated jobs give the weights of a hand-written loop, or torchest says that they will not.

The jobs are seeded, and the tests take about two minutes together. TORCHEST_EXAMPLES sets the
number of jobs for each test, and `make differential` runs many more of them.
"""

import contextlib
import dataclasses
import functools
import logging
import logging.handlers
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, event, given, reject, settings
from hypothesis import strategies as st

import torchest as te
from tests.differential.jobs import EPOCHS, by_hand, jobs, passes_of, with_torchest
from tests.differential.layers import COUPLING_LAYERS
from tests.summary import stores
from tests.support import toy
from torchest.step.compiled import program

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore::UserWarning")]

TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-3}
UNSHARDABLE = (
    "must run the same units",
    "takes a gradient through the unit",
    "changes weights in its forward",
    "outside that unit's forward",
    "a part of each weight's rows",
)


def examples(default):
    count = int(os.environ.get("TORCHEST_EXAMPLES", default))
    return settings(
        max_examples=count,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
    )


@contextlib.contextmanager
def warnings_of_torchest():
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("torchest").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("torchest").removeHandler(handler)


def trained(job, **how):
    with tempfile.TemporaryDirectory() as folder:
        return with_torchest(job, folder, **how)


def hand_written(job):
    """The weights to expect. A job that plain PyTorch cannot train is no example."""
    seen = []
    if job.input.startswith("shuffled"):
        order_only = type(job)(input=job.input, rows=job.rows, batch_size=job.batch_size)
        trained(order_only, seen=seen)
    passes = passes_of(job, seen)
    try:
        return by_hand(job, passes)
    except (RuntimeError, ValueError, FloatingPointError, KeyError):
        reject()


def assert_matches(job, found, wanted):
    if "dropout" not in job.layers:  # whose masks a hand-written loop draws differently
        tolerance = TOLERANCE[job.dtype]
        torch.testing.assert_close(dict(found), dict(wanted), rtol=tolerance, atol=tolerance)


def may_depend_on_the_split(job, micro_batch_size):
    gathers_too_little = job.loss == "contrastive" and micro_batch_size
    return (
        COUPLING_LAYERS & {*job.layers} or job.loss.startswith("undeclared") or gathers_too_little
    )


def check_split(job, **how):
    wanted = hand_written(job)
    is_excused = may_depend_on_the_split(job, how.get("micro_batch_size"))
    with warnings_of_torchest() as warnings:
        try:
            found = trained(job, **how)
        except (te.TorchestError, ValueError):  # torch's BatchNorm refuses a single row
            if not is_excused:
                raise
            return event("refused")
    if is_excused and warnings:
        return event("warned")
    assert [record.getMessage() for record in warnings] == []
    assert_matches(job, found, wanted)


@examples(50)
@given(jobs(), st.booleans())
def test_in_one_process(job, fast_paths):
    wanted = hand_written(job)
    with warnings_of_torchest() as warnings:
        assert_matches(job, trained(job, fast_paths=fast_paths), wanted)
    assert warnings == []


@examples(50)
@given(jobs(), st.integers(1, 4))
def test_in_micro_batches(job, size):
    check_split(job, micro_batch_size=size)


@examples(24)
@given(jobs(), st.integers(2, 3), st.sampled_from([None, None, 2]), st.booleans())
def test_on_replicas(job, replicas, size, fast_paths):
    check_split(job, replicas=replicas, micro_batch_size=size, fast_paths=fast_paths)


@examples(12)
@given(jobs(), st.integers(2, 3), st.sampled_from([None, None, 2]), st.booleans())
def test_on_shards(job, shards, size, syncs):
    try:
        check_split(job, shards=shards, micro_batch_size=size, sync_batch_norm=syncs and not size)
    except te.TorchestError as error:
        if not any(cause in str(error) for cause in UNSHARDABLE):
            raise
        event("cannot be sharded")


@examples(12)
@given(jobs())
def test_as_one_traced_function(job):
    wanted = hand_written(job)
    with pytest.MonkeyPatch.context() as patch:  # generating code would take minutes
        patch.setattr(program, "compile_graph", lambda graph, inputs: graph)
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
        assert_matches(job, trained(job, compile=True), wanted)
    torch.compiler.reset()


@examples(3)
@given(jobs(), st.integers(2, 4))
def test_on_shards_across_a_resume(job, crash_at):
    changes = {"hooks": ("Lookahead",), "layers": ("dropout", "dropout"), "loss": "cross_entropy"}
    hand_written(job := dataclasses.replace(job, **changes))
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(toy.Crash):
            with_torchest(
                job, folder, crash_at=min(crash_at, job.steps), shards=2, save_checkpoints_steps=1
            )
        toy.assert_same_bits(with_torchest(job, folder, shards=2), trained(job, shards=2))


@examples(40)
@given(jobs(), st.data())
def test_across_a_resume(job, data):
    wanted = hand_written(job)
    replicas = (
        None if may_depend_on_the_split(job, None) else data.draw(st.sampled_from([None] * 4 + [2]))
    )
    crashes = data.draw(st.sets(st.integers(2, job.steps), min_size=1, max_size=2))
    how = {"replicas": replicas, "save_checkpoints_steps": data.draw(st.integers(1, 3))}
    with tempfile.TemporaryDirectory() as folder, warnings_of_torchest() as warnings:
        for step in sorted(crashes):
            with pytest.raises(toy.Crash):
                with_torchest(job, folder, crash_at=step, **how)
        found = with_torchest(job, folder, **how)
    assert [record.getMessage() for record in warnings] == []
    toy.assert_same_bits(found, trained(job, replicas=replicas))
    assert_matches(job, found, wanted)


@examples(12)
@given(jobs(), st.data())
def test_averages_resume_exactly_and_leave_the_training_alone(job, data):
    assume(job.optimizer != "averaging")  # it has evaluation weights of its own, so it is refused
    wanted, how = hand_written(job), {"ema_decay": 0.7}
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(toy.Crash):
            with_torchest(job, folder, crash_at=data.draw(st.integers(1, job.steps)), **how)
        averaged = with_torchest(job, folder, **how)
        as_trained = {key: torch.as_tensor(te.load_variable(folder, key)) for key in wanted}
    toy.assert_same_bits(averaged, trained(job, **how))
    assert_matches(job, as_trained, wanted)
    assert any(not torch.equal(averaged[key], as_trained[key]) for key in wanted)


@examples(12)
@given(jobs(), st.data())
def test_with_scheduled_evaluations_and_a_tracker(job, data):
    # A plateau would follow the evaluations, and those have no gradients to penalise.
    assume(job.schedule != "plateau" and job.loss != "gradient_penalty")
    wanted, per_pass = hand_written(job), job.steps // EPOCHS
    steps, epochs = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 2))
    sets = [
        te.EvalSpec(job.input_fn, name="steps", every_n_steps=steps, best_metric="loss"),
        te.EvalSpec(job.input_fn, name="epochs", every_n_epochs=epochs),
    ]
    how = {"sets": sets, "trackers": te.summary.JsonLinesTracker(), "keep_checkpoint_max": 1}
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(toy.Crash):
            with_torchest(job, folder, crash_at=data.draw(st.integers(1, job.steps)), **how)
        found = with_torchest(job, folder, **how)
        lines, best = stores.lines(f"{folder}/jsonl"), f"{folder}/best"
        for name, every in (("epochs", epochs * per_pass), ("steps", steps)):
            curve = stores.curve_in_lines(lines, f"eval_{name}", "loss")
            assert [step for step, _ in curve] == [*range(every, job.steps, every), job.steps]
        assert te.load_variable(best, "global_step") == min(curve, key=lambda point: point[1])[0]
    toy.assert_same_bits(found, trained(job))
    assert_matches(job, found, wanted)
