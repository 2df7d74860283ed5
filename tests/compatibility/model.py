"""The model of the stored jobs. It must not change."""

import torch
from torch import nn

import torchest as te

ROWS = torch.arange(10)
FEATURES = {"id": ROWS % 5, "x": torch.stack([ROWS / 10, (ROWS % 3) / 2], 1)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dense = te.distribute.Embedding(5, 1), nn.Linear(2, 1)

    def forward(self, features):
        return (self.table(features["id"]) + self.dense(features["x"]))[:, 0]


def model_fn(features, labels, mode, model):
    y = model(features)
    loss = None if labels is None else (y - labels).square().mean()
    return te.EstimatorSpec(mode, {"y": y}, loss)


def input_fn(params):
    rows = te.data.Dataset.from_tensor_slices((FEATURES, ROWS / 5))
    return rows.shuffle().batch(params["batch_size"])


receiver = te.export.build_raw_serving_input_receiver_fn(FEATURES)
