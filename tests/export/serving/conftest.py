import shutil
from pathlib import Path

import pytest
import torch

import torchest as te
from tests.support.cluster import Cluster
from tests.support.serving import Server

fc = te.feature_column
COLUMNS = [fc.numeric_column("x"), fc.categorical_column_with_hash_bucket("tags", 7)]
FEATURES = {"x": torch.tensor([[1.0], [-2.0]]), "tags": [["a", "b"], ["c"]]}


@pytest.fixture(scope="package")
def ready_made(tmp_path_factory):
    """A classifier's export that parses, with a signature `raw`, and its predictions."""
    folder = tmp_path_factory.mktemp("ready_made")
    estimator = te.LinearClassifier(COLUMNS, folder, label_vocabulary=["no", "yes"])
    estimator.train([(FEATURES, ["yes", "no"])] * 3)
    receiver = te.export.build_parsing_serving_input_receiver_fn(
        fc.make_parse_example_spec(COLUMNS)
    )
    signatures = {"raw": te.export.EntryPoint()}
    path = estimator.export_saved_model(folder / "e", receiver, signatures=signatures)
    return Path(path), next(estimator.predict([FEATURES], yield_single_examples=False))


@pytest.fixture(scope="module")
def both(ready_made, tmp_path_factory):
    """A server of that export as version 5 of `m`, on both protocols."""
    folder = tmp_path_factory.mktemp("both")
    shutil.copytree(ready_made[0], folder / "m" / "5")
    processes = Cluster(folder / "logs", {})
    yield Server(processes, folder / "m", "--grpc-port", 0, "--max-body-mb", 1)
    processes.close()
