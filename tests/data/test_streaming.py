import gc
import gzip
import itertools
import json
import random
import subprocess
import sys
import tracemalloc

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import chains
from tests.data.chains import Numbers, build, model, read, stream
from torchest.core.errors import ConfigTypeError, InputError
from torchest.data import Dataset, FixedLenFeature, TFRecordWriter, serialize_example
from torchest.data.formats import storage
from torchest.data.source import Partition

quick = settings(derandomize=True, deadline=None, max_examples=100)
file_sizes = st.lists(st.integers(0, 7), min_size=1, max_size=3)


@settings(quick, max_examples=200)
@given(file_sizes, chains.chains(shuffled=False))
def test_a_chain_gives_what_plain_lists_give(sizes, chain):
    dataset, expected = build(stream(Numbers(sizes)), chain), model(sum(sizes), chain)
    assert read(dataset) == expected
    assert not (dataset.pipeline.endless and 0 < len(expected) < chains.HORIZON)


@settings(quick, max_examples=50)
@given(file_sizes, chains.chains(shuffled=True), st.integers(0, 99))
def test_a_batch_is_the_same_from_any_position_and_in_any_parts(sizes, chain, seed):
    chains.check_any_reading_agrees(
        lambda: build(stream(Numbers(sizes)), chain), random.Random(seed)
    )


@quick
@given(file_sizes, chains.chains(shuffled=True))
def test_shuffles_lose_and_add_no_rows(sizes, chain):
    chains.check_shuffles_lose_nothing(stream(Numbers(sizes)), sum(sizes), chain)


