"""A checkpoint of format version 4, which two shards wrote, with shared files and averages."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import torchest as te

STORED = Path(__file__).parent / "formats" / "version_4"


def job(folder, **settings):
    def model():
        base = nn.Parameter(torch.arange(2**16).float() % 3, requires_grad=False)
        return nn.ParameterDict({"base": base, "weights": torch.zeros(3)})

    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, loss=(model["weights"] * model["base"][:3]).sum())

    config = te.RunConfig(random_seed=0, ema_decay=0.5, keep_checkpoint_max=1, **settings)
    return te.Estimator(
        model_fn,
        folder,
        config,
        model=model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1),
    )


def test_it_opens_whole_and_trains_on(tmp_path):
    assert json.loads((STORED / "model.ckpt-2/manifest.json").read_text())["version"] == 4
    estimator = job(shutil.copytree(STORED, tmp_path / "job"))
    assert estimator.load_model()["weights"].tolist() == pytest.approx([0, -1.25, -2.5])
    estimator.train(te.data.Dataset.range(8).batch(2), max_steps=3)
    assert estimator.load_model()["weights"].tolist() == pytest.approx([0, -2.125, -4.25])
    assert estimator.load_model()["base"].sum() == 2**16 - 1
