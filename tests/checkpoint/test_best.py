"""Each format version of the record of the best checkpoint can be read."""

from pathlib import Path

import pytest

from torchest.checkpoint.best import read_best

TESTS = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("folder", "wanted"),
    [
        ("compatibility/v0.2/run", (3, "loss", "min", None)),
        ("checkpoint/formats/best_version_2", (3, "auc", "max", "eval_valid")),
    ],
)
def test_a_stored_record_is_read(folder, wanted):
    best = read_best(str(TESTS / folder))
    assert (best.step, best.metric, best.mode, best.evaluation) == wanted
