"""The model in `formats`, which holds an export of each version. Neither may change.

`write(folder)` made each, under the release that introduced its version.
"""

import json
from pathlib import Path

import torch

import torchest as te

fc = te.feature_column
FEATURES = {"a": [0, 2], "b": [4, 1], "x": [1.0, 9.0], "zip": [75001, 69001]}
BATCHES = [(FEATURES, [0, 1])]


def estimator(folder, sizes=(3, 5)):
    a, b = map(fc.categorical_column_with_identity, "ab", sizes)
    x = fc.numeric_column("x", normalizer_fn=torch.log1p)
    config = te.RunConfig(random_seed=0, keep_checkpoint_max=1, save_summary_steps=0)
    return te.LinearClassifier([a, b, x, fc.crossed_column([a, "zip"], 7)], folder, config=config)


def write(folder):
    trained = estimator(f"{folder}/run").train(BATCHES, epochs=2)
    trained.export_saved_model(f"{folder}/export")
    logits = [row["logits"].tolist() for row in trained.predict(BATCHES)]
    Path(folder, "logits.json").write_text(json.dumps(logits))
