"""An error names its row, and `ignore_errors` skips that row and no other."""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchest.core.errors import ConfigError, RecordError
from torchest.data import Dataset
from torchest.data.formats import csv_reader, storage
from torchest.data.formats.reader import FilePosition

BAD_LINES = [
    b"1,0.5,x",
    b"1,0.5,x,no,more",
    b"oops,0.5,x,no",
    b"1,oops,x,no",
    b"oops,oops,x,maybe",
    b"1,0.5,x,maybe",
    b"1,0.5,x,",
    b"1,0.5,\xff,no",
    b'1,0.5,"x"y,no',
    b"1,0.5," + b"x" * 900 + b",no",
]
LABELS = {"label": "y", "label_vocabulary": ["no", "yes"]}


def rows_of(dataset):
    return [
        (*values, label)
        for features, labels in dataset.batch(7)
        for *values, label in zip(
            *(own.tolist() for own in (*features.values(), labels)), strict=True
        )
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.dictionaries(st.integers(0, 39), st.sampled_from(BAD_LINES), min_size=1, max_size=4),
    st.sampled_from([64, 200]),
    st.sampled_from([b"\n", b"\r\n"]),
)
def test_exactly_the_bad_rows_of_a_csv_file_are_skipped(bad, block_bytes, end):
    good = {n: (n, n + 0.5, f"é{n}", n % 2) for n in range(40) if n not in bad}
    lines = {n: f"{a},{b},{c},{['no', 'yes'][y]}".encode() for n, (a, b, c, y) in good.items()}
    lines = [b"a,b,c,y", *map((lines | bad).get, range(40))]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "BLOCK_BYTES", block_bytes)
        patch.setattr(csv_reader, "MAX_RECORD_BYTES", 500)
        (path := Path(folder, "a.csv")).write_bytes(end.join(lines))
        dataset = Dataset.from_csv(path, **LABELS)
        assert rows_of(dataset.ignore_errors(max_errors=len(bad))) == list(good.values())
        with pytest.raises(RecordError, match=f"line ({'|'.join(str(n + 2) for n in bad)}):"):
            rows_of(dataset)

        reader = dataset.pipeline.stream.reader
        assert reader.schema == {"a": "int64", "b": "float32", "c": "str", "y": "int64"}
        marks = [chunk.mark for chunk in reader.chunks(reader.files[0], FilePosition())]
        for at, mark in enumerate(marks):
            assert [chunk.mark for chunk in reader.chunks(reader.files[0], mark)] == marks[at:]


def test_exactly_the_bad_rows_of_a_parquet_file_are_skipped(tmp_path):
    text = pa.array([b"a", b"b", b"\xff", b"d", b"e", b"f"]).view(pa.string())
    columns = {
        "n": [0, None, 2, 3, 4, 5],
        "text": text,
        "pair": pa.array([[[0], [0]]] * 6, pa.list_(pa.list_(pa.int8(), 1), 2)),
        "list": [[], [1], [2], [3, None], [4, 4], []],
        "y": ["no", "no", "no", "no", "yes", "maybe"],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    ((features, labels),) = Dataset.from_parquet(path, **LABELS).ignore_errors().batch(9)
    assert (features["n"].tolist(), features["text"].tolist()) == ([0, 4], ["a", "e"])
    assert (features["list"], features["pair"].shape) == ([[], [4, 4]], (2, 2, 1))
    assert labels.tolist() == [0, 1]


def test_a_damaged_row_group_costs_only_its_own_rows(tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"n": range(30)})
    pq.write_table(table, path, 10, write_page_checksum=True, use_dictionary=False)
    page = pq.ParquetFile(path).metadata.row_group(1).column(0)
    content = bytearray(path.read_bytes())
    content[page.data_page_offset + page.total_compressed_size - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(RecordError, match=r"row 10 .*cannot be read as Parquet"):
        list(Dataset.from_parquet(path))
    found = [row["n"] for row in Dataset.from_parquet(path).ignore_errors()]
    assert found == [*range(10), *range(20, 30)]


@pytest.mark.parametrize(
    ("later", "kept"),
    [(["123456781", "x", "2"], [2]), (["123456781", "x", "2.5"], [123456784, 2.5])],
)
def test_a_rounded_id_is_bad_unless_a_good_row_shows_a_measurement(save, later, kept):
    paths = [save("a\n1.0\n", "1.csv"), save("\n".join(["a", *later, ""]), "2.csv")]
    (batch,) = Dataset.from_csv(paths).ignore_errors().batch(9)
    assert batch["a"].tolist() == [1, *kept]


def test_a_cell_that_turns_booleans_into_text_is_reported(save, caplog):
    path = save("a\n" + "true\nfalse\n" * 10 + "oops\n")
    assert next(iter(Dataset.from_csv(path))) == {"a": "true"}
    assert "line 22: column 'a' is read as text because of 'oops'" in caplog.text
    assert len(list(Dataset.from_csv(path, dtypes={"a": bool}).ignore_errors())) == 20


def test_a_quote_that_is_never_closed_costs_the_rest_of_its_file(save, caplog):
    paths = [save('a,b\n1,x\n2,"y\n3,z\n', "1.csv"), save("a,b\n4,w\n", "2.csv")]
    assert [row["a"] for row in Dataset.from_csv(paths).ignore_errors()] == [1, 4]
    assert "line 3: a quote is opened" in caplog.text
    assert "The rest of this file is skipped" in caplog.text


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def open_files(request, tmp_path):
    """Writes each list of rows to a file, and opens them all."""

    def open_files(files, **options):
        for number, rows in enumerate(files):
            path = tmp_path / str(number)
            if request.param == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path)
            elif request.param == "jsonl":
                path.write_text("\n".join(map(json.dumps, rows)))
            else:
                lines = [rows[0], *(row.values() for row in rows)]
                path.write_text("\n".join(",".join(map(str, line)) for line in lines))
        return getattr(Dataset, f"from_{request.param}")(tmp_path, **options)

    return open_files


def test_a_list_of_labels_gives_a_dict_for_several_heads(open_files):
    rows = [
        {"x": 1, "kind": "b", "price": 0.5, "note": "n"},
        {"x": 2, "kind": "a", "price": 2.0, "note": "o"},
    ]
    options = {"label": ["price", "kind", "note"], "label_vocabulary": {"kind": ["a", "b"]}}
    ((features, labels),) = open_files([rows], **options).batch(2)
    assert (list(features), type(labels), labels["kind"].dtype) == (["x"], dict, torch.int64)
    found = {name: own.tolist() for name, own in labels.items()}
    assert found == {"price": [0.5, 2], "kind": [1, 0], "note": ["n", "o"]}
    with pytest.raises(ConfigError, match="label is a list"):
        open_files([rows], label=["price", "kind"], label_vocabulary=["a", "b"])


def test_cycle_length_takes_a_row_from_each_file_in_turn(open_files):
    files = [[{"n": n, "s": f"s{n}"} for n in own] for own in ([0, 1, 2], [10], [20, 21])]
    (batch,) = open_files(files, cycle_length=2).batch(9)
    assert batch["n"].tolist() == [0, 10, 1, 2, 20, 21]
    assert batch["s"].tolist() == [f"s{n}" for n in batch["n"].tolist()]
