"""The short way through plain CSV gives what the long way does."""

import pickle
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchest.core.errors import ConfigError, InputError
from torchest.data import Dataset
from torchest.data.formats.csv_grid import Grid

NUMBERS = st.integers(-(10**7), 10**8).map(str) | st.sampled_from(["", "0", "-1", "16777217"])
ODD = st.text("0123456789-+./: eé\xa0", max_size=10) | st.sampled_from(["-0", "007", "-", "NA"])
TEXT = st.sampled_from(["", "abcdefgh", "a b", "aéa", "0123abcd" * 3])
ROW = st.tuples(NUMBERS, TEXT, NUMBERS, TEXT)
DTYPES = st.sampled_from(["int64", "int32", "int8", "float32", "float64", "bytes"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(ROW, min_size=1, max_size=4),
    st.lists(st.tuples(NUMBERS | ODD, TEXT | ODD, NUMBERS, TEXT), max_size=1),
    st.sampled_from("\t,"),
    st.fixed_dictionaries(
        {},
        optional={
            "dtypes": st.dictionaries(st.sampled_from("ac"), DTYPES),
            "defaults": st.sampled_from([{"a": 0}, {"a": -0.0, "c": 7}, {"a": 3, "b": "none"}]),
            "na_values": st.sampled_from([["-1"], ["a b"]]),
            "trim": st.booleans(),
            "columns": st.sampled_from(["dcba", "ca", "bd"]).map(list),
        },
    ),
)
def test_the_grid_and_arrow_give_the_same_rows(rows, odd, delimiter, options):
    def outcome(folder):
        try:
            own = Dataset.from_csv(
                folder, column_names=list("abcd"), delimiter=delimiter, **options
            )
            batches = [batch.items() for batch in own.batch(99)]
            return repr([{n: (v.dtype, v.tolist()) for n, v in batch} for batch in batches])
        except (ConfigError, InputError) as error:
            return str(error)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, own in {"1": rows, "2": [*odd, *rows], "3": [*rows, *odd]}.items():
            Path(folder, name).write_text("".join(delimiter.join(row) + "\n" for row in own))
        found = outcome(folder)
        patch.setattr(Grid, "of", lambda *_: None)
        assert found == outcome(folder)


def test_plain_rows_need_no_column_to_be_finished_alone(save, monkeypatch):
    numbers = [*range(-9_999_999, 99_999_999, 3001), 99_999_999]
    path = save("a\tb\n" + "".join(f"{n}\tid{n}\n" for n in numbers))
    dataset = Dataset.from_csv(path).shuffle(50_000).batch(10**6)
    monkeypatch.delattr("torchest.data.formats.column.Column.finish")
    (batch,) = dataset
    assert sorted(batch["a"].tolist()) == numbers
    assert batch["b"].tolist() == [f"id{n}" for n in batch["a"].tolist()]


def test_rows_longer_than_sixteen_bits_can_count_mix_with_short_ones(save):
    long = "x" * 70_000
    paths = [save("a,b\nc,d\n", "1.csv"), save(f"a,b\n{long},e\n", "2.csv")]
    (batch,) = Dataset.from_csv(paths).batch(2)
    assert (batch["a"].tolist(), batch["b"].tolist()) == (["c", long], ["d", "e"])


def test_a_pickled_batch_holds_each_cell_once(save):
    names = [f"c{n}" for n in range(30)]
    path = save(",".join(names) + "\n" + (",".join(["x" * 100] * 30) + "\n") * 100)
    batch = next(iter(Dataset.from_csv(path).shuffle(100).batch(10)))
    assert len(pickled := pickle.dumps(batch)) < 2 * 10 * 30 * 100
    assert pickle.loads(pickled)["c7"].tolist() == ["x" * 100] * 10
