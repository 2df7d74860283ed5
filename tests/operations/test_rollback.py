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
from torchest.export.serving.registry import ModelRegistry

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
    retrained = train(folder, "tue", random_seed=1, clip_grad_norm=0.01), seen(folder)
    done = te.undo_rollback(folder)
    assert seen(folder) == week[2]["wed"]
    toy.assert_same_bits(train(folder), week[1])
    assert te.load_variable(f"{folder}/{done.folder}/model.ckpt-10", "global_step") == 10
    with pytest.raises(te.ConfigError, match=f"no rollback to undo.* by name: {done.folder}"):
        te.undo_rollback(folder)
    result = CliRunner().invoke(main, ["rollback", folder, "--restore", f"{folder}/{done.folder}/"])
    assert "from step 10" in result.stdout
    assert seen(folder) == retrained[1]
    toy.assert_same_bits(train(folder), retrained[0])


def test_undoing_sets_aside_a_new_export_of_the_old_step(tmp_path, week):
    folder = copied(week, tmp_path)
    te.rollback(folder, "mon")
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    toy.estimator(folder).export_saved_model(f"{folder}/export/final", receiver)
    done = te.undo_rollback(folder)
    assert seen(folder) == week[2]["wed"]
    assert te.undo_rollback(folder, done.folder).step == 5
    assert seen(folder) == {**week[2]["mon"], "best": None}


def test_the_ends_of_the_last_spans_outlast_the_saves_of_later_ones(tmp_path):
    estimator = toy.estimator(tmp_path, keep_checkpoint_max=2, save_checkpoints_steps=1)
    for day in "4", "5", "10", "7":
        estimator.train(toy.batches, span=day)
    assert te.status(tmp_path).checkpoints == [10, 15, 19, 20]
    with pytest.raises(te.CheckpointError, match="step 5, where '4' ended, which has been pruned"):
        te.rollback(tmp_path, "4")
    with pytest.raises(te.ConfigError, match=r"both a step and a span.*ckpt-10 or model.ckpt-15"):
        te.rollback(tmp_path, "10")
    assert [te.rollback(tmp_path, to).step for to in ("model.ckpt-15", "5")] == [15, 10]


def test_leaving_a_server_no_export_draws_a_warning_from_both(tmp_path, week, caplog):
    folder = copied(week, tmp_path)
    registry = ModelRegistry(f"{folder}/export/final")
    te.rollback(folder, "mon")
    registry.refresh()
    assert "serv" not in caplog.text
    te.rollback(folder, 0)
    for _ in range(2):
        registry.refresh()
    assert f"No export is left in {folder}/export/final" in caplog.text
    assert caplog.text.count("is still served") == 1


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
