import datetime
import decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from torchest.core.errors import ConfigTypeError, InputError
from torchest.data import Dataset

KINDS = {  # a column, and what it becomes
    "small": (pa.array([1, 2], pa.uint8()), torch.tensor([1, 2])),
    "double": (pa.array([0.1, None]), torch.tensor([0.1, torch.nan])),
    "decimal": (pa.array([decimal.Decimal("1.5"), decimal.Decimal(2)]), torch.tensor([1.5, 2])),
    "flag": (pa.array([True, False]), torch.tensor([True, False])),
    "grid": (pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)), torch.tensor([[1, 2], [3, 4]])),
    "text": (pa.array(["007", None]), ["007", ""]),
    "category": (pa.array(["b", "a"]).dictionary_encode(), ["b", "a"]),
    "blob": (pa.array([b"\xff\0", None]), [b"\xff\0", b""]),
    "day": (pa.array([datetime.date(2024, 2, 1), None]), ["2024-02-01", ""]),
    "nothing": (pa.nulls(2), ["", ""]),
    "tags": (pa.array([["a", "b"], None]), [["a", "b"], []]),
    "even": (pa.array([[1], [2]]), [[1], [2]]),
}


@pytest.fixture(params=["arrow", "parquet"])
def open_table(request, tmp_path):
    def from_parquet(table, **options):
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
        return Dataset.from_parquet(tmp_path / "a.parquet", **options)

    return Dataset.from_arrow if request.param == "arrow" else from_parquet


def test_each_kind_of_column_gets_its_type(open_table):
    table = pa.table({name: column for name, (column, _) in KINDS.items()})
    (batch,) = open_table(pa.concat_tables([table] * 3).slice(1)).skip(3).batch(2)
    assert batch.keys() == KINDS.keys()
    for name, (_, expected) in KINDS.items():
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(batch[name], expected, equal_nan=True)
        else:
            assert list(batch[name]) == expected
    assert isinstance(batch["even"], list)


def test_options_choose_columns_types_defaults_and_labels(open_table):
    table = pa.table({"Zip Code": [7, None], "x": [0.1, 0.2], "y": [5, 3], "odd": [{"a": 1}] * 2})
    ((features, labels),) = open_table(
        table,
        columns=["zip_code", "x"],
        dtypes={"zip_code": str, "x": torch.float64},
        defaults={"zip_code": "?"},
        label="y",
        label_vocabulary=[3, 5],
    ).batch(2)
    assert {name: column.tolist() for name, column in features.items()} == {
        "zip_code": ["7", "?"],
        "x": [0.1, 0.2],
    }
    assert labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 2, 3, 4, None], {}, "row 4 .*has no value"),
        ([[1], [], [2, 3], [4], [5, None]], {}, "row 4 .*has no value"),
        ([1, 2, 3, 4, 4.5], {"dtypes": {"a": int}}, r"row 4 .*this one is 4\.5"),
        (["1", "2", "3", "4", "x"], {"dtypes": {"a": float}}, "row 4 .*this one is 'x'"),
        ([1, 1, 1, 1, 2], {"label": "a", "label_vocabulary": [1]}, "row 4 .*the label 2"),
        ([{"b": 1}], {}, "of type struct"),
        ([1], {"columns": ["b"]}, "no column 'b'"),
    ],
)
def test_a_bad_value_is_named_by_its_row(open_table, values, options, message):
    with pytest.raises(InputError, match=message):
        list(open_table(pa.table({"a": values}), **options))


def test_parquet_files_may_differ_in_width_but_not_in_kind(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1], pa.int8())}), tmp_path / "0")
    pq.write_table(pa.table({"b": [0], "A": [2**40]}), tmp_path / "1")
    assert [row["a"].item() for row in Dataset.from_parquet(tmp_path)] == [1, 2**40]
    pq.write_table(pa.table({"a": ["007"]}), tmp_path / "2")
    with pytest.raises(InputError, match="2: column 'a' is of type string, unlike"):
        list(Dataset.from_parquet(tmp_path))


def test_a_damaged_parquet_file_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"a": range(1000)}), path, write_page_checksum=True, compression=None)
    good = path.read_bytes()
    for damaged in (good[:-20], good[:500] + b"\xff" + good[501:], b"", b"a,b\n1,2\n"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.parquet.*cannot be read as Parquet"):
            list(Dataset.from_parquet(path))


def test_a_frame_reads_alike_from_memory_and_from_its_files(tmp_path):
    frame = pd.DataFrame({"n": [1, 2, 3], "x": [0.5, 1.5, 2.5], "word": ["a", None, "c"]})
    frame = frame.astype({"word": "category"}).iloc[[2, 0, 1]]
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for dataset in (
        Dataset.from_pandas(frame),
        Dataset.from_csv(tmp_path / "a.csv"),
        Dataset.from_parquet(tmp_path / "a.parquet"),
    ):
        (batch,) = dataset.batch(3)
        assert {name: (column.dtype, column.tolist()) for name, column in batch.items()} == {
            "n": (torch.int64, [3, 1, 2]),
            "x": (torch.float32, [2.5, 0.5, 1.5]),
            "word": (object, ["c", "a", ""]),
        }


def test_a_table_without_rows_gives_no_batches(open_table):
    table = pa.table({name: column for name, (column, _) in KINDS.items()})
    assert list(open_table(table.slice(0, 0)).batch(2)) == []


def test_what_is_not_a_table_is_explained():
    mixed = pd.DataFrame({"a": [1, "x"], "b": [1, 2]})
    with pytest.raises(InputError, match="Column 'a' has no single type"):
        Dataset.from_pandas(mixed)
    assert len(Dataset.from_pandas(mixed, columns=["b"])) == 2
    with pytest.raises(ConfigTypeError, match="DataFrame"):
        Dataset.from_pandas({"a": [1]})
    with pytest.raises(ConfigTypeError, match="Arrow table"):
        Dataset.from_arrow([1])
