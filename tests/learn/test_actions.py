from unittest.mock import ANY

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torchest as te
from tests.support import toy
from torchest import learn


class Sum(nn.Module):
    """A saved weight, a buffer that is not saved, and a constant."""

    def __init__(self):
        super().__init__()
        self.saved = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("local", torch.tensor(2.0), persistent=False)

    def forward(self, given=None):
        return (self.saved if given is None else given) + self.local + 3


def total(model, given=None):
    return model(given)


def nothing():
    pass


def two():
    return 2.0


def tens(count):
    made = []

    def feed_fn():
        if len(made) == count:
            raise StopIteration
        made.append(10.0 * len(made))
        return {"given": made[-1]}

    return feed_fn, made


def test_each_folder_has_one_writer_until_they_are_cleared(tmp_path):
    writer = learn.get_summary_writer(tmp_path / "a")
    assert (
        writer
        is learn.get_summary_writer(f"{tmp_path}/a/")
        is not learn.get_summary_writer(tmp_path / "b")
    )
    learn.clear_summary_writers()
    assert writer is not learn.get_summary_writer(tmp_path / "a")


def test_infer_works_without_a_checkpoint_and_takes_a_feed():
    outputs = {"a": lambda model: model.saved, "b": lambda model: model.local, "c": total}
    assert learn.infer(Sum(), None, outputs) == {"a": 1, "b": 2, "c": 6}
    assert learn.infer(Sum(), None, {"c": total}, {"given": 4.0}) == {"c": 9}
    assert learn.run_n(Sum(), {"c": total}, n=2) == [{"c": 6}] * 2
    assert learn.run_feeds(Sum(), {"c": total}, [None, {"given": 0}]) == [{"c": 6}, {"c": 5}]


def test_what_is_set_up_on_first_use_is_set_up_and_other_modules_are_left_alone():
    lazy, other = nn.LazyLinear(2), Sum()
    (output,) = learn.run_feeds(lazy, {"y": lambda model, x: model(x)}, [{"x": torch.ones(3, 5)}])
    assert (output["y"].shape, lazy.weight.shape, other.training) == ((3, 2), (2, 5), True)


@pytest.mark.parametrize("raises", [False, True])
def test_a_consumer_that_stops_early_releases_the_feeds_and_the_module(raises):
    model, closed = Sum(), []

    def feeds():
        try:
            yield from [None] * 3
        finally:
            closed.append(True)

    def consume(held):
        for output in learn.run_feeds_iter(model, {"training": lambda model: model.training}, held):
            assert (output, closed) == ({"training": False}, [])
            assert model.training
            assert torch.is_grad_enabled()
            return 1 / (not raises)

    held = feeds()
    try:
        consume(held)
    except ZeroDivisionError:
        assert raises
    assert closed == [True]


@pytest.mark.parametrize(
    ("count", "max_steps", "fed", "last"),
    [(None, 1, 0, 6), (5, 3, 3, 25), (2, 3, 2, 15), (4, None, 4, 35)],
)
def test_evaluate_gives_the_last_values_as_summaries_and_saves_nothing(
    tmp_path, count, max_steps, fed, last
):
    feed_fn, made = tens(count) if count else (None, [])
    found = learn.evaluate(
        Sum(), tmp_path, None, {"a": total}, feed_fn=feed_fn, max_steps=max_steps
    )
    assert (found, len(made)) == (({"a": last}, 0), fed)
    assert toy.curves(tmp_path) == {"a": [(0, last)]}
    assert te.get_checkpoint_state(tmp_path) is None


def test_evaluate_restores_what_was_saved_keeps_the_rest_and_merges_metrics(tmp_path):
    learn.train(Sum(), tmp_path, lambda model: model.saved.data.add_(1), two, steps=4)
    model = Sum()
    model.local += 10
    outputs = {"a": lambda model: model(), "mean": lambda given: te.metrics.mean(given)}
    found = learn.evaluate(
        model, tmp_path / "eval", te.latest_checkpoint(tmp_path), outputs, feed_fn=tens(3)[0]
    )
    assert found == ({"a": 20, "mean": 10}, 4)


@pytest.mark.parametrize(("limit", "ends"), [("steps", [10, 25]), ("max_steps", [10, 15])])
def test_steps_add_up_and_max_steps_does_not(tmp_path, limit, ends):
    for count, end in zip((10, 15), ends, strict=True):
        assert learn.train(Sum(), tmp_path, nothing, two, **{limit: count}) == 2
        assert te.load_variable(tmp_path, "global_step") == end


