"""What the CSV reader has to guess is warned of or refused, and an option settles it."""

import csv
import io
import re

import pytest

from tests.data.formats.test_csv import columns_in
from torchest.core.errors import ConfigError, InputError
from torchest.data.formats import header, storage
from torchest.data.formats.csv_text import CsvDialect

REVIEWS = 'id\ttext\ty\n1\tfine\t0\n2\t"so it begins\t0\n3\tplain\t0\n4\ta 27"\t1\n'


@pytest.mark.parametrize(
    ("content", "expected", "warning", "options"),
    [
        ("a\tb\n1,5\tx\n", {"a": [1.5], "b": ["x"]}, "line 2: .*decimal=','", {"decimal": ","}),
        ("Report\n\na,b\n1,x\n", {"a": [1], "b": ["x"]}, "skip_lines=2", {"skip_lines": 2}),
        (
            'a,b\nu,"x\ny,z"\n',
            {"a": ["u"], "b": ["x\ny,z"]},
            "line 2: a quote joins 2 lines.*quote=None",
            {"quote": '"'},
        ),
    ],
    ids=["decimal comma", "title", "quotes"],
)
def test_a_guess_warns_once_and_names_its_option(save, caplog, content, expected, warning, options):
    path = save(content)
    assert columns_in(path, **options) == expected
    assert not caplog.messages
    assert columns_in(path) == columns_in(path) == expected
    (message,) = caplog.messages
    assert re.search(warning, message)


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1.5,x\n",
        "a;b\n1.5;x\n",
        "a\tb\n1\tx,y\n",
        'a,b,c\n1,"Dear Ann,\nthanks, and bye",0\n',
        "a\nx\ny\n",
        ",a\n0,1\n1,2\n",
    ],
)
def test_a_plain_file_gets_no_warning(save, caplog, content):
    assert "a" in columns_in(save(content))
    assert not caplog.messages


def test_a_name_in_another_spelling_warns_and_another_name_is_refused(save, caplog):
    path = save("f_11,Zip Code\n1,2\n")
    with pytest.raises(InputError, match=r"no column 'f_1_1'\. Did you mean 'f_11'"):
        columns_in(path, columns=["f_1_1"])
    assert columns_in(path, columns=["zip_code"]) == {"zip_code": [2]}
    assert "reading the column 'Zip Code' as 'zip_code'" in caplog.text


def test_one_column_never_stands_in_for_another_that_a_file_lacks(save, tmp_path):
    save("userid,user_id\n1,2\n", "1.csv")
    save("userid\n3\n", "2.csv")
    with pytest.raises(InputError, match=r"2\.csv, line 1: there is no column 'user_id'"):
        columns_in(tmp_path)
    assert columns_in(tmp_path, defaults={"user_id": 0}) == {"userid": [1, 3], "user_id": [2, 0]}


@pytest.mark.parametrize("delimiter", "\t;|")
def test_lists_of_ids_do_not_become_fractions(save, delimiter):
    path = save("ids y\n12,7 0\n3,10 1\n3,1 0\n".replace(" ", delimiter))
    with pytest.raises(InputError, match=r"line 3: 3,10 .*decimal=','.*dtypes=\{'ids': str\}"):
        columns_in(path)
    assert columns_in(path, dtypes={"ids": str})["ids"] == ["12,7", "3,10", "3,1"]


def test_a_column_of_lists_keeps_its_header(save):
    genres = ["Action|Comedy", "Drama|War", "Crime|Drama"]
    path = save("\n".join(["genres", *genres]))
    with pytest.raises(InputError, match="If line 1 is the header, pass skip_lines=0"):
        columns_in(path)
    assert columns_in(path, skip_lines=0) == columns_in(path, delimiter=",") == {"genres": genres}


@pytest.mark.parametrize("delimiter", ["\t", "|", "\x01", "::"])
def test_stray_quotes_do_not_join_rows(save, delimiter):
    path = save(REVIEWS.replace("\t", delimiter))
    with pytest.raises(InputError, match=r"line 3: .*quote=None"):
        columns_in(path, delimiter=delimiter)
    assert columns_in(path, delimiter=delimiter, quote=None) == {
        "id": [1, 2, 3, 4],
        "text": ["fine", '"so it begins', "plain", 'a 27"'],
        "y": [0, 0, 0, 1],
    }


@pytest.mark.parametrize("delimiter", ["\x01", "::", "||", "~|~", "¦", " "])
@pytest.mark.parametrize("title", ["A,b:c", '"A,b:c"'])
def test_other_delimiters(save, delimiter, title):
    path = save(f"1 {title} x|y\n2 é z\n".replace(" ", delimiter))
    found = columns_in(path, delimiter=delimiter, column_names=["id", "title", "tags"])
    assert found == {"id": [1, 2], "title": ["A,b:c", "é"], "tags": ["x|y", "z"]}


def test_another_quote(save):
    assert columns_in(save("a,b\n'it''s, \"so',1\n"), quote="'") == {"a": ["it's, \"so"], "b": [1]}


def test_text_keeps_its_spaces_on_request_and_numbers_never_do(save):
    path = save('n, s\n 1, Private\n2 ," Private"\n3,\xa0Private\xa0\n')
    assert columns_in(path) == {"n": [1, 2, 3], "s": ["Private"] * 3}
    assert columns_in(path, trim=False) == {
        "n": [1, 2, 3],
        "s": [" Private", " Private", "\xa0Private\xa0"],
    }


def test_blank_rows_are_rows_on_request(save):
    assert columns_in(save("a\nx\n\ny\n"), skip_blank_rows=False) == {"a": ["x", "", "y"]}
    found = columns_in(save("a,b\nx,u\n,\n\ny,v\n"), skip_blank_rows=False)
    assert found == {"a": ["x", "", "y"], "b": ["u", "", "v"]}


@pytest.mark.parametrize(
    "options", [{"quote": "ab"}, {"quote": False}, {"trim": "no"}, {"delimiter": '"'}]
)
def test_a_bad_dialect_is_refused(save, options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))} must be"):
        columns_in(save("a,b\n1,2\n"), **options)


def test_finding_a_column_does_not_go_through_all_the_names(save, monkeypatch):
    names, normalized, normalize = [f"C{n}" for n in range(200)], [], header.normalize_name
    monkeypatch.setattr(header, "normalize_name", lambda n: normalized.append(n) or normalize(n))
    path = save(",".join(names) + "\n" + ",".join(map(str, range(200))))
    found = columns_in(path, columns=[name.lower() for name in names])
    assert found == {f"c{n}": [n] for n in range(200)}
    assert len(normalized) < 20 * len(names)


def test_a_long_cell_is_not_scanned_again_for_each_block(save, monkeypatch):
    scanned, complete = [], CsvDialect.complete

    def counted(self, text, line):
        scanned.append(len(text))
        return complete(self, text, line)

    monkeypatch.setattr(CsvDialect, "complete", counted)
    monkeypatch.setattr(storage, "BLOCK_BYTES", 64)
    cell, text = 'a "line", and\n' * 2000 + "the end", io.StringIO()
    csv.writer(text).writerows([("text", "y"), (cell, 1)])
    assert columns_in(save(text.getvalue())) == {"text": [cell], "y": [1]}
    assert sum(scanned) < 10 * len(cell)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_header_of_a_second_file_among_the_rows_is_named(save, caplog, encoding):
    columns_in(save("a,b\nx,b\na,y\n", "plain.csv"))
    assert not caplog.messages
    columns_in(save("a,b\nx,y\n".encode(encoding) * 2))
    (message,) = caplog.messages
    assert "line 3 repeats the header" in message
