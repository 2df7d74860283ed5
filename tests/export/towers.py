"""Two towers. `write(folder)` made `formats/version_3_signatures`, which may not change."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchest as te

fc = te.feature_column
FEATURES = {"user": ["a", "b", "c"], "item": [7, 2**40, 7]}
HISTORY = {"steps": torch.tensor([[[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]]])}


class Towers(nn.Module):
    def __init__(self, params):
        super().__init__()
        user = fc.categorical_column_with_hash_bucket("user", params["users"])
        item = fc.categorical_column_with_dynamic_ids("item", torch.int64)
        self.user = fc.DenseFeatures([fc.embedding_column(user, 2)], sparse=False)
        self.item = fc.DenseFeatures([fc.embedding_column(item, 2)])
        self.history = nn.GRU(2, 2, batch_first=True)
        self.register_buffer("scale", torch.tensor([2.0, 3.0]), persistent=False)


def model_fn(features, mode, model):
    user = model.user(features) * model.scale
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"user": user})
    return te.EstimatorSpec(mode, loss=(user * model.item(features)).mean())


def item_vector(features, model):
    return {"item": model.item(features)}


def score(features, model):
    return (model.user(features) * model.scale * model.item(features)).sum(1)


def history(features, model):
    return model.history(features["steps"])[1][0]


def history_receiver():
    return te.export.build_raw_serving_input_receiver_fn(HISTORY, dynamic_axes={"steps": 1})()


def batches():
    return [FEATURES] * 2


def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1)


SIGNATURES = {
    "item": te.export.EntryPoint(item_vector),
    "score": te.export.EntryPoint(score),
    "history": te.export.EntryPoint(history, history_receiver),
}


def estimator(folder, users=10):
    params = {"users": users}
    return te.Estimator(model_fn, folder, params=params, model=Towers, optimizer=optimizer)


@torch.no_grad()
def answers(model):
    """What each signature should give, from the model itself."""
    return {
        "serving_default": {"user": (model.user(FEATURES) * model.scale).tolist()},
        "item": {"item": model.item(FEATURES).tolist()},
        "score": {"output": score(FEATURES, model).tolist()},
        "history": {"output": history(HISTORY, model).tolist()},
    }


def write(folder):
    with tempfile.TemporaryDirectory() as scratch:
        trained = estimator(scratch).train(batches)
        Path(scratch, "answers.json").write_text(json.dumps(answers(trained.load_model())))
        assets = {"answers.json": f"{scratch}/answers.json"}
        path = trained.export_saved_model(f"{scratch}/e", None, assets, signatures=SIGNATURES)
        shutil.copytree(path, folder)