def test_train_returns_the_last_loss_and_writes_summaries_a_graph_and_a_checkpoint(tmp_path):
    def step_fn(model):
        model.local -= 1
        te.summary.scalar("own", 7)

    assert learn.train(Sum(), tmp_path, step_fn, total, steps=2) == 4
    assert toy.curves(tmp_path) == {"own": [(1, 7)], "loss": [(1, 5)], "input_wait": [(1, ANY)]}
    assert {"add", "output"} <= {
        node.op for node in EventAccumulator(str(tmp_path)).Reload().Graph().node
    }
    state = te.get_checkpoint_state(tmp_path)
    assert (
        state.model_checkpoint_path
        == f"{tmp_path}/model.ckpt-2"
        == state.all_model_checkpoint_paths[-1]
    )


def test_a_module_that_cannot_be_traced_still_has_a_graph(tmp_path):
    learn.train(nn.ModuleDict({"layer": nn.Linear(1, 1)}), tmp_path, nothing, two, steps=1)
    assert "state/layer/weight" in {
        node.name for node in EventAccumulator(str(tmp_path)).Reload().Graph().node
    }


def test_training_in_two_calls_is_a_hand_written_loop_with_its_optimizer(tmp_path):
    def build():
        torch.manual_seed(0)
        model = toy.net()
        optimizer = toy.sgd(model)

        def step_fn(x, y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            return loss

        return model, optimizer, step_fn

    feeds = [{"x": features["x"], "y": labels} for features, labels in toy.plain_batches()]
    for part in (feeds[:2], feeds[2:]):
        model, optimizer, step_fn = build()
        last = learn.train(
            model,
            tmp_path,
            step_fn,
            lambda result: result,
            feed_fn=iter(part).__next__,
            optimizer=optimizer,
        )
    expected, _, step_fn = build()
    assert [step_fn(**feed).item() for feed in feeds][-1] == last
    toy.assert_same_bits(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("is_chief", [True, False])
def test_a_worker_writes_nothing_and_runs_only_the_monitors_for_all(tmp_path, is_chief):
    class Noting(learn.BaseMonitor):
        run_on_all_workers = False

        def __init__(self, everywhere):
            self.run_on_all_workers, self.calls = everywhere, []

        def begin(self, max_steps=None):
            self.calls.append(max_steps)

        def step_begin(self, step):
            self.calls.append(step)

        def step_end(self, step, output):
            self.calls.append(output)
            return True

        def end(self):
            self.calls.append("end")

    monitors = [Noting(False), Noting(True)]
    assert (
        learn.train(
            Sum(), tmp_path, nothing, two, steps=5, monitors=monitors, supervisor_is_chief=is_chief
        )
        == 2
    )
    calls = [5, 1, {"loss": 2}, "end"]
    assert [monitor.calls for monitor in monitors] == [calls if is_chief else [], calls]
    assert any(tmp_path.iterdir()) == is_chief


@pytest.mark.parametrize(
    ("action", "error", "argument"),
    [
        (lambda folder: learn.train(Sum(), None, nothing, two), ValueError, "output_dir"),
        (lambda folder: learn.train(Sum(), "", nothing, two), ValueError, "output_dir"),
        (lambda folder: learn.train(Sum(), folder, None, two), ValueError, "step_fn"),
        (lambda folder: learn.train(Sum(), folder, nothing, None), ValueError, "loss_fn"),
        (lambda folder: learn.train(Sum(), folder, nothing, nothing), ValueError, "loss_fn"),
        (lambda folder: learn.train(None, folder, nothing, two), TypeError, "model"),
        (
            lambda folder: learn.train(Sum(), folder, nothing, two, feed_fn=lambda: [1]),
            TypeError,
            "feed_fn",
        ),
        (lambda folder: learn.evaluate(Sum(), None, None, {"a": two}), ValueError, "output_dir"),
        (lambda folder: learn.evaluate(Sum(), "", None, {"a": two}), ValueError, "output_dir"),
        (lambda folder: learn.infer(Sum(), None, {"a": two}, {None: 4.0}), TypeError, "feed_dict"),
        (lambda folder: learn.infer(Sum(), None, {"a": lambda x: x}), ValueError, "takes 'x'"),
        (lambda folder: learn.infer(Sum(), None, {}), ValueError, "output_dict"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, action, error, argument):
    with pytest.raises(error, match=argument):
        action(tmp_path)
