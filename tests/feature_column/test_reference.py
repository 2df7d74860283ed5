import numpy as np
import pytest
import torch

from tests.feature_column import reference
from torchest import feature_column as fc
from torchest.core.errors import ConfigError, TorchestError
from torchest.data.features import FixedLenFeature, VarLenFeature
from torchest.feature_column.hashing import fingerprints
from torchest.feature_column.raw import RawBatch

CASES = {case["id"]: case for case in reference.load("feature_columns.json")["cases"]}

# Each has a test of its own below.
DIFFERENCES = {
    "weighted_dense_zero_weight": "TensorFlow drops a zero weight and moves the rest to other ids",
    "construct_embedding_bad_combiner": "TensorFlow refuses the combiner only on the first batch",
}


def ids_of(column, features):
    ids, present, weights = column.ids(RawBatch(features))
    found = {"name": column.name, "num_buckets": column.num_buckets}
    for name, values in ("ids", ids), ("weights", weights):
        if values is not None:
            found[name] = [row[kept].tolist() for row, kept in zip(values, present, strict=True)]
    return found


def dense_of(columns, features):
    layer, parts = fc.DenseFeatures(columns), {}
    output = layer(features, parts).detach()
    encoded = layer(fc.FeatureEncoder(dense=columns)(features))
    torch.testing.assert_close(encoded, output, rtol=0, atol=0, equal_nan=True)
    assert output.shape[1] == layer.out_features
    return {"names": [c.name for c in columns], "order": [c.name for c in parts], "output": output}


def answer(case, folder):
    kind, features = case["kind"], reference.features(case.get("features", {}))
    if kind == "fingerprint64":
        return {"hex": [f"{h:016x}" for h in fingerprints(np.array(case["strings"], object))]}
    if "column" in case:
        column = reference.column(case["column"], folder)
        return ids_of(column, features) if kind == "ids" else {"name": column.name}
    columns = [reference.column(column, folder) for column in case["columns"]]
    if kind == "dense":
        return dense_of(columns, features)
    if kind == "parse_spec":
        return fc.make_parse_example_spec(columns)
    make_spec = getattr(fc, kind.replace("parse_spec", "parse_example_spec"))
    return make_spec(columns, case["label_key"], **case["kwargs"])


def check_spec(found, expected):
    assert found.keys() == expected.keys()
    for key, spec in expected.items():
        if spec["type"] == "VarLen":
            assert found[key] == VarLenFeature(spec["dtype"])
            continue
        wanted = FixedLenFeature(spec["shape"], spec["dtype"], spec["default_value"])
        assert (found[key].shape, found[key].dtype) == (wanted.shape, wanted.dtype)
        assert np.all(np.array(found[key].default_value) == np.array(wanted.default_value))


@pytest.mark.parametrize("name", [name for name in CASES if name not in DIFFERENCES])
def test_columns_give_tensorflows_answer(name, tmp_path):
    case = CASES[name]
    if "error" in case:
        with pytest.raises(TypeError if case["error"] == "TypeError" else ValueError) as caught:
            answer(case, tmp_path)
        assert isinstance(caught.value, TorchestError)
        return
    found, expected = answer(case, tmp_path), dict(case["expect"])
    if case["kind"].endswith("parse_spec"):
        check_spec(found, expected)
        return
    if "output" in expected:
        output = torch.from_numpy(np.array(expected.pop("output"), object).astype(np.float32))
        torch.testing.assert_close(found.pop("output"), output, equal_nan=True)
    assert found == expected


def test_a_zero_weight_stays_with_its_own_id(tmp_path):
    found = answer(CASES["weighted_dense_zero_weight"], tmp_path)
    assert (found["ids"], found["weights"]) == ([[0, 2]], [[0.0, 2.0]])


def test_an_unknown_combiner_is_refused_at_once(tmp_path):
    with pytest.raises(ConfigError, match="combiner cannot be 'max'"):
        answer(CASES["construct_embedding_bad_combiner"], tmp_path)
