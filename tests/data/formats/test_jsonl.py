import gzip
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchest.core.errors import InputError, RecordError
from torchest.data import Dataset
from torchest.data.formats import json_reader, json_rows, lines

ROWS = [
    {"id": 2**62 + 1, "name": "Zoé\u2028", "price": 1.5, "ok": True, "tags": ["a", "b"]},
    {"id": -3, "name": "2024-01-02", "price": 2, "ok": False, "tags": []},
]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def column_of(*values):
    """Lines that have these texts under the key `a`."""
    return "".join(f'{{"a": {value}}}\n' for value in values)


def listed(batch):
    return {n: own if isinstance(own, list) else own.tolist() for n, own in batch.items()}


def columns_in(files, **options):
    (batch,) = Dataset.from_jsonl(files, **options).batch(10**6)
    return listed(batch)


@pytest.fixture(params=["whole blocks", "single lines"])
def parser(request, monkeypatch):
    if request.param == "single lines":
        monkeypatch.setattr(json_rows.JsonBlock, "_is_regular", False)


@pytest.fixture
def short_sample(small_chunks, monkeypatch):
    monkeypatch.setattr(json_reader, "_SAMPLE_BYTES", 1)


CLEAN = jsonl(ROWS, ensure_ascii=False)
FORMS = {
    "clean": CLEAN,
    "escaped": jsonl(ROWS),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last line end": CLEAN[:-1],
    "blank lines": "\n" + CLEAN.replace("\n", "\n \t\r\n"),
    "spaces around": " " + CLEAN.replace("\n", " \n "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "keys in another order": jsonl([ROWS[0], dict(reversed(ROWS[1].items()))]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_the_same_columns(save, parser, form):
    assert columns_in(save(FORMS[form])) == COLUMNS


@pytest.mark.parametrize(
    ("values", "options", "dtype", "expected"),
    [
        ([1, 2**63 - 1], {}, torch.int64, [1, 2**63 - 1]),
        ([1, 2.5, "NaN", "-Infinity"], {}, torch.float32, [1, 2.5, math.nan, -math.inf]),
        ([1.0, "null"], {}, torch.float32, [1, math.nan]),
        ([1, "null"], {"defaults": {"a": -1}}, torch.int64, [1, -1]),
        ([1, "null"], {"defaults": {"a": 0.5}}, torch.float32, [1, 0.5]),
        ([123456781.0, 2.0], {}, torch.float64, [123456781, 2]),
        ([1e300, 0.5], {}, torch.float64, [1e300, 0.5]),
        ([2**53 + 1, "null"], {"defaults": {"a": 0}}, torch.int64, [2**53 + 1, 0]),
        ([2**64 + 1, 1], {}, "object", [str(2**64 + 1), "1"]),
        (['"007"', '"NaN"', "null"], {}, "object", ["007", "NaN", ""]),
        (["true", "null"], {"defaults": {"a": False}}, torch.bool, [True, False]),
        (["null"], {"defaults": {"a": 2}}, torch.float32, [2]),
        (["1.50", 7, '"x"', "true"], {"dtypes": {"a": str}}, "object", ["1.50", "7", "x", "true"]),
        (['"é"'], {"dtypes": {"a": bytes}}, "object", ["é".encode()]),
        (['"12"', "3.0", "1e2"], {"dtypes": {"a": "int32"}}, torch.int32, [12, 3, 100]),
        ([0, "true"], {"dtypes": {"a": bool}}, torch.bool, [False, True]),
        ([0.1], {"dtypes": {"a": "float64"}}, torch.float64, [0.1]),
    ],
)
def test_a_column_gets_a_type_that_keeps_its_values(save, parser, values, options, dtype, expected):
    (batch,) = Dataset.from_jsonl(save(column_of(*values)), **options).batch(9)
    assert str(batch["a"].dtype) == str(dtype)
    np.testing.assert_equal(batch["a"].tolist(), expected)


@pytest.mark.parametrize("values", [[1, "null"], [2**53 + 1, "null"], ["[1]", "[2, null]"]])
def test_a_missing_integer_is_an_error_and_does_not_change_the_type(save, parser, values):
    with pytest.raises(InputError, match=r"line 2: column 'a' .*defaults="):
        columns_in(save(column_of(*values)))


def test_lists_are_ragged_and_a_missing_one_is_empty(save, parser):
    path = save('{"a": [1, 2], "b": [0.5]}\n{"a": null, "b": [1, 2]}\n{"a": [9007199254740993]}\n')
    assert columns_in(path) == {"a": [[1, 2], [], [2**53 + 1]], "b": [[0.5], [1, 2], []]}
    assert columns_in(save(column_of('[null, "x"]', "[null]"))) == {"a": [["", "x"], [""]]}


@pytest.mark.parametrize(
    ("first", "line", "message"),
    [
        (1, '{"a": 1.5}', "this one is 1.5"),
        (1, '{"a": "1"}', "this one is '1'"),
        (1, '{"a": true}', "this one is True"),
        (1, '{"a": [1]}', r"this one is \[1\]"),
        (1, '{"a": {"b": 1}}', "this one is {'b': 1}"),
        (1, f'{{"a": {2**63}}}', f"this one is {2**63}"),
        (1, '{"a": 1e999999999}', "this one is 1e999999999"),
        (1, '{"a": NaN}', "this one is NaN"),
        (1, "{}", "has no value"),
        (1, '{"a": 1, "a": 2}', "the key 'a' twice"),
        (1, '{"a": null, "a": 2}', "the key 'a' twice"),
        (1, '{"a": 1}{"a": 2}', "Extra data at column 9"),
        (1, '{"a": 1', "not JSON"),
        (1, "null", "null, and not an object"),
        (1, "[" * 100_000, "nested too deeply"),
        (1.0, '{"a": 123456781}', "would turn 123456781"),
        (123456781.0, f'{{"a": {2**53 + 1}}}', "would be rounded"),
        (0.5, '{"a": 1e39}', "too large"),
        (0.5, '{"a": 1e999}', "too large"),
        ('"x"', '{"a": 1}', "this one is 1"),
        ('"x"', '{"a": "\\ud800"}', "holds str values"),
        ('"x"', '{"a": "\\udc00"}', "holds str values"),
        ('"x"', b'{"a": "\xe9"}', "not UTF-8"),
        ("[1]", '{"a": 1}', "Put it in a list"),
        ("[1]", '{"a": [1, [2]]}', r"this one is \[1, \[2\]\]"),
        ("[1]", '{"a": [1, null]}', "has no value"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_later_row_that_does_not_fit_is_named_and_can_be_skipped(
    save, short_sample, first, line, message
):
    good, line = column_of(*[first] * 10).encode(), line.encode() if type(line) is str else line
    dataset = Dataset.from_jsonl(save(good + b"\n" + line + b"\n" + good))
    with pytest.raises(RecordError, match=f"line 12: .*{message}"):
        list(dataset)
    (batch,) = dataset.ignore_errors(max_errors=1).batch(99)
    assert listed(batch) == {"a": [json.loads(str(first))] * 20}


def test_bad_rows_among_the_first_change_no_type(save):
    text = '{"a": "x", "b": 0.5}\n{"b": \n[1]\n' + jsonl([{"a": 1, "b": 2}] * 3)
    dataset = Dataset.from_jsonl(save(text))
    with pytest.raises(RecordError, match="line 1: column 'a' holds int64"):
        list(dataset)
    (batch,) = dataset.ignore_errors().batch(9)
    assert listed(batch) == {"a": [1] * 3, "b": [2] * 3}
    assert batch["b"].dtype == torch.int64


def test_an_object_may_not_span_lines_to_make_up_for_two_on_a_line(save):
    text = '{"a": 1}\n{"a": 2}{"a": 3}\n{"a":\n4}\n'
    assert [row["a"] for row in Dataset.from_jsonl(save(text)).ignore_errors()] == [1]


def test_a_first_line_above_the_limit_is_one_bad_row(save, short_sample, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 100)
    dataset = Dataset.from_jsonl(save(column_of(f'"{"x" * 500}"', 1, 2)))
    with pytest.raises(RecordError, match="line 1: this line is longer than the limit"):
        list(dataset)
    assert [row["a"] for row in dataset.ignore_errors()] == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        (json.dumps(ROWS), "line 1: this is a list, and not an object"),
        (json.dumps(ROWS[0], indent=2), "line 1: this is not JSON"),
        ("a,b\n1,2\n", "line 1: this is not JSON"),
        ("{}\n", "no columns"),
        (column_of('{"b": 1}'), "'a' holds objects"),
        (column_of("[[1]]"), "'a' holds lists of lists"),
        (column_of('[{"b": 1}]'), "'a' holds lists of objects"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_at_once(save, content, message):
    with pytest.raises(InputError, match=message):
        Dataset.from_jsonl(save(content))


def test_keys_that_are_not_chosen_may_hold_anything(save, parser, caplog):
    text = '{"a": 1, "b": {"a": [[2]]}, "b": 3}\n{"c": 1e999, "a": 4}\n'
    assert columns_in(save(text), columns=["a"]) == {"a": [1, 4]}
    assert not caplog.text
    with pytest.raises(InputError, match=r"no column 'aa'\. Did you mean 'a'"):
        Dataset.from_jsonl(save(text), columns=["aa"])


def test_a_key_that_comes_late_is_reported_or_can_be_declared(save, short_sample, caplog):
    path = save(column_of(*range(20)) + '{"a": 20, "b": 5}\n')
    found = columns_in(path, dtypes={"b": int}, defaults={"b": -1})
    assert (found["b"], caplog.text) == ([-1] * 20 + [5], "")
    assert columns_in(path) == {"a": list(range(21))}
    assert "line 21: the key 'b' is left out" in caplog.text


def test_a_file_without_one_of_the_keys_is_reported(save, caplog):
    paths = [save('{"a": 1, "b": "x"}\n', "1.jsonl"), save('{"a": 2}\n', "2.jsonl")]
    assert columns_in(paths) == {"a": [1, 2], "b": ["x", ""]}
    assert "2.jsonl: none of the first 1 rows has a value for 'b'" in caplog.text


def test_partition_folders_are_columns(tmp_path):
    for day in (1, 2):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}/a.jsonl").write_text(column_of(10 * day))
    assert columns_in(tmp_path) == {"a": [10, 20], "day": [1, 2]}


VALUES = ["1", "-0.0", "2.0", "0.1", "1e3", "16777217", str(2**53 + 1), str(2**63), "1e999", "NaN"]
VALUES += ["Inf", "01", "null", "true", '"1"', '"\\u00e9\\n"', '"\\udc00"', "[]", "[1]", "[null]"]
VALUES += ['["x"]', "[[]]", "{}", '1, "a": 1', '1, "c": [{"a": 2}]']


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.lists(st.sampled_from(VALUES), min_size=1, max_size=3),
    st.sampled_from([None, int, float, "float64", str, bytes, bool]),
)
def test_both_parsers_give_the_same_rows(values, dtype):
    def outcome(path):
        try:
            rows = Dataset.from_jsonl(path, columns=["a"], dtypes=dtype and {"a": dtype})
            return [repr(listed(batch)) for batch in rows.ignore_errors().batch(9)]
        except InputError as error:
            return type(error)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (path := Path(folder, "a.jsonl")).write_text(column_of(*values))
        whole = outcome(path)
        patch.setattr(json_rows.JsonBlock, "_is_regular", False)
        assert whole == outcome(path)