def test_a_shuffle_moves_files_and_mixes_rows_anew_in_each_lap():
    laps = read(stream(Numbers([10] * 6)).shuffle(20).repeat(3).batch(60))
    first_files = [frozenset(row // 10 for row in lap[:20]) for lap in laps]
    assert all(len(files) == 2 for files in first_files)
    assert len(set(first_files)) > 1
    assert all(len({row // 10 for row in lap[:10]}) == 2 for lap in laps)


def test_a_selection_before_a_shuffle_keeps_its_rows():
    rows = stream(Numbers([10] * 6))
    assert [sorted(lap) for lap in read(rows.take(9).shuffle(4).repeat(2).batch(9))] == [
        list(range(9))
    ] * 2


def test_a_pass_loads_each_chunk_once_and_a_skipped_one_not_at_all():
    reader = Numbers([12, 12])
    read(stream(reader).shuffle(5, seed=1).batch(2))
    assert sorted(reader.passed) == sorted(reader.loaded) == list(range(0, 24, 3))
    reader = Numbers([12, 12])
    read(stream(reader).batch(3), range(5, 9))
    assert reader.loaded == [15, 18, 21]


def test_a_saved_state_spares_the_way_to_a_position():
    before, reader = stream(Numbers([30, 30])).repeat().batch(3), Numbers([30, 30])
    read(before, range(36))
    state = json.loads(json.dumps(before.pipeline.state(35)))
    assert read(stream(reader).repeat().batch(3), [35], state=state) == [[45, 46, 47]]
    assert 30 < reader.passed[0] <= 45


def test_the_state_of_other_files_is_ignored():
    before = stream(Numbers([4, 8])).batch(3)
    read(before)
    other = stream(Numbers([8, 4])).batch(3)
    assert read(other, [2], state=before.pipeline.state(2)) == [[6, 7, 8]]


def test_a_stream_must_be_told_how_much_to_shuffle():
    with pytest.raises(InputError, match=r"buffer_size.*cache"):
        stream(Numbers([3])).shuffle()


def write_csv(path, ids):
    text = "id,note\n" + "".join(f'{n},"two\nlines, {n}"\n' for n in ids)
    with fsspec.open(path, "wb") as file:
        file.write(gzip.compress(text.encode("utf-16")) if path.endswith("1") else text.encode())


def write_parquet(path, ids):
    with fsspec.open(path, "wb") as file:
        table = pa.table({"id": pa.array(ids, pa.int64())})
        options = {"use_dictionary": False, "data_page_size": 256, "write_batch_size": 32}
        pq.write_table(table, file, row_group_size=len(ids) // 3 + 1, **options)


def write_tfrecord(path, ids):
    with TFRecordWriter(path, "GZIP" if path.endswith("1") else None) as writer:
        for n in ids:
            writer.write(serialize_example({"id": n}))


def from_tfrecord(files):
    return Dataset.from_tfrecord(files, {"id": FixedLenFeature((), torch.int64)})


formats = pytest.mark.parametrize(
    ("write", "open_files"),
    [
        pytest.param(write_csv, lambda files: Dataset.from_csv(files, columns=["id"]), id="csv"),
        pytest.param(write_parquet, Dataset.from_parquet, id="parquet"),
        pytest.param(write_tfrecord, from_tfrecord, id="tfrecord"),
    ],
)


@formats
def test_real_files_read_alike_from_any_position(tmp_path, monkeypatch, write, open_files):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 160)
    for number, ids in enumerate([range(17), range(17, 30), range(0), range(30, 33)]):
        write(f"{tmp_path}/part-{number}", ids)
    assert read(open_files(tmp_path).batch(99)) == [list(range(33))]
    chains.check_any_reading_agrees(
        lambda: open_files(tmp_path).shuffle(8).repeat(2).batch(14), random.Random(0)
    )


@formats
def test_urls_and_patterns_name_files_in_sorted_order(tmp_path, write, open_files):
    root = f"memory://{tmp_path.name}"
    for number in (2, 0, 1):
        write(f"{root}/day/part-{number}", [number])
    for files in (f"{root}/day/part-*", f"{root}/**/part-?", f"{root}/day"):
        assert read(open_files(files).batch(9)) == [[0, 1, 2]]
    assert read(open_files([f"{root}/day/part-2", f"{root}/day/*[01]"]).batch(9)) == [[2, 0, 1]]


@formats
def test_a_file_that_changes_is_noticed(tmp_path, write, open_files):
    write(f"{tmp_path}/a", range(3))
    dataset = open_files(tmp_path).batch(2)
    read(dataset)
    write(f"{tmp_path}/a", range(30))
    with pytest.raises(InputError, match="has changed"):
        read(dataset)
    assert open_files(tmp_path).batch(2).pipeline.fingerprint() != (dataset.pipeline.fingerprint())


def test_the_identity_follows_names_and_content_but_not_the_folder(tmp_path):
    def identity(folder, **contents):
        (tmp_path / folder).mkdir()
        for name, text in contents.items():
            (tmp_path / folder / name).write_text(text)
        return Dataset.from_csv(tmp_path / folder).batch(2).pipeline.identity()

    long = "id\n" + "1\n" * 100_000
    original = identity("original", a="id\n1\n", b=long)
    assert identity("copy", a="id\n1\n", b=long) == original
    assert identity("renamed", a="id\n1\n", c=long) != original
    assert identity("other start", a="id\n2\n", b=long) != original
    assert identity("other end", a="id\n1\n", b=long[:-2] + "2\n") != original


@pytest.fixture
def full_free_lists():
    """Python keeps 2,000 dead tuples of each size until a collection, and they count as memory."""
    gc.disable()
    [(None,) * size for size in range(1, 21) for _ in range(2000)]
    yield
    gc.enable()


@formats
@pytest.mark.usefixtures("full_free_lists")
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, write, open_files):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 2048)
    monkeypatch.setattr("torchest.data.formats.csv_reader._SAMPLE_BYTES", 2048)
    monkeypatch.setattr("torchest.data.streaming._KEPT_STATES", 4)
    monkeypatch.setattr("torchest.data.decoding._MOST_ELEMENTS", 1)
    peaks = []
    small = 20_000 if write is write_parquet else 500  # enough to fill the format's own buffers
    # Two reads warm up: one does all that is done only once, which may empty Python's own caches
    # of subclass checks, and the next fills those again.
    for number, rows in enumerate((10 * small, 500, small, 10 * small)):
        write(f"{tmp_path}/a", range(rows))
        if number >= 2:
            tracemalloc.start()
        count = sum(len(batch["id"]) for batch in open_files(tmp_path).shuffle(200).batch(50))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == rows
    assert peaks[3] < 1.5 * peaks[2]


def test_a_name_is_not_read_as_a_pattern_and_markers_in_a_folder_are_passed_over(tmp_path):
    write_csv(f"{tmp_path}/data [a]", [5])
    (tmp_path / "_SUCCESS").write_text("done")
    for files in (tmp_path, tmp_path / "data [a]", f"file://{tmp_path}/d*"):
        assert read(Dataset.from_csv(files).batch(2)) == [[5]]


def test_files_that_are_not_there_are_explained(tmp_path):
    write_csv(f"{tmp_path}/old/train.csv", [1])
    for name, message in [
        ("old/trian.csv", "Did you mean 'train.csv'"),
        ("*.csv", "No file matches"),
        ("", "holds the folder"),
    ]:
        with pytest.raises(InputError, match=message):
            Dataset.from_csv(tmp_path / name)
    with pytest.raises(ConfigTypeError, match="files must be"):
        Dataset.from_csv([])


@pytest.mark.processes
def test_prefetching_changes_nothing(tmp_path):
    write_csv(f"{tmp_path}/a", range(20))
    dataset = Dataset.from_csv(tmp_path).shuffle(8).batch(4)
    dataset = dataset.map(lambda batch: {"id": batch["id"] + torch.rand(len(batch["note"]))})
    ahead, plain = (
        read(d, itertools.count(1), part=Partition(1, 2)) for d in (dataset.prefetch(), dataset)
    )
    assert ahead == plain
    assert len(plain) == 4


@pytest.mark.processes
def test_examples_are_parsed_without_the_extras_and_readers_say_how_to_get_them():
    code = """
import sys
sys.modules.update(pyarrow=None, google_crc32c=None, pandas=None)
from torchest import data
print(data.parse_example([data.serialize_example({"a": 1})], {"a": data.VarLenFeature(int)}))
data.Dataset.from_csv("a.csv")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "{'a': [[1]]}\n"
    assert 'pip install ".[data]"' in result.stderr
