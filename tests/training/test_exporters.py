import math
import shutil

import pytest

import torchest as te
from tests.export.models import TOY_RECEIVER
from tests.support import toy
from tests.support.reference import each_case
from torchest.export import export_dir
from torchest.training import exporters


@pytest.fixture(scope="module")
def estimator(tmp_path_factory):
    return toy.estimator(tmp_path_factory.mktemp("toy"), save_checkpoints_steps=1).train(
        toy.batches
    )


@pytest.fixture
def offer(estimator, tmp_path):
    def call(exporter, step, final=False, **metrics):
        checkpoint = f"{estimator.model_dir}/model.ckpt-{step}"
        return exporter.export(estimator, str(tmp_path), checkpoint, metrics, final)

    return call


def steps_in(base):
    return [te.export.load(path).global_step for path in export_dir.list_exports(base)]


def best(**options):
    return te.BestExporter("best", TOY_RECEIVER, metric="auc", mode="max", **options)


@each_case("estimator_flow", "exporter")
def test_constructors_refuse_what_tensorflows_do(case):
    assert case["error"] == "ValueError"
    with pytest.raises(ValueError, match=next(iter(case["kwargs"]))):
        getattr(te, case["exporter"])("name", TOY_RECEIVER, **case["kwargs"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "../up"}, "name of a folder"),
        ({"metric": "auc"}, "needs a mode"),
        ({"mode": "maximum"}, "Did you mean 'max'"),
        ({"metric": "loss", "compare_fn": max}, "Give only one"),
    ],
)
def test_a_mistake_is_refused_at_once(arguments, message):
    with pytest.raises(te.ConfigError, match=message):
        te.BestExporter(**arguments)


def test_the_latest_are_kept_and_a_checkpoint_is_exported_once(offer, tmp_path):
    (tmp_path / ".draft-dead").mkdir()
    (tmp_path / "17").mkdir()
    latest = te.LatestExporter("a", TOY_RECEIVER, exports_to_keep=2)
    paths = [offer(latest, step) for step in (1, 2, 3)]
    assert offer(latest, 3, final=True) == paths[2]
    assert sorted(map(str, tmp_path.iterdir())) == paths[1:]
    assert steps_in(tmp_path) == [2, 3]


def test_the_final_exporter_waits_for_the_end(offer, tmp_path):
    final = te.FinalExporter("a", TOY_RECEIVER)
    assert offer(final, 4) is None
    assert offer(final, 4, final=True) == offer(final, 4, final=True)
    assert steps_in(tmp_path) == [4]


def test_the_first_result_is_exported_and_a_restart_remembers_the_best(offer, tmp_path):
    assert offer(best(), 1, auc=math.nan) is None
    first = offer(best(), 2, auc=0.9)
    assert offer(best(), 3, auc=0.8) is None
    assert offer(best(), 4, auc=0.9) is None
    assert offer(best(), 2, auc=0.9, final=True) == first
    offer(best(), 5, auc=0.95)
    assert steps_in(tmp_path) == [2, 5]
    with pytest.raises(te.ConfigError, match=r"'auc', which evaluation lacks. Choose from: loss"):
        offer(best(), 5, loss=1.0)


def test_compare_fn_gets_the_best_result_and_the_current_one(offer, tmp_path):
    def exporter():
        return te.BestExporter(
            "a", TOY_RECEIVER, compare_fn=lambda old, new: new["f"] > 2 * old["f"]
        )

    for step, score in enumerate((1, 2, 3, 5), 1):
        offer(exporter(), step, f=score)
    assert steps_in(tmp_path) == [1, 3]


@pytest.mark.parametrize("offered_again", [False, True])
@pytest.mark.parametrize("point", ["export", "prune", "record"])
def test_a_crash_neither_loses_the_best_nor_exports_it_twice(
    offer, tmp_path, monkeypatch, point, offered_again
):
    offer(best(), 1, auc=0.7)
    write = exporters._write_best

    def crash(*_, **__):
        raise toy.Crash

    def crash_after_the_export(base, best, pending=None):
        (write if pending else crash)(base, best, pending)

    with monkeypatch.context() as patch:
        patch.setattr(
            *{
                "export": (te.Estimator, "export_saved_model", crash),
                "prune": (export_dir, "prune", crash),
                "record": (exporters, "_write_best", crash_after_the_export),
            }[point]
        )
        with pytest.raises(toy.Crash):
            offer(best(), 2, auc=0.9)
    if offered_again:
        assert offer(best(), 2, auc=0.9) == export_dir.list_exports(tmp_path)[-1]
    assert offer(best(), 3, auc=0.8) is None
    assert steps_in(tmp_path) == [1, 2]


def test_a_winner_whose_checkpoint_is_gone_does_not_block_the_next(estimator, tmp_path):
    gone = shutil.copytree(estimator.latest_checkpoint(), tmp_path / "model.ckpt-5")
    base = str(tmp_path / "best")
    with pytest.raises(te.ConfigError, match="no such file"):
        best(assets_extra={"a": "missing"}).export(estimator, base, str(gone), {"auc": 0.9}, False)
    shutil.rmtree(gone)
    without_it = toy.estimator(tmp_path / "other")
    best().export(without_it, base, f"{estimator.model_dir}/model.ckpt-3", {"auc": 0.8}, False)
    assert steps_in(base) == [3]
