"""Each example learns."""

import importlib.util
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

import torchest as te
from torchest.cli.main import main
from torchest.examples import custom_loop, deepfm, gan

pytestmark = pytest.mark.processes

CONFIGS = Path(__file__).parents[2] / "configs"
CENSUS = os.environ.get("TORCHEST_CENSUS_DIR")


@pytest.fixture
def run(cluster, tmp_path):
    def run(name, *overrides, quiet=False):
        arguments = ["run", str(CONFIGS / f"{name}.yaml"), f"run.model_dir={tmp_path}/run"]
        running = cluster().spawn(name, lambda: main([*arguments, *overrides]))
        assert running.wait(170) == 0, running.stderr
        assert not quiet or "Warning" not in running.stderr
        return json.loads(running.stdout.splitlines()[-1])

    return run


def test_digits_on_parameter_servers(run):
    result = run("digits_ps")
    assert result["accuracy"] >= 0.95
    assert result["global_step"] == 1200


@pytest.mark.slow
@pytest.mark.skipif(not CENSUS, reason="TORCHEST_CENSUS_DIR does not name the census files")
def test_census_on_parameter_servers_is_as_accurate_as_tensorflows(run):
    servers = "strategy.type=parameter_server", "strategy.num_workers=2", "strategy.num_ps=2"
    result = run("census", f"estimator.params.data_dir={CENSUS}", *servers)
    assert result["accuracy"] >= 0.853
    assert result["auc"] >= 0.905


def test_deepfm_learns_what_a_linear_model_cannot(run, tmp_path):
    result = run("deepfm", quiet=True)
    ids, clicks = deepfm.synthetic_clicks(100_000, 500_000, seed=1)
    new_ids, new_clicks = deepfm.synthetic_clicks(20_000, 500_000, seed=0)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(ids)
    linear = LogisticRegression(solver="liblinear").fit(encoder.transform(ids), clicks)
    baseline = roc_auc_score(new_clicks, linear.decision_function(encoder.transform(new_ids)))
    assert result["auc"] > baseline + 0.05
    assert list(dict(te.list_variables(tmp_path / "run"))["table.weight"]) == [2_000_000, 9]


def test_the_gan_covers_the_whole_circle(run, tmp_path):
    result = run("gan")
    trained = te.Estimator(gan.model_fn, tmp_path / "run", params={"hidden": 64}, model=gan.model)
    noise = torch.randn(4000, gan.NOISE_DIM, generator=torch.Generator().manual_seed(7))
    x, y = np.array([row["point"] for row in trained.predict([{"noise": noise}])]).T
    distance = np.abs(np.hypot(x, y) - gan.RADIUS).mean()
    in_octants, _ = np.histogram(np.arctan2(y, x), bins=8, range=(-np.pi, np.pi))
    assert distance < 2 * gan.SCATTER
    assert result["distance_to_circle"] == pytest.approx(distance, abs=0.03)
    assert in_octants.min() > 4000 / 8 / 2


def test_the_custom_loop_learns_on_two_replicas_what_it_learns_on_one(cluster):
    running = cluster().spawn("loop", custom_loop.main)
    running.result()
    first, second = json.loads(running.stdout.partition(":")[2])
    assert first == second >= 0.95
    assert first == pytest.approx(custom_loop.train(300), abs=0.006)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_distilbert_judges_adjectives_that_it_was_not_tuned_on(run):
    result = run("sentiment")
    assert result["accuracy"] >= 0.9
    assert result["global_step"] == 30


def test_the_convnet_learns_on_two_replicas_what_it_learns_on_one(run, tmp_path):
    together = run("convnet", quiet=True)
    alone = run("convnet", "strategy.num_replicas=1", f"run.model_dir={tmp_path}/alone")
    assert together["accuracy"] >= 0.97
    assert together["loss"] == pytest.approx(alone["loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft")
def test_lora_agrees_in_one_process_on_two_replicas_and_on_two_shards(run, tmp_path):
    def adapters(kind, replicas):
        folder = tmp_path / f"{kind}-{replicas}"
        strategy = f"strategy.type={kind}", f"strategy.num_replicas={replicas}"
        loss = run("lora", *strategy, f"run.model_dir={folder}", "train.max_steps=5")["loss"]
        names = [name for name, _ in te.list_variables(folder) if "lora_" in name]
        return loss, {name: te.load_variable(folder, name) for name in names}

    alone = adapters("mirrored", 1)
    for kind in ("mirrored", "fully_sharded"):
        torch.testing.assert_close(adapters(kind, 2), alone, rtol=0, atol=2e-4)
