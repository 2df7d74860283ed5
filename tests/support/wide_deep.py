"""A wide & deep regression on a whole cluster, and what it must leave behind."""

import numpy as np

import torchest as te
from tests.support import toy

MAX_STEPS = 10
DATA = np.linspace(0, 2, 20, dtype=np.float32).reshape(10, 2)
TRAINING = {
    "mirrored": te.distribute.MirroredStrategy,
    "servers": te.distribute.ParameterServerStrategy,
}
EVALUATING = {"none": lambda: None, **TRAINING, "mirrored": lambda: toy.mirrored(2)}


def columns():
    return [te.feature_column.numeric_column("x", shape=(2,))]


def estimator(folder, training=None, evaluating="none", remote_cluster=None):
    strategies = training and TRAINING[training](), EVALUATING[evaluating]()
    return te.DNNLinearCombinedRegressor(
        model_dir=folder,
        linear_feature_columns=columns(),
        dnn_feature_columns=columns(),
        dnn_hidden_units=(2, 2),
        label_dimension=2,
        config=te.RunConfig(
            experimental_distribute=te.DistributeConfig(*strategies, remote_cluster)
        ),
    )


def run(folder, *arguments):
    rows = te.data.Dataset.from_tensor_slices(({"x": DATA}, DATA))
    spec = te.feature_column.make_parse_example_spec(columns())
    exporter = te.LatestExporter("latest", te.export.build_parsing_serving_input_receiver_fn(spec))
    return te.train_and_evaluate(
        estimator(folder, *arguments),
        te.TrainSpec(rows.shuffle().repeat(100).batch(10), MAX_STEPS),
        te.EvalSpec(rows.batch(5), name="foo", exporters=exporter, throttle_secs=1),
    )


def check(folder, result):
    metrics, (export,) = result
    assert np.isfinite(toy.curves(folder)["loss"][0][1])
    step, loss = toy.curves(folder / "eval_foo")["loss"][-1]
    assert (step, np.float32(metrics["loss"])) == (MAX_STEPS, loss)
    assert export.startswith(str(folder / "export" / "latest"))
    rows = te.data.Dataset.from_tensor_slices({"x": DATA}).batch(10)
    predicted = np.array([row["predictions"] for row in estimator(folder).predict(rows)])
    assert predicted.shape == (10, 2)
    served = te.export.load(export)([te.data.serialize_example({"x": row}) for row in DATA])
    np.testing.assert_allclose(served["predictions"], predicted, rtol=1e-5, atol=1e-6)
