import csv
import gzip
import io
import os
import signal
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cluster import wait_for
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data import Dataset
from torchest.data.formats import csv_reader, storage

quick = settings(derandomize=True, deadline=None, max_examples=100)

CLEAN = "id,full_name,price,count\n007,Zoé,1.5,3\n120,Bo Li,-20.25,40\n"
COLUMNS = {
    "id": ["007", "120"],
    "full_name": ["Zoé", "Bo Li"],
    "price": [1.5, -20.25],
    "count": [3, 40],
}
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def columns_in(files, **options):
    (batch,) = Dataset.from_csv(files, **options).batch(10**6)
    return {name: column.tolist() for name, column in batch.items()}


FORMS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig")),
    "two gzips joined": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "spaces and quotes": '"' + CLEAN.replace(",", '" , "').replace("\n", '"\n"')[:-1],
    "empty rows": f"\n{HEADER},,,\n{ROWS[0]}\n  \n{ROWS[1]},,,\n\n",
    "only separators": f"{HEADER},,,\n{ROWS[0]}{ROWS[1]}",
    "title": "Prices, by customer\n\n" + CLEAN,
    "title with separators": "Prices;;;\nMade by;Ann;;\n;;;\n" + SEMICOLONS,
    "grouped columns": "Customer,,Order,\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "pandas index": f",{HEADER}0,{ROWS[0]}1,{ROWS[1]}",
    "signs": CLEAN.replace("1.5", "+1.5").replace("-20", "−20"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(save, form):
    assert columns_in(save(FORMS[form])) == COLUMNS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "line 2: .*encoding=", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16-le"), "encoding='utf-16-le'", {"encoding": "utf-16-le"}),
        ("".join(ROWS), "line 1: .*column_names=", {"column_names": list(COLUMNS)}),
        (CLEAN + "# the end\n", "line 4: .*comment=", {"comment": "#"}),
        ("a,long,title,1\n" + CLEAN, "line 1: .*skip_lines=", {"skip_lines": 1}),
    ],
)
def test_the_error_names_the_option_that_makes_a_file_readable(save, content, message, options):
    with pytest.raises(InputError, match=message):
        columns_in(save(content))
    assert columns_in(save(content), **options) == COLUMNS


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a;b\n1,250;x\n", {"decimal": ","}, [1.25]),
        ("a;b\n1,250;x\n", {"thousands": ","}, [1250]),
        ("a;b\n1.250;x\n", {"decimal": "."}, [1.25]),
        ("a;b\n1.250;x\n2,5;y\n", {"thousands": "."}, [1250, 2.5]),
        ('a,b\n"1,5",x\n', {"decimal": ","}, [1.5]),
        ('a,b\n"1,5",x\n', {"dtypes": {"a": str}}, ["1,5"]),
        ("a,b\n1\u00a0250 000,x\n", {"thousands": " "}, [1250000]),
        ("a\n1,5\n2,5\n", {"decimal": ","}, [1.5, 2.5]),
        ("a,b\n1,x\n2,x\n?,x\n", {"na_values": ["?"], "defaults": {"a": -1}}, [1, 2, -1]),
        ("a;b,c\n1;2,3\n", {"delimiter": ";", "columns": ["a"]}, [1]),
        ("a,b\n$5,x\n7 %,y\n", {"dtypes": {"a": str}}, ["$5", "7 %"]),
        ("a,,b,c\n1,2,3,4\n", {"columns": ["a"]}, [1]),
        ("a,2024\n1,2\n", {"header": True}, [1]),
    ],
)
def test_what_is_ambiguous_is_not_guessed(save, content, options, expected):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        columns_in(save(content))
    assert columns_in(save(content), **options)["a"] == expected


def test_types_follow_from_the_cells(save):
    path = save(
        "int,float,bool,gap,big_gap,huge,country,nothing\n"
        f"1,1e3,TRUE,1,{2**24 + 1},{2**63},NA,\n"
        "-2,2,false,NA,,1,SE,\n"
    )
    (batch,) = Dataset.from_csv(path).batch(2)
    numeric = [torch.int64, torch.float32, torch.bool, torch.float32, torch.float64]
    assert [column.dtype for column in batch.values()] == [*numeric, object, object, object]
    assert repr([column.tolist() for column in batch.values()]) == repr(
        [
            *([1, -2], [1000.0, 2.0], [True, False], [1.0, torch.nan], [2.0**24 + 1, torch.nan]),
            *([str(2**63), "1"], ["NA", "SE"], ["", ""]),
        ]
    )


