"""One model_dir over many days: nothing stored is used unless it still belongs to the job."""

import math
import shutil

import pytest
import torch
from torch import nn

import torchest as te
from tests.support import toy

RECEIVER = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})


def wrong_labels():
    return te.data.Dataset.from_tensor_slices(({"x": toy.X}, (toy.Y + 1) % 3)).batch(5)


def scored(scores):
    """A model_fn whose metric `score` is `scores[step]`."""

    def model_fn(features, labels, mode, model, global_step):
        spec = toy.model_fn(features, labels, mode, model)
        if mode == te.ModeKeys.EVAL:
            spec.eval_metric_ops = {"score": te.metrics.mean(torch.tensor([scores[global_step]]))}
        return spec

    return model_fn


def run(estimator, max_steps, eval_input=toy.batches, hooks=(), **eval_spec):
    train_spec = te.TrainSpec(toy.endless, max_steps, hooks)
    return te.train_and_evaluate(estimator, train_spec, te.EvalSpec(eval_input, **eval_spec))


def step_of(estimator):
    return int(estimator.get_variable_value("global_step"))


def test_a_finished_job_reports_the_input_that_it_is_given_now(tmp_path):
    estimator = toy.estimator(tmp_path)
    first, _ = run(estimator, 30)
    other, _ = run(estimator, 30, wrong_labels)
    assert other == estimator.evaluate(wrong_labels)
    assert other["accuracy"] < 0.3 < 0.7 < first["accuracy"]


def test_a_finished_job_is_not_the_result_of_another_model(tmp_path):
    run(toy.estimator(tmp_path), 3)
    other = toy.estimator(tmp_path, model=lambda: nn.Linear(4, 3))
    with pytest.raises(te.CheckpointError, match="does not fit"):
        run(other, 3)
    with pytest.raises(te.CheckpointError, match="does not fit"):
        other.train(toy.endless, max_steps=3)


def test_each_day_has_its_own_patience_and_a_repeat_says_why_it_trains_nothing(tmp_path, caplog):
    def day(number):
        estimator = toy.estimator(tmp_path, model_fn=scored([1.0] * 99), save_checkpoints_steps=1)
        rows = te.data.Dataset.from_tensor_slices(({"x": toy.X + number}, toy.Y)).batch(2)
        hooks = [te.stop_if_no_increase_hook(estimator, "score", 2)]
        te.train_and_evaluate(estimator, te.TrainSpec(rows, hooks=hooks), te.EvalSpec(toy.batches))
        return step_of(estimator)

    assert [day(1), day(2), day(3)] == [3, 6, 9]
    assert caplog.text == ""
    assert day(3) == 9
    assert "Nothing was trained, because" in caplog.text


def write_day(folder, name, shift):
    lines = [f"{10 + number + shift},{number % 3}" for number in range(12)]
    (folder / name).write_text("\n".join(["id,y", *lines]) + "\n")
    return lambda: te.data.Dataset.from_csv(folder / name, label="y").batch(2)


def remembering(seen):
    def model_fn(features, labels, mode, model):
        if mode == te.ModeKeys.TRAIN:
            seen.extend(features["id"].tolist())
        return toy.model_fn({"x": features["id"][:, None].expand(-1, 4) / 99}, labels, mode, model)

    return model_fn


def test_the_next_day_s_file_is_not_entered_at_the_crashed_day_s_place(tmp_path):
    monday, tuesday = write_day(tmp_path, "mon.csv", 0), write_day(tmp_path, "tue.csv", 20)
    seen = []
    estimator = toy.estimator(
        tmp_path / "job", model_fn=remembering(seen), save_checkpoints_steps=1
    )
    with pytest.raises(toy.Crash):
        estimator.train(monday, [toy.At(4, toy.crash)])
    seen.clear()
    with pytest.raises(te.InputError, match="resume_input=False"):
        estimator.train(tuesday)
    estimator.train(tuesday, resume_input=False)
    assert seen == list(range(30, 42))


def test_the_next_day_is_trained_on_after_a_crash_in_the_last_evaluation(tmp_path):
    monday, tuesday = write_day(tmp_path, "mon.csv", 0), write_day(tmp_path, "tue.csv", 20)
    seen = []
    estimator = toy.estimator(tmp_path / "job", model_fn=remembering(seen))
    failing = te.EvalSpec(monday, hooks=[toy.At(6, toy.crash)])
    with pytest.raises(toy.Crash):
        te.train_and_evaluate(estimator, te.TrainSpec(monday), failing)
    te.train_and_evaluate(estimator, te.TrainSpec(tuesday), te.EvalSpec(monday))
    assert seen == [*range(10, 22), *range(30, 42)]


def test_the_epochs_that_were_left_are_not_spent_on_other_data_without_a_word(tmp_path, caplog):
    monday, tuesday = write_day(tmp_path, "mon.csv", 0), write_day(tmp_path, "tue.csv", 20)
    estimator = toy.estimator(tmp_path / "job", model_fn=remembering([]), save_checkpoints_epochs=1)
    with pytest.raises(toy.Crash):
        estimator.train(monday, [toy.At(7, toy.crash)], epochs=3)
    estimator.train(tuesday, epochs=3)
    assert "interrupted after 1 epoch(s) of other data" in caplog.text


