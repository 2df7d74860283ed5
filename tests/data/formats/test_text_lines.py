import gzip
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchest.core.errors import ConfigError, InputError, RecordError
from torchest.data import Dataset
from torchest.data.formats import lines, storage
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.text_lines import TextLinesReader

TEXT = "Zoé\n\n  two  \na\x0bb\u2028c\x00\nlast\n"
LINES = ["Zoé", "", "  two  ", "a\x0bb\u2028c\x00", "last"]
FORMS = {
    "plain": (TEXT, {}),
    "crlf": (TEXT.replace("\n", "\r\n"), {}),
    "no last line end": (TEXT[:-1], {}),
    "byte-order mark": (TEXT.encode("utf-8-sig"), {}),
    "utf-16": (TEXT.encode("utf-16"), {}),
    "named encoding": (TEXT.encode("gb18030"), {"encoding": "gb18030"}),
    "gzip": (gzip.compress(TEXT.encode("utf-8-sig")), {}),
    "named gzip": (gzip.compress(TEXT.encode()), {"compression_type": "GZIP"}),
    "zlib": (zlib.compress(TEXT.encode()), {"compression_type": "ZLIB"}),
    "named plain": (TEXT, {"compression_type": ""}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_its_lines(save, form):
    content, options = FORMS[form]
    dataset = Dataset.from_text_lines(save(content), **options)
    assert list(dataset) == LINES
    assert [batch.tolist() for batch in dataset.batch(3)] == [LINES[:3], LINES[3:]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", []),
        ("\n", [""]),
        ("a\n\r", ["a"]),
        ("a\r", ["a"]),
        ("\r\n", [""]),
        (b"\xef\xbb\xbf", []),
    ],
)
def test_the_end_of_a_file_is_a_line_only_if_it_holds_text(save, content, expected):
    assert list(Dataset.from_text_lines(save(content))) == expected


def test_a_carriage_return_within_a_line_is_dropped_with_a_warning(save, caplog):
    assert list(Dataset.from_text_lines(save("a\r\nb\rc\n"))) == ["a", "bc"]
    assert "line 2: a carriage return" in caplog.text


def test_files_are_read_in_turn_or_mixed(save):
    paths = [save("a\nb\nc", "1.txt"), save("", "2.txt"), save("d\n", "3.txt")]
    assert list(Dataset.from_text_lines(paths)) == list("abcd")
    assert list(Dataset.from_text_lines(paths, cycle_length=3)) == list("adbc")
    shuffled = list(Dataset.from_text_lines(paths).shuffle(4, seed=1))
    assert sorted(shuffled) == list("abcd") != shuffled


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from([b"a", b"\n", b"\r\n", "é".encode(), b"\xff", b"x" * 9])))
def test_exactly_the_bad_lines_are_refused_from_every_mark(pieces):
    content = b"".join([b"ok\n", *pieces])
    expected = []
    for number, line in enumerate(content.removesuffix(b"\n").split(b"\n"), 1):
        is_bad = b"\xff" in line or len(line) > 20
        expected.append(f"line {number}" if is_bad else line.decode().rstrip("\r"))

    def outcome(chunk, row):
        try:
            return chunk.load(row, row + 1).elements()[0]
        except RecordError as error:
            return str(error).split(", ", 1)[1].split(":")[0]

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "BLOCK_BYTES", 8)
        patch.setattr(lines, "MAX_LINE_BYTES", 20)
        Path(folder, "a.txt").write_bytes(content)
        reader = TextLinesReader(storage.find(folder), None, None)
        marks = [chunk.mark for chunk in reader.chunks(reader.files[0], FilePosition())]
        for mark in marks:
            chunks = reader.chunks(reader.files[0], mark)
            found = [outcome(chunk, row) for chunk in chunks for row in range(chunk.size)]
            assert found == expected[mark.row :]


def test_a_line_above_the_limit_is_refused_without_being_held(save, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 2 << 20)
    dataset = Dataset.from_text_lines(save(gzip.compress(b"a\n" + b"x" * (64 << 20) + b"\nb\n")))
    with pytest.raises(RecordError, match="line 2: this line is longer than the limit of 2 MiB"):
        list(dataset)
    tracemalloc.start()
    try:
        assert list(dataset.ignore_errors()) == ["a", "b"]
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_the_lines_before_a_cut_in_gzip_data_are_delivered_and_the_cut_one_is_not(save):
    numbers = [f"{number:09}" for number in range(5000)]
    path = save(gzip.compress("\n".join(numbers).encode())[:5000])
    with pytest.raises(RecordError, match="cut short"):
        list(Dataset.from_text_lines(path))
    found = list(Dataset.from_text_lines(path).ignore_errors())
    assert len(found) > 1000
    assert found == numbers[: len(found)]


def test_what_is_not_text_is_refused(save):
    with pytest.raises(ConfigError, match="compression_type"):
        Dataset.from_text_lines(save("a\n"), "zip")
    with pytest.raises(InputError, match="compressed with xz"):
        list(Dataset.from_text_lines(save(b"\xfd7zXZ\x00")))