def test_options_choose_columns_types_defaults_and_labels(save):
    path = save("ID, Hours Per-Week ,City,Y,unused,unused\n007,2.0,,no,,\n8,,Oslo,yes.,,\n")
    ((features, labels),) = Dataset.from_csv(
        path,
        columns=["city", "hours_per_week", "id"],
        dtypes={"id": torch.int32, "hours_per_week": int},
        defaults={"hours_per_week": 40, "city": "?"},
        label="y",
        label_vocabulary={"no": 0, "yes": 1, "yes.": 1},
    ).batch(2)
    assert [(name, column.tolist()) for name, column in features.items()] == [
        ("city", ["?", "Oslo"]),
        ("hours_per_week", [2, 40]),
        ("id", [7, 8]),
    ]
    assert (features["id"].dtype, labels.tolist()) == (torch.int32, [0, 1])


def test_files_may_differ_in_layout_but_never_in_types(save, tmp_path):
    save("", "0.csv")
    save("id,price\n", "1.csv")
    save("id,price\n007,1.5\n", "2.csv")
    save("Report\nPRICE;Extra;Id\n2;x;12\n", "3.csv")
    save("price\tid\n0,25\t3\n", "4.csv")
    assert columns_in(tmp_path) == {"id": ["007", "12", "3"], "price": [1.5, 2, 0.25]}
    assert {row["price"].dtype for row in Dataset.from_csv(tmp_path)} == {torch.float32}
    save("id,cost\n1,2\n", "5.csv")
    with pytest.raises(InputError, match=r"5\.csv, line 1: there is no column 'price'"):
        columns_in(tmp_path)


def test_column_names_replace_a_header_and_never_swallow_a_row(save):
    names = list(COLUMNS)
    assert columns_in(save(CLEAN), column_names=names) == COLUMNS
    assert columns_in(save("a,b,c,d\n" + "".join(ROWS)), column_names=names, header=True) == COLUMNS
    with pytest.raises(InputError, match="line 1: expected 4 cells"):
        columns_in(save("junk\n" + "".join(ROWS)), column_names=names)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"1.5,a,x", r"column 'n' holds int64 .*'1\.5'.*dtypes="),
        (b"007,a,x", "column 'n' .*lose its zeros"),
        (b"0x10,a,x", "column 'n' .*'0x10'"),
        (b"9" * 19 + b",a,x", "column 'n' holds int64"),
        (b",a,x", "column 'n' has no value.*defaults="),
        (b"1,,x", "column 'y' has no value"),
        (b"1,b,x", "the label 'b' is not in label_vocabulary"),
        (b"1,a", "expected 3 cells .* found 2"),
        (b"1,a,x,x", "expected 3 cells .* found 4"),
        (b"1,a,\xe9", "this is not UTF-8"),
        (b'1,a,"x', "a quote is opened and never closed"),
        (b'1,a,"x\n2,a,"y"', "a cell opens a quote that does not close"),
    ],
)
def test_a_bad_row_far_into_a_file_is_named_by_its_line(save, small_chunks, end, bad, message):
    above = ("Title\nn,y,text\n" + '1,a,"two\nlines"\n\n' * 20).replace("\n", end)
    path = save(above.encode() + bad + f"{end}2,a,x{end}".encode())
    with pytest.raises(InputError, match=rf"a\.csv, line 63: {message}"):
        list(Dataset.from_csv(path, label="y", label_vocabulary=["a"]).batch(7))


def test_a_long_first_row_still_decides_the_types(save, small_chunks):
    text = "line\n" * 50 + "end"
    assert columns_in(save(f'a,b\n"{text}",1\n')) == {"a": [text], "b": [1]}
    assert columns_in(save(f'"{text}",1\n'), column_names=["a", "b"]) == {"a": [text], "b": [1]}


