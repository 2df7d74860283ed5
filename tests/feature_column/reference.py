"""Builds the columns and the features that the recorded TensorFlow answers describe."""

import json
from pathlib import Path

import numpy as np
import torch

from torchest import feature_column as fc

NORMALIZERS = {"(x-1)/2": lambda x: (x - 1) / 2}


def load(name):
    return json.loads((Path(__file__).parents[1] / "reference" / name).read_text("utf-8"))


def column(described, folder=None):
    def argument(name, value):
        if name == "normalizer_fn":
            return NORMALIZERS[value]
        if name == "vocabulary_file":
            (folder / "words.txt").write_bytes(value["text"].encode())
            return folder / "words.txt"
        if name == "keys":
            return [argument("key", key) for key in value]
        return column(value, folder) if isinstance(value, dict) else value

    arguments = {name: argument(name, v) for name, v in described.items() if name != "fn"}
    return getattr(fc, described["fn"])(**arguments)


def feature(described):
    if "rows" in described:
        return described["rows"]
    if described["dtype"] == "string":
        return np.array(described["dense"], object)
    return torch.from_numpy(np.array(described["dense"], object).astype(described["dtype"]))


def features(described):
    return {key: feature(value) for key, value in described.items()}
