import pytest
from torch import nn

import torchest as te
from tests.support import toy
from torchest.checkpoint.folder import open_checkpoint
from torchest.nn.embedding import defer_table_allocation
from torchest.state.model_state import check_fit


def test_a_table_without_rows_is_checked_by_its_declared_size(tmp_path):
    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, loss=model(features["x"].long() * 0).sum())

    def build(rows=7):
        return nn.Sequential(te.distribute.Embedding(rows, 2))

    toy.estimator(tmp_path, model_fn=model_fn, model=lambda: build()).train(toy.batches, steps=1)
    with defer_table_allocation():
        check_fit(build(), open_checkpoint(tmp_path))
        with pytest.raises(te.CheckpointError, match=r"0.weight is \[7, 2\] there and \[8, 2\]"):
            check_fit(build(8), open_checkpoint(tmp_path))
