"""Small models to export, and rows for them."""

import numpy as np
import torch

import torchest as te
from tests.support import toy

fc = te.feature_column
TOY_RECEIVER = te.export.build_raw_serving_input_receiver_fn({"x": toy.X[:1]})

_city = fc.categorical_column_with_vocabulary_list("city", ["Oslo", "Lima", "Köln"])
_tags = fc.categorical_column_with_hash_bucket("tags", 11)
_age = fc.numeric_column("age", default_value=30.0, normalizer_fn=torch.log1p)
WIDE = [_city, fc.crossed_column([_city, "tags", fc.bucketized_column(_age, [3.0, 3.5])], 17)]
DEEP = [
    _age,
    fc.embedding_column(_tags, 3),
    fc.embedding_column(_city, 3),
    fc.indicator_column(_city),
]


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "age": rng.uniform(10, 60, rows).astype(np.float32),
        "city": rng.choice(["Oslo", "Lima", "Köln", "nowhere"], rows).tolist(),
        "tags": [rng.choice(list("abcdef"), n).tolist() for n in rng.integers(0, 5, rows)],
    }


def classifier(folder):
    estimator = te.DNNLinearCombinedClassifier(
        model_dir=folder,
        config=te.RunConfig(random_seed=0),
        linear_feature_columns=WIDE,
        dnn_feature_columns=DEEP,
        dnn_hidden_units=[5],
        n_classes=3,
        label_vocabulary=["low", "mid", "high"],
    )
    features = people(30)
    labels = [("low", "mid", "high")[len(tags) % 3] for tags in features["tags"]]
    return estimator.train(lambda: [(features, labels)] * 10)


def predicted(estimator, features):
    (batch,) = estimator.predict(lambda: [features], yield_single_examples=False)
    return batch


def assert_same_predictions(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-6)
            assert np.shape(found[name]) == value.shape
        else:
            assert np.asarray(found[name]).tolist() == value.tolist()
