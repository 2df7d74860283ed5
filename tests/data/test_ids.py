"""An id reaches the model with every digit, or is refused. A measurement may be float32."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from torchest.core.errors import InputError
from torchest.data import Dataset, FixedLenFeature, parse_example, serialize_example
from torchest.data.formats import once

IDS = list(range(123456781, 123456791))
LONG_IDS = [2**60 + 1, 2**60 + 2]


def column(dataset):
    (batch,) = dataset.batch(100)
    return batch["id"]


@pytest.fixture(params=["arrow", "pandas", "parquet", "csv"])
def stored(request, tmp_path):
    """Makes a dataset of one Arrow column, by way of each kind of table."""

    def stored(values, **options):
        table, path = pa.table({"id": values, "y": [1] * len(values)}), tmp_path / "table"
        frame = table.to_pandas(integer_object_nulls=True)
        if request.param == "arrow":
            return Dataset.from_arrow(table, **options)
        if request.param == "pandas":
            return Dataset.from_pandas(frame, **options)
        if request.param == "parquet":
            pq.write_table(table, path)
            return Dataset.from_parquet(path, **options)
        frame.to_csv(path, index=False)
        return Dataset.from_csv(path, **options)

    return stored


@pytest.mark.parametrize(
    ("ids", "scale", "dtype"),
    [
        (IDS, 0, torch.int64),
        (LONG_IDS, 0, torch.int64),
        (IDS, 10, torch.float64),
        ([10**25 + 1, 10**25 + 2], 0, object),
    ],
)
def test_decimal_ids_keep_every_digit(stored, ids, scale, dtype):
    found = column(stored(pa.array(map(Decimal, ids), pa.decimal128(38, scale))))
    assert (found.dtype, list(map(int, found))) == (dtype, ids)


def test_ids_that_a_gap_made_floats_keep_every_digit(stored):
    found = column(stored(pa.array([*map(float, IDS), None])))
    assert found[:-1].tolist() == IDS
    assert found[-1].isnan()


def test_a_float_default_does_not_round_ids(stored):
    assert column(stored(pa.array([*IDS, None]), defaults={"id": -1.0})).tolist() == [*IDS, -1]


def test_long_ids_with_a_gap_are_text_or_need_a_default(stored):
    values = pa.array([*map(Decimal, LONG_IDS), None], pa.decimal128(38, 0))
    assert column(stored(values)).tolist() == [*map(str, LONG_IDS), ""]
    assert column(stored(values, defaults={"id": -1})).tolist() == [*LONG_IDS, -1]


def test_measurements_are_float32_and_so_is_what_the_user_asks_for(stored):
    assert column(stored(pa.array([19999999.99, 1.1]))).dtype == torch.float32
    asked = stored(pa.array(map(float, IDS)), dtypes={"id": torch.float32})
    assert column(asked).tolist() == np.float32(IDS).tolist()


def test_a_measurement_does_not_overflow(stored):
    assert column(stored(pa.array([1e300, 0.5]))).tolist() == [1e300, 0.5]
    with pytest.raises(InputError, match=r"column 'id' .*too large"):
        column(stored(pa.array([1e300, 0.5]), dtypes={"id": torch.float32}))


def test_a_large_id_after_the_types_are_fixed_is_refused(save, small_chunks, tmp_path):
    ids = [1.0] * 40 + [123456781.0]
    path = save("id\n" + "".join(f"{value}\n" for value in ids))
    pq.write_table(pa.table({"id": ids}), tmp_path / "a.parquet", row_group_size=10)
    for read, file, place in [
        (Dataset.from_csv, path, "line 42"),
        (Dataset.from_parquet, tmp_path / "a.parquet", "row 40"),
    ]:
        with pytest.raises(InputError, match=rf"{place}.*'id'.* into 123456784.*dtypes="):
            column(read(file))
        assert column(read(file, dtypes={"id": "int64"})).tolist() == ids


@pytest.mark.parametrize("arrow_type", [pa.list_(pa.float64()), pa.list_(pa.float64(), 2)])
def test_ids_in_lists_keep_every_digit(arrow_type):
    rows = [IDS[:2], IDS[2:4]]
    found = column(Dataset.from_arrow(pa.table({"id": pa.array(rows, arrow_type)})))
    assert [list(map(int, row)) for row in found] == rows


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        ([*IDS, float("nan")], IDS),
        (pd.Series([*IDS, None]), IDS),
        (pd.Series([*LONG_IDS, None], dtype="Int64"), LONG_IDS),
        (pa.array([*LONG_IDS, None]), LONG_IDS),
    ],
    ids=["list", "pandas", "nullable", "arrow"],
)
def test_slices_of_ids_with_a_gap_keep_every_digit(values, ids):
    assert column(Dataset.from_tensor_slices({"id": values})).tolist()[:-1] == ids


def test_ragged_slices_may_start_with_an_empty_row():
    assert column(Dataset.from_tensor_slices({"id": [[], [1, 2]]})) == [[], [1, 2]]


def test_an_example_does_not_round_an_id():
    with pytest.raises(InputError, match=r"Feature 'id' .*Give an id as an int"):
        serialize_example({"id": 123456781.0})
    record = serialize_example({"x": [19999999.99, 1e12]})
    found = parse_example([record], {"x": FixedLenFeature(2, torch.float32)})["x"]
    assert found.tolist() == [np.float32([19999999.99, 1e12]).tolist()]


@pytest.mark.parametrize("dtype", [str, bytes])
def test_a_float_id_as_text_is_spelled_like_the_integer(dtype):
    table = pa.table({"id": [12345678901.0, 1e15, 7.0, 0.5, 1e300, None]})
    found = column(Dataset.from_arrow(table, dtypes={"id": dtype})).tolist()
    expected = ["12345678901", str(10**15), "7", "0.5", "1e+300", ""]
    assert found == (expected if dtype is str else [text.encode() for text in expected])


def test_a_hash_that_looks_like_a_huge_number_does_not_become_infinity(save):
    path = save("id\n1e5\n12e4567\n")
    assert column(Dataset.from_csv(path)).tolist() == ["1e5", "12e4567"]
    with pytest.raises(InputError, match=r"line 3: column 'id' .*'12e4567'.*too large"):
        column(Dataset.from_csv(path, dtypes={"id": "float64"}))


@pytest.mark.parametrize("dtype", [torch.int64, str])
@pytest.mark.parametrize(("kind", "exact"), [(pa.float64(), 2**53), (pa.float32(), 2**24)])
def test_ids_that_were_rounded_before_they_were_stored_draw_a_warning(
    caplog, monkeypatch, dtype, kind, exact
):
    monkeypatch.setattr(once, "_given", set())
    for largest, warnings in ((exact, 0), (exact + 2, 1)):
        table = pa.table({"id": pa.array([7.0, float(largest)], kind)})
        found = column(Dataset.from_arrow(table, dtypes={"id": dtype})).tolist()
        assert [int(value) for value in found] == [7, largest]
        assert caplog.text.count("have been rounded") == warnings
