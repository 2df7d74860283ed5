import gzip

import pytest

from torchest import feature_column as fc
from torchest.core.errors import ConfigError

TEXT = "007\ngrün\nblue\n"


def read(tmp_path, data, **options):
    (tmp_path / "words").write_bytes(data)
    return fc.categorical_column_with_vocabulary_file("s", tmp_path / "words", **options)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\r\n").encode(),
        (TEXT + "\n \n").encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["bom", "utf-16", "cr", "cr-cr-lf", "blank-last-lines", "gzip"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    layer = fc.DenseFeatures([fc.indicator_column(read(tmp_path, data))])
    assert layer({"s": ["007", "grün", "blue"]}).tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TEXT.encode("cp1252"), {}, "Line 2 .* is not UTF-8"),
        (TEXT.encode("utf-16-le"), {}, "is not UTF-8"),
        (b"a\n\nb\n", {}, "Line 2 .* is empty"),
        (b"a\nb\na\n", {}, "'a' on both line 1 and line 3"),
        (b"1\n2.5\n", {"dtype": int}, "Line 2 .* '2.5', which is not an integer"),
        (b"", {}, "has 0 entries"),
        (gzip.compress(TEXT.encode())[:-9], {}, "cannot be read"),
    ],
    ids=["cp1252", "utf-16-unmarked", "gap", "repeat", "not-integer", "empty", "cut-gzip"],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, options, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, data, **options)


def test_spaces_around_an_entry_are_kept_with_a_warning(tmp_path, caplog):
    assert read(tmp_path, b"New York\nOslo \n").vocabulary == ("New York", "Oslo ")
    assert "Line 2" in caplog.text


def test_a_set_is_refused_because_its_order_differs_between_processes():
    with pytest.raises(ConfigError, match="whose order gives the ids"):
        fc.categorical_column_with_vocabulary_list("s", {"a", "b"})
