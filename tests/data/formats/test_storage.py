"""Which files are read, what their folders add, and noticing that they changed."""

import gzip
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torchest.core.errors import InputError
from torchest.data import Dataset, TFRecordWriter
from torchest.data.formats import storage


def columns(dataset):
    (batch,) = dataset.batch(100)
    return {name: column.tolist() for name, column in batch.items()}


@pytest.fixture(params=["csv", "parquet"])
def kind(request):
    return request.param


@pytest.fixture
def read(kind):
    return getattr(Dataset, f"from_{kind}")


@pytest.fixture
def write(kind, tmp_path):
    def write(name, **values):
        (path := tmp_path / f"{name}.{kind}").parent.mkdir(parents=True, exist_ok=True)
        frame = pa.table(values).to_pandas()
        getattr(frame, f"to_{kind}")(path, index=False)
        return path

    return write


def test_what_spark_leaves_beside_the_data_is_not_read(tmp_path, kind, read, write, caplog):
    for name in ("part-0", "_temporary/0/part-0", ".staging/part-0", "_delta_log/1.checkpoint"):
        write(name, a=[1, 2])
    (tmp_path / "_SUCCESS").touch()
    for files in (tmp_path, tmp_path / f"**/*.{kind}", tmp_path / "*", f"file://{tmp_path}/**"):
        assert columns(read(files)) == {"a": [1, 2]}
    assert not caplog.messages
    assert columns(read(tmp_path / f"_temporary/*/*.{kind}")) == {"a": [1, 2]}


def test_another_folder_that_is_left_out_is_named(tmp_path, kind, read, write, caplog):
    write("new/a", a=[1])
    write("_old/a", a=[2])
    assert columns(read(tmp_path / f"**/*.{kind}")) == {"a": [1]}
    assert "leaves out the folder _old" in caplog.text


def test_partition_folders_are_columns_as_in_pyarrow(tmp_path):
    table = pa.table({"a": [1, 2, 3], "day": [1, 2, 2], "city": ["São Paulo", "a/b", "a=b"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["day", "city"])
    expected = pq.read_table(tmp_path).to_pydict()
    assert sorted(zip(*expected.values(), strict=True))[0] == (1, 1, "São Paulo")
    assert columns(Dataset.from_parquet(tmp_path)) == expected
    assert columns(Dataset.from_parquet(tmp_path / "**/*.parquet")) == expected


def test_a_partition_keeps_its_zeros_and_takes_the_options(tmp_path, read, write):
    write("zip=01234/y=no/a", a=[1])
    write("zip=75001/y=yes/a", a=[2])
    ((features, labels),) = read(tmp_path, label="y", label_vocabulary=["no", "yes"]).batch(2)
    assert (features["zip"].tolist(), labels.tolist()) == (["01234", "75001"], [0, 1])
    assert columns(read(tmp_path, columns=["zip"], dtypes={"zip": int})) == {"zip": [1234, 75001]}


def test_a_folder_that_the_path_spells_out_is_a_column_only_on_request(tmp_path, read, write):
    write("day=1/a", a=[5])
    assert columns(read(tmp_path / "day=1")) == {"a": [5]}
    assert columns(read(tmp_path / "day=1", columns=["a", "day"])) == {"a": [5], "day": [1]}


@pytest.mark.parametrize("first", [True, False])
def test_a_default_fills_a_column_that_a_file_lacks(tmp_path, read, write, first):
    write("0" if first else "2", a=[3])
    write("1", a=[1, 2], b=[1.5, 2.5])
    found = columns(read(tmp_path, defaults={"b": 0.0}))
    assert found["b"] == ([0, 1.5, 2.5] if first else [1.5, 2.5, 0])
    with pytest.raises(InputError, match="no column 'b'"):
        columns(read(tmp_path, columns=["a", "b"]))


def test_a_default_does_not_hide_a_column_that_no_file_has(tmp_path, read, write):
    write("0", price=[1])
    with pytest.raises(InputError, match=r"no column 'prise'\. Did you mean 'price'"):
        read(tmp_path, defaults={"prise": 0})


def test_a_table_that_is_overwritten_at_the_same_size_is_refused(read, write):
    dataset = read(path := write("a", a=[1, 2]))
    assert columns(dataset) == {"a": [1, 2]}
    before = path.stat()
    os.utime(write("a", a=[3, 4]), (before.st_atime, before.st_mtime + 1))
    assert path.stat().st_size == before.st_size
    with pytest.raises(InputError, match=rf"{path.name} has changed"):
        columns(dataset)


def test_records_that_are_overwritten_during_a_pass_are_refused(tmp_path, small_chunks):
    for name in "ab":
        with TFRecordWriter(tmp_path / name) as writer:
            for _ in range(1000):  # far more than is read ahead
                writer.write(name.encode())
    os.utime(tmp_path / "a", (0, 0))
    records = iter(Dataset.from_tfrecord(tmp_path / "a"))
    assert next(records) == b"a"
    shutil.copyfile(tmp_path / "b", tmp_path / "a")
    with pytest.raises(InputError, match="has changed"):
        list(records)


def test_gzip_may_end_in_zeros(save):
    assert columns(Dataset.from_csv(save(gzip.compress(b"a\n1\n") + bytes(512)))) == {"a": [1]}


def test_a_later_pass_opens_each_file_once(tmp_path, read, write, monkeypatch):
    paths, opened, open_file = [write(name, a=[1]) for name in "abc"], [], storage.File.open
    dataset = read(tmp_path)
    columns(dataset)
    monkeypatch.setattr(storage.File, "open", lambda f: opened.append(f.path) or open_file(f))
    assert columns(dataset) == {"a": [1, 1, 1]}
    assert opened == list(map(str, paths))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.timestamp("ms"), pa.timestamp("us")),
        (pa.timestamp("ms", "UTC"), pa.timestamp("us", "+02:00")),
        (pa.duration("ms"), pa.duration("us")),
    ],
)
def test_one_time_has_one_text_whatever_unit_a_file_counts_in(tmp_path, first, second):
    pq.write_table(pa.table({"t": pa.array([5], first)}), tmp_path / "0")
    pq.write_table(pa.table({"t": pa.array([5000], second)}), tmp_path / "1")
    one, other = columns(Dataset.from_parquet(tmp_path))["t"]
    assert one == other


def test_a_duration_that_the_first_files_unit_cannot_hold_is_refused(tmp_path):
    for name, unit in enumerate(["ms", "us"]):
        pq.write_table(pa.table({"t": pa.array([5], pa.duration(unit))}), tmp_path / str(name))
    with pytest.raises(InputError, match=r"column 't' is of type duration\[us\], unlike in"):
        columns(Dataset.from_parquet(tmp_path))
