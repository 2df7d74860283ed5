"""Whatever a released version stored, every later one must open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import torchest as te
from tests.compatibility import model
from torchest.cli.job import Job

RELEASES = sorted(Path(__file__).parent.glob("v*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    """A release's job, on a copy of its model_dir, and the answers that the release gave."""
    shutil.copytree(request.param / "run", tmp_path / "run")
    monkeypatch.setenv("MODEL_DIR", str(tmp_path / "run"))
    job = Job(str(request.param / "job.yaml"), ["strategy={type: one_device, device: cpu}"])
    return job, json.loads((request.param / "answers.json").read_text())


def predictions(estimator):
    return [row["y"] for row in estimator.predict([model.FEATURES])]


def test_its_checkpoint_result_and_export_give_its_answers(stored):
    job, answers = stored
    assert predictions(job.estimator) == pytest.approx(answers["predictions"])
    metrics, (export,) = te.train_and_evaluate(job.estimator, job.train_spec, job.eval_spec)
    assert metrics == answers["metrics"]
    assert not list(Path(job.estimator.model_dir).glob("eval/*"))  # remembered, and not redone
    np.testing.assert_allclose(
        te.export.load(export)(model.FEATURES)["y"], answers["predictions"], atol=1e-6
    )


def test_its_training_goes_on_with_the_same_batches_optimizer_and_schedule(stored):
    job, answers = stored
    job.estimator.train(model.input_fn, max_steps=9, epochs=None, resume_input=True)
    assert predictions(job.estimator) == pytest.approx(answers["predictions at step 9"], abs=1e-6)