def test_a_record_above_the_limit_is_refused(save, small_chunks, monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_RECORD_BYTES", 500)
    assert columns_in(save("a,b\n" + "x" * 400 + ",y\n")) == {"a": ["x" * 400], "b": ["y"]}
    with pytest.raises(InputError, match="line 3: this record is longer than the limit"):
        columns_in(save('a,b\nx,y\n"' + "x,y\n" * 200))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n,,\n", "is empty"),
        (b"PK\x03\x04...", "Excel workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("a,a\nx,y\n", "columns 1, 2 are all called 'a'"),
        ('"a,b\nx,y\n', "line 1: a quote is opened"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_at_once(save, content, message):
    with pytest.raises(InputError, match=message):
        Dataset.from_csv(save(content))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": ["prise"]}, InputError, "no column 'prise'. Did you mean 'price'"),
        ({"dtypes": {"prise": int}}, InputError, "no column 'prise'"),
        ({"columns": ["ID"], "dtypes": {"id": int}}, ConfigError, "'id' and 'ID'"),
        ({"dtypes": [int]}, ConfigTypeError, "dict by column name"),
        ({"defaults": {"count": "none"}}, ConfigError, "its default cannot be 'none'"),
        ({"label_vocabulary": ["a"]}, ConfigError, "needs label"),
        ({"label": "id", "label_vocabulary": ["a", "a"]}, ConfigError, "distinct labels"),
        ({"header": False}, ConfigError, "needs column_names"),
        ({"header": 0}, ConfigError, "skip_lines"),
        ({"delimiter": ", "}, ConfigError, "must be one character"),
        ({"decimal": ",", "thousands": ","}, ConfigError, "thousands cannot be"),
        ({"encoding": "ansii"}, ConfigError, "no encoding"),
    ],
)
def test_a_bad_option_is_explained(save, options, error, message):
    with pytest.raises(error, match=message):
        Dataset.from_csv(save(CLEAN), **options)


cells = st.text('ab é,;"\n#', max_size=6).map(str.strip)


@quick
@given(
    st.lists(st.tuples(cells, cells).filter(any), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 50),
    st.sampled_from(["", " "]),  # a line of spaces, which Arrow cannot split
)
def test_reads_what_the_csv_module_writes(rows, delimiter, quoting, end, block, last):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end)
    writer.writerows([("x", "y"), *rows])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "BLOCK_BYTES", block)
        Path(folder, "a").write_bytes((text.getvalue() + last).encode())
        found = columns_in(folder, delimiter=delimiter)
    assert list(zip(found["x"], found["y"], strict=True)) == rows


@settings(quick, max_examples=200)
@given(
    st.text('a1,,;" .\n\n\r\0', max_size=24), st.sampled_from([{}, {"column_names": ["x", "y"]}])
)
def test_any_text_is_read_or_refused_alike_in_chunks_of_any_size(text, options):
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "a").write_bytes(text.encode())
        for block in (1, 7, 100):
            patch.setattr(storage, "BLOCK_BYTES", block)
            try:
                outcomes.append(repr(list(Dataset.from_csv(folder, **options))))
            except InputError:
                outcomes.append(None)
    assert len(set(outcomes)) == 1


@pytest.mark.skipif("TORCHEST_CENSUS_DIR" not in os.environ, reason="needs TORCHEST_CENSUS_DIR")
@pytest.mark.parametrize(
    ("name", "rows", "junk"), [("adult.data", 32561, 0), ("adult.test", 16281, 1)]
)
def test_reads_the_census_files_as_pandas_does(name, rows, junk):
    path = Path(os.environ["TORCHEST_CENSUS_DIR"], name)
    names = [f"column{number}" for number in range(15)]
    found = columns_in(path, column_names=names, comment="|", na_values=["?"])
    expected = pd.read_csv(path, names=names, skiprows=junk, skipinitialspace=True, na_values="?")
    assert len(expected) == rows
    assert found == expected.fillna("").to_dict("list")


@pytest.mark.processes
def test_a_signal_that_is_handled_does_not_cancel_a_read(tmp_path, cluster):
    """Arrow's `read_csv` takes SIGTERM over, so a preemption would end the job without a save."""
    (tmp_path / "rows.csv").write_text("a,b\n" + "1,two\n" * 300_000)

    def read():
        signal.signal(signal.SIGTERM, lambda *_: None)
        (tmp_path / "listening").touch()
        rows = sum(len(b["a"]) for b in Dataset.from_csv(tmp_path / "rows.csv").batch(10_000))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return rows

    reader = cluster().spawn("reader", read)
    wait_for((tmp_path / "listening").exists, "the handler")
    while reader.process.wait(0.002) is None:
        reader.signal(signal.SIGTERM)
    assert reader.result() == 300_000
