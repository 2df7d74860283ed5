"""train_and_evaluate where the trainers evaluate."""

import numpy as np
import pytest
import torch

import torchest as te
from tests.estimator import test_tensorflow_flow as flow
from tests.support import toy
from tests.support.reference import each_case


class Heard(te.Hook):
    def __init__(self):
        self.steps = []

    def after_evaluate(self, run, metrics):
        self.steps.append(metrics["global_step"])


def receiver():
    return te.export.build_raw_serving_input_receiver_fn({"x": flow.X})


@each_case("estimator_flow", "train_and_evaluate")
def test_the_flow_is_tensorflows(case, tmp_path):
    expected = case["expect"]
    estimator = flow.build(tmp_path, case["params"], **case["config"])
    exporters = [
        getattr(te, one["class"])(one["name"], receiver(), **one.get("kwargs", {}))
        for one in case["exporters"]
    ]
    for _ in range(case["runs"]):
        metrics, exports = te.train_and_evaluate(
            estimator,
            te.TrainSpec(flow.data(case["repeat"]), case["max_steps"]),
            te.EvalSpec(
                flow.data(1), exporters=exporters, **{"throttle_secs": 600, **case["eval_spec"]}
            ),
        )
    steps = [step for step, _ in expected["eval_events"]["loss"]]
    weights = {s: float(te.load_variable(tmp_path / f"model.ckpt-{s}", "w")) for s in steps}
    losses = [[step, flow.mean_over_rows(weights[step])] for step in steps]
    folder = tmp_path / estimator.eval_dir(case["eval_spec"].get("name"))
    flow.assert_events(folder, {"loss": losses, "mean_x": expected["eval_events"]["mean_x"]})
    flow.assert_events(tmp_path, expected["train_events"])
    # Unlike in TensorFlow, a job that is done already returns its result again.
    assert metrics == pytest.approx(
        {"loss": losses[-1][1], "mean_x": 3, "global_step": steps[-1]}, rel=1e-5
    )
    for exporter, returned in zip(exporters, exports, strict=True):
        # And the final checkpoint is exported however training ended.
        wanted = expected["exported_steps"][exporter.name] or steps[-1:]
        paths = sorted(
            path for path in (tmp_path / "export" / exporter.name).iterdir() if path.is_dir()
        )
        found = [te.export.load(path)({"x": np.ones(1, "f")})["y"][0] for path in paths]
        assert found == pytest.approx([weights[step] for step in wanted])
        assert returned == (str(paths[-1]) if wanted[-1] == steps[-1] else None)


@each_case("estimator_flow", "spec")
def test_specs_check_their_arguments_as_tensorflows_do(case):
    class Named(te.Exporter):
        name = None

        def __init__(self, name):
            self.name = name

        def export(self, *arguments):
            raise AssertionError

    arguments = {"input_fn": toy.batches, **case["kwargs"]}
    if "exporters" in arguments:
        arguments["exporters"] = list(map(Named, arguments["exporters"]))
    if "error" in case:
        with pytest.raises(flow.ERRORS[case["error"]]):
            getattr(te, case["spec"])(**arguments)
        return
    spec = getattr(te, case["spec"])(**arguments)
    # EvalSpec defaults to the whole input, no delay and no throttle.
    ours = {"steps": None, "start_delay_secs": 0, "throttle_secs": 0}
    for name, wanted in case["expect"].items():
        found = getattr(spec, name)
        found = [one.name for one in found] if isinstance(found, tuple) else found
        assert found == ours.get(name, wanted)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.processes)])
def test_every_checkpoint_is_evaluated_without_rebuilding_or_restarting_anything(
    tmp_path, replicas
):
    calls, heard = [], Heard()

    def counted(name, make):
        return lambda: calls.append(name) or make()

    model = counted("model", lambda: toy.net(dropout=0.5))
    estimator = toy.estimator(tmp_path / "a", replicas, model=model, save_checkpoints_steps=5)
    train = te.TrainSpec(counted("train", toy.endless), 20, [heard])
    te.train_and_evaluate(estimator, train, te.EvalSpec(counted("eval", toy.batches)))
    assert heard.steps == [step for step, _ in toy.curves(estimator.eval_dir())["loss"]]
    assert heard.steps == [5, 10, 15, 20]
    assert sorted(calls) == ["eval", "model", "train"]
    undisturbed = toy.estimator(tmp_path / "b", replicas, model=model).train(toy.endless, steps=20)
    toy.assert_same_bits(toy.weights(estimator), toy.weights(undisturbed))


@pytest.mark.parametrize("limits", [{"max_steps": 10, "epochs": None}, {"epochs": 2}])
@pytest.mark.parametrize("crash_at", [5, 10])
def test_a_crash_between_a_save_and_its_evaluation_loses_nothing(tmp_path, limits, crash_at):
    class CrashBefore(te.Hook):
        def begin(self, run):
            if run.global_step == crash_at:
                raise toy.Crash

    def run(hooks):
        estimator = toy.estimator(tmp_path, save_checkpoints_steps=5)
        exporter = te.LatestExporter(
            "all", te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
        )
        specs = (
            te.TrainSpec(toy.batches, **limits),
            te.EvalSpec(toy.batches, None, None, hooks, exporter),
        )
        return te.train_and_evaluate(estimator, *specs)

    with pytest.raises(toy.Crash):
        run([CrashBefore()])
    assert run([])[0]["global_step"] == 10
    assert [step for step, _ in toy.curves(tmp_path / "eval")["loss"]] == [5, 10]
    assert len(list((tmp_path / "export" / "all").iterdir())) == 2


def test_reduce_on_plateau_follows_the_evaluations_and_survives_a_crash(tmp_path):
    def final_rate(folder, hooks=()):
        rates = []

        def scheduler(optimizer):  # no loss is ever good enough
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 1e9, "abs")

        last = toy.At(
            20, lambda run: rates.append(run.optimizers["optimizer"].param_groups[0]["lr"])
        )
        estimator = toy.estimator(folder, lr_scheduler=scheduler, save_checkpoints_steps=5)
        te.train_and_evaluate(
            estimator, te.TrainSpec(toy.endless, 20, [*hooks, last]), te.EvalSpec(toy.batches)
        )
        return rates

    with pytest.raises(toy.Crash):
        final_rate(tmp_path / "a", [toy.At(12, toy.crash)])
    assert final_rate(tmp_path / "a") == final_rate(tmp_path / "b") == [0.025]


def test_without_checkpoints_the_end_is_still_evaluated(tmp_path):
    estimator = toy.estimator(tmp_path, save_checkpoints_secs=None)
    metrics, _ = te.train_and_evaluate(
        estimator, te.TrainSpec(toy.batches), te.EvalSpec(toy.batches)
    )
    assert (metrics["global_step"], estimator.latest_checkpoint()) == (5, None)
