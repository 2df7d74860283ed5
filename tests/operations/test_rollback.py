"""`rollback` and its undoing, with a kill at every point."""

import itertools
import shutil
import uuid

import pytest
from click.testing import CliRunner

import torchest as te
from tests.support import toy
from torchest.checkpoint.best import read_best
from torchest.cli.main import main
from torchest.core import files

DAYS = ("mon", "tue", "wed")


def train(folder, *days, **settings):
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    exporter = te.FinalExporter("final", receiver)
    estimator = toy.estimator(folder, keep_checkpoint_max=4, **settings)
    for day in days:
        rows = toy.rows().skip(DAYS.index(day)).batch(5)
        spec = te.EvalSpec(toy.batches, exporters=exporter, best_metric="loss")
        te.train_and_evaluate(estimator, te.TrainSpec(rows, span=day), spec)
    return toy.weights(estimator)


def seen(folder):
    """All that a user of the folder gets."""
    folder = str(folder)
    job, (run,), best = te.status(folder), te.compare(folder).runs, read_best(folder)
    return {
        "newest": files.split(te.latest_checkpoint(folder))[1],
        "listed": len(te.get_checkpoint_state(folder).all_model_checkpoint_paths),
        "kept": (job.checkpoints, job.spans),
        "results": (run.last, run.best, files.list_names(f"{folder}/state/eval")),
        "exported": te.export.load(f"{folder}/export/final").global_step,
        "best": best and best.step,
    }


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """A folder of three days, its weights, and what it showed after each day."""
    folder = tmp_path_factory.mktemp("week")
    weights, days = zip(*((train(folder, day), seen(folder)) for day in DAYS), strict=True)
    return folder, weights[-1], dict(zip(DAYS, days, strict=True))


def copied(week, target):
    for path in (path for path in week[0].rglob("*") if path.is_file()):
        files.publish(f"{target}/{path.relative_to(week[0])}", path.read_bytes())
    return str(target)


@pytest.mark.parametrize("is_remote", [False, True])
def test_it_goes_back_and_forth_and_on_again(tmp_path, week, is_remote):
    folder = copied(week, f"memory://{uuid.uuid4().hex}" if is_remote else tmp_path)
    days = week[2]
    assert "model.ckpt-15" in te.rollback(folder, 10).set_aside
    assert seen(folder) == {**days["tue"], "best": None}
    assert te.rollback(folder, "mon").step == 5
    assert seen(folder) == {**days["mon"], "best": None}
    assert [te.undo_rollback(folder).step for _ in range(2)] == [10, 15]
    assert seen(folder) == days["wed"]
    with pytest.raises(te.ConfigError, match="no rollback to undo"):
        te.undo_rollback(folder)
    te.rollback(folder, "mon")
    toy.assert_same_bits(train(folder, *DAYS), week[1])


def test_undoing_sets_aside_what_was_trained_since(tmp_path, week):
    folder = copied(week, tmp_path)
    te.rollback(folder, 5)
    train(folder, "tue", random_seed=1, clip_grad_norm=0.01)
    done = te.undo_rollback(folder)
    assert seen(folder) == week[2]["wed"]
    toy.assert_same_bits(train(folder), week[1])
    assert te.load_variable(f"{folder}/{done.folder}/model.ckpt-10", "global_step") == 10


@pytest.mark.parametrize("undoes", [False, True])
@pytest.mark.parametrize("then", ["again", "train"])
def test_a_kill_at_any_point_is_finished_by_running_it_again_or_by_the_job(
    tmp_path, week, undoes, then
):
    def act(folder):
        return te.undo_rollback(folder) if undoes else te.rollback(folder, 5)

    def failing(call, at):
        def wrapper(*arguments):
            if next(calls) >= at:
                raise toy.Crash
            return call(*arguments)

        return wrapper

    start = copied(week, tmp_path / "start")
    if undoes:
        te.rollback(start, 5)
        train(start, "tue")
    for at in itertools.count(0, 1 if then == "again" else 4):
        folder, calls = str(shutil.copytree(start, tmp_path / str(at))), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            for name in ("publish", "move", "remove"):
                patch.setattr(files, name, failing(getattr(files, name), at))
            try:
                act(folder)
                break
            except toy.Crash:
                pass
        assert te.status(folder).step in (5, 10, 15)
        if then == "train":
            toy.assert_same_bits(train(folder, *DAYS), week[1])
            continue
        act(folder)
        if not undoes:
            assert seen(folder) == {**week[2]["mon"], "best": None}
            te.undo_rollback(folder)
        assert seen(folder) == week[2]["wed"]
    assert at > 8


def test_a_step_that_is_not_there_gets_a_list_of_those_that_are(tmp_path, week):
    folder = copied(week, tmp_path)
    for to in ("7", "thu", "99"):
        result = CliRunner().invoke(main, ["rollback", folder, "--to", to])
        assert result.exit_code == 1
        assert "the steps 15, 10, 5, 0, and the spans 'wed' (15), 'tue' (10)" in result.stderr
    next(tmp_path.glob("model.ckpt-10/model*")).write_bytes(b"")
    with pytest.raises(te.CheckpointError, match="damaged"):
        te.rollback(folder, 10)
    assert te.status(folder).step == 15
    assert "from step 5" in CliRunner().invoke(main, ["rollback", folder, "--to", "5"]).stdout
    assert "from step 15" in CliRunner().invoke(main, ["rollback", folder, "--undo"]).stdout