def test_after_a_rollback_later_results_and_exports_no_longer_count(tmp_path, caplog):
    def job(scores):
        estimator = toy.estimator(tmp_path, model_fn=scored(scores), save_checkpoints_steps=1)
        best = te.BestExporter("best", RECEIVER, metric="score", mode="max")
        run(estimator, len(scores) - 1, exporters=best, best_metric="score", best_mode="max")
        exported = te.export.load(tmp_path / "export/best")
        return exported.global_step, estimator.evaluate(toy.batches, checkpoint_path="best")

    assert job([0, 1, 2, 9, 3])[0] == 3
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-2"\n')
    exported, best = job([0, 1, 2, 1, 4, 3])
    assert exported == best["global_step"] == 4
    assert "no longer counts" in caplog.text
    assert len(list(tmp_path.glob("abandoned/*/model.ckpt-*/manifest.json"))) == 2


def test_a_missing_newest_checkpoint_leaves_the_intact_ones(tmp_path, caplog):
    estimator = toy.estimator(tmp_path, save_checkpoints_steps=2).train(toy.endless, max_steps=4)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-9"\n')
    assert step_of(estimator.train(toy.endless, steps=1)) == 5
    assert "model.ckpt-9" in caplog.text


@pytest.mark.parametrize("keeps_the_list", [True, False])
def test_a_folder_with_no_intact_checkpoint_is_not_trained_from_scratch(tmp_path, keeps_the_list):
    estimator = toy.estimator(tmp_path, keep_checkpoint_max=1).train(toy.endless, max_steps=4)
    (tmp_path / "model.ckpt-4/manifest.json").unlink()
    if not keeps_the_list:
        (tmp_path / "checkpoint").unlink()
    with pytest.raises(te.CheckpointError, match="is intact"):
        estimator.train(toy.endless, max_steps=8)
    assert list(tmp_path.glob("model.ckpt-4/*.safetensors"))


def test_a_lost_export_is_made_again_in_a_folder_that_has_moved(tmp_path):
    def job(folder):
        scores = scored([0, 5, 1, 2])
        estimator = toy.estimator(folder, model_fn=scores, save_checkpoints_steps=1)
        run(estimator, 3, exporters=te.BestExporter("best", RECEIVER, metric="score", mode="max"))
        return te.export.load(folder / "export/best")

    shutil.rmtree(job(tmp_path / "here").path)
    (tmp_path / "here").rename(tmp_path / "there")
    assert job(tmp_path / "there").global_step == 1


def test_tensorboard_shows_each_step_once_after_the_first_resume(tmp_path):
    estimator = toy.estimator(tmp_path, save_checkpoints_steps=5, save_summary_steps=1)
    with pytest.raises(toy.Crash):
        estimator.train(toy.endless, [toy.At(9, toy.crash)], max_steps=10)
    estimator.train(toy.endless, max_steps=10)
    assert toy.steps_in_tensorboard(tmp_path, "loss") == list(range(1, 11))


def test_an_empty_evaluation_has_no_loss_and_is_never_the_best(tmp_path, caplog):
    estimator, best = toy.estimator(tmp_path), te.BestExporter("best", RECEIVER)
    result, exports = run(estimator, 1, [], exporters=best, best_metric="loss")
    assert math.isnan(result["loss"])
    assert exports == [None]
    assert "empty" in caplog.text
    with pytest.raises(te.CheckpointError, match="no best checkpoint"):
        estimator.load_model("best")
    _, (export,) = run(estimator, 2, exporters=best, best_metric="loss")
    assert te.export.load(export).global_step == 2


SCORES = [0, 1, math.nan, 7, 7, 2, math.inf, 3, 4, 1, 0]


def job_with_a_best(folder, **settings):
    settings = {"save_checkpoints_steps": 1, "keep_checkpoint_max": 2, **settings}
    return toy.estimator(folder, model_fn=scored(SCORES), **settings)


def test_the_best_checkpoint_outlives_pruning_and_restarts_and_has_a_name(tmp_path):
    estimator, best = job_with_a_best(tmp_path), {"best_metric": "score", "best_mode": "max"}
    with pytest.raises(toy.Crash):
        run(estimator, 8, hooks=[toy.At(6, toy.crash)], **best)
    run(job_with_a_best(tmp_path), 8, **best)
    estimator.train(toy.endless, max_steps=10)  # which knows nothing of best_metric

    assert toy.saved_steps(tmp_path) == [3, 9, 10]
    wanted = estimator.load_model(tmp_path / "model.ckpt-3")
    toy.assert_same_bits(estimator.load_model("best").state_dict(), wanted.state_dict())
    (predicted,) = estimator.predict([{"x": toy.X[:1]}], checkpoint_path="best")
    assert predicted["logits"].tolist() == wanted(toy.X[:1])[0].tolist()
    export = estimator.export_saved_model(tmp_path / "out", RECEIVER, checkpoint_path="best")
    assert te.export.load(export).global_step == 3
    warm = toy.estimator(tmp_path / "warm", warm_start_from=tmp_path / "best")
    toy.assert_same_bits(toy.weights(warm), wanted.state_dict())


@pytest.mark.processes
def test_an_evaluator_task_keeps_the_best_checkpoint(tmp_path, cluster):
    def task():
        spec = {"best_metric": "score", "best_mode": "max", "every_checkpoint": True}
        run(job_with_a_best(tmp_path / "job"), 10, **spec)

    cluster(chief=1, evaluator=1).run(task)
    found = job_with_a_best(tmp_path / "job").evaluate(toy.batches, checkpoint_path="best")
    assert found["global_step"] == 3


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"best_metric": "accuracy"}, "needs a best_mode"),
        ({"best_mode": "max"}, "needs a best_metric"),
        ({"best_metric": "acuracy", "best_mode": "max"}, "Did you mean 'accuracy'"),
    ],
)
def test_a_best_metric_that_cannot_rank_is_refused(tmp_path, spec, words):
    with pytest.raises(te.ConfigError, match=words):
        run(toy.estimator(tmp_path), 1, **spec)
