"""Generated tables must read as pyarrow and pandas read them, or get a warning or an error.

TORCHEST_EXAMPLES sets the number of cases for each test.
"""

import contextlib
import csv
import datetime
import gzip
import io
import logging.handlers
import math
import os
import tempfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from torchest.core.errors import ConfigError, InputError
from torchest.data import Dataset, TFRecordWriter, VarLenFeature, serialize_example
from torchest.data.formats import csv_reader, storage

EXAMPLES = int(os.environ.get("TORCHEST_EXAMPLES", "150"))
generated = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
pytestmark = pytest.mark.timeout(180 + EXAMPLES)

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"}
WORDS = ["NA", "null", "007", "12,7", "3,10", "a|b", "true", "1e5", "x;y", '27"', '"so', "=1", "é"]


def near(*bases):
    return st.builds(int.__add__, st.sampled_from(bases), st.integers(-3, 9))


IDS = near(0, 2**24, 123456781, 2**53, 2**62, -(2**40))
TEXT = st.text('ab1 é,;|\t"\n\xa0#:', max_size=6) | st.sampled_from(WORDS)
KINDS = {  # the values of each kind of column, and its Arrow type
    "count": (st.integers(-99, 99), pa.int32()),
    "id": (IDS, pa.int64()),
    "unsigned id": (near(9, 2**63), pa.uint64()),
    "float id": (IDS.map(float), pa.float64()),
    "decimal id": ((IDS | near(10**25)).map(Decimal), pa.decimal128(38, 0)),
    "scaled id": (IDS.map(Decimal), pa.decimal128(38, 10)),
    "money": (st.decimals(-(10**8), 10**8, places=2), pa.decimal128(12, 2)),
    "measurement": (st.floats(-1e6, 1e6) | st.sampled_from([1e300, 6e23, math.inf]), pa.float64()),
    "flag": (st.booleans(), pa.bool_()),
    "zip": (st.integers(0, 99999).map("{:05}".format), pa.string()),
    "text": (TEXT, pa.string()),
    "day": (st.dates(datetime.date(1990, 1, 1), datetime.date(2030, 1, 1)), pa.date32()),
}
LISTS = {
    "ids": (st.lists(IDS, max_size=3), pa.list_(pa.int64())),
    "float ids": (st.lists(IDS.map(float), max_size=3), pa.list_(pa.float64())),
    "pair": (st.lists(IDS.map(float), min_size=2, max_size=2), pa.list_(pa.float64(), 2)),
    "tags": (st.lists(TEXT, max_size=3), pa.list_(pa.string())),
    "binary": (st.binary(max_size=3), pa.binary()),
}


@st.composite
def tables(draw, kinds):
    """An Arrow table whose columns are named for their kinds, and the rows where files end."""
    rows, columns = draw(st.integers(1, 12)), {}
    for kind in draw(st.lists(st.sampled_from(list(kinds)), min_size=1, max_size=4, unique=True)):
        values, arrow_type = kinds[kind]
        gaps = kind != "pair" and draw(st.integers(0, 3)) == 3
        cells = st.lists(values | st.none() if gaps else values, min_size=rows, max_size=rows)
        columns[kind] = pa.array(draw(cells), arrow_type)
    return pa.table(columns), sorted(draw(st.lists(st.integers(0, rows), max_size=2)))


def parts(table, cuts):
    return [table[a:b] for a, b in zip([0, *cuts], [*cuts, len(table)], strict=True)]


@contextlib.contextmanager
def scratch(block):
    """A new folder, whose files are read `block` bytes at a time."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "BLOCK_BYTES", block)
        patch.setattr(csv_reader, "_SAMPLE_BYTES", max(block, 64))
        yield Path(folder)


def read(make, batch_size):
    """The columns of the dataset that `make` gives, or None after a warning or a refusal."""
    handler = logging.handlers.BufferingHandler(100)
    handler.setLevel(logging.WARNING)
    logging.getLogger("torchest").addHandler(handler)
    try:
        batches = list(make().batch(batch_size))
    except (InputError, ConfigError):
        event("refused")
        return None
    finally:
        logging.getLogger("torchest").removeHandler(handler)
    event("warned" if handler.buffer else "compared")
    columns = {}
    for name in batches[0] if batches else ():
        assert len({getattr(batch[name], "dtype", list) for batch in batches}) == 1
        pieces = [b[name] if isinstance(b[name], list) else b[name].tolist() for b in batches]
        columns[name] = [value for piece in pieces for value in piece]
    return None if handler.buffer else columns


def assert_same(name, found, expected):
    """Measurements may be rounded to float32. Nothing else may change."""
    if isinstance(found, list):
        for one, other in zip(found, expected or [], strict=True):
            assert_same(name, one, other)
    elif isinstance(found, str) and isinstance(expected, Decimal):
        assert Decimal(found) == expected
    elif isinstance(found, (str, bytes)):
        assert found == (
            str(expected) if isinstance(expected, datetime.date) else expected or found[:0]
        )
    elif found is None or found is pd.NA or found != found:
        assert expected in (None, *MISSING) or expected != expected
    elif isinstance(found, bool) and isinstance(expected, str):
        assert str(found).lower() == expected.lower()
    elif "id" in name or name == "pair":
        written_as_float = isinstance(expected, str) and "e" in expected
        assert found == (float(expected) if written_as_float else Decimal(expected))
    else:
        assert found == pytest.approx(float(expected), rel=2e-7, abs=1e-37)


def assert_columns(found, expected):
    if found is not None:
        assert list(found) == [name for name, values in expected.items() if values]
        for name, values in found.items():
            assert_same(name, values, expected[name])


def csv_text(table, writer, delimiter, end):
    if writer == "pyarrow":
        pyarrow.csv.write_csv(
            table, data := io.BytesIO(), pyarrow.csv.WriteOptions(delimiter=delimiter)
        )
        return data.getvalue().decode()
    if writer == "pandas":
        return table.to_pandas().to_csv(sep=delimiter, index=False, lineterminator=end)
    rows = [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
    quoting = csv.QUOTE_ALL if writer == "quote all" else csv.QUOTE_MINIMAL
    csv.writer(
        text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=end
    ).writerows(rows)
    return text.getvalue()


def cells_in(text, names, delimiter, quoted):
    """The cells as pyarrow and pandas read them, which must agree."""
    by_arrow = pyarrow.csv.open_csv(
        pa.BufferReader(text.encode()),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=delimiter, quote_char='"' if quoted else False, newlines_in_values=True
        ),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).read_all()
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    frame = pd.read_csv(
        io.StringIO(text), sep=delimiter, dtype=str, na_filter=False, quoting=quoting
    )
    arrow_rows, pandas_rows = (
        [list(row.values()) for row in rows if "".join(row.values()).strip()]
        for rows in (by_arrow.to_pylist(), frame.to_dict("records"))
    )
    assert arrow_rows == pandas_rows
    return arrow_rows


BLOCKS = st.sampled_from([16, 100, 1 << 20])
BATCHES = st.integers(1, 13)


@generated
@given(
    tables(KINDS),
    st.sampled_from(["pandas", "pyarrow", "minimal", "quote all"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress]),
    st.booleans(),
    BLOCKS,
    BATCHES,
)
def test_csv_files(drawn, writer, delimiter, end, encoding, compress, trim, block, batch_size):
    names, rows = drawn[0].column_names, []
    with scratch(block) as folder:
        for number, part in enumerate(parts(*drawn)):
            text = csv_text(part, writer, delimiter, end)
            (folder / str(number)).write_bytes(compress(text.encode(encoding)))
            rows += cells_in(text, names, delimiter, quoted=True)
        stated = {"delimiter": delimiter, "quote": '"', "skip_lines": 0, "trim": trim}
        dtypes = dict.fromkeys(names, str)
        as_text = read(lambda: Dataset.from_csv(folder, dtypes=dtypes, **stated), batch_size)
        guessed = read(lambda: Dataset.from_csv(folder, trim=trim), batch_size)
    expected = {n: [r[at].strip() if trim else r[at] for r in rows] for at, n in enumerate(names)}
    assert as_text == (expected if rows else {})
    for name, values in (guessed or {}).items():
        if not isinstance(values[0], str):
            expected[name] = [cell.strip() for cell in expected[name]]
    assert_columns(guessed, expected)


@generated
@given(
    st.lists(st.sampled_from(["so", '"so', 'it"', '"', 'a "b" c', "a,b"]), min_size=1, max_size=8),
    st.sampled_from(["\t", "|", "\x01", "::"]),
    st.permutations(["id", "text", "y"]),
    BLOCKS,
)
def test_files_that_are_written_without_quoting(texts, delimiter, names, block):
    columns = {"id": list(map(str, range(len(texts)))), "text": texts, "y": ["1"] * len(texts)}
    lines = [names, *zip(*(columns[name] for name in names), strict=True)]
    text = "".join(delimiter.join(line) + "\n" for line in lines)
    rows = cells_in(text.replace(delimiter, "\t"), names, "\t", quoted=False)
    expected = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    with scratch(block) as folder:
        (folder / "a").write_text(text)
        unquoted = read(lambda: Dataset.from_csv(folder, delimiter=delimiter, quote=None), 5)
        guessed = read(lambda: Dataset.from_csv(folder, delimiter=delimiter), 5)
    assert unquoted is not None
    assert_columns(unquoted, expected)
    assert_columns(guessed, expected)


@generated
@given(
    tables(KINDS | LISTS),
    st.integers(1, 12),
    st.sampled_from(["none", "snappy", "zstd"]),
    st.booleans(),
    BLOCKS,
    BATCHES,
)
def test_parquet_files(drawn, group, compression, partitioned, block, batch_size):
    with scratch(block) as folder:
        for number, part in enumerate(parts(*drawn)):
            path = folder / (f"part={number}/0" if partitioned else str(number))
            path.parent.mkdir(exist_ok=True)
            pq.write_table(part, path, row_group_size=group, compression=compression)
        (folder / "_SUCCESS").touch()
        assert_columns(
            read(lambda: Dataset.from_parquet(folder), batch_size),
            pq.read_table(folder).to_pydict(),
        )


@generated
@given(tables(KINDS | LISTS), st.sampled_from([None, pd.ArrowDtype]), BATCHES)
def test_tables_in_memory(drawn, types, batch_size):
    table = pa.concat_tables(parts(*drawn))
    assert_columns(read(lambda: Dataset.from_arrow(table), batch_size), table.to_pydict())
    frame = table.to_pandas(types_mapper=types)
    expected = pa.Table.from_pandas(frame).to_pydict()
    assert_columns(read(lambda: Dataset.from_pandas(frame), batch_size), expected)


@generated
@given(
    tables(
        {kind: (KINDS | LISTS)[kind] for kind in ("id", "float id", "measurement", "pair", "ids")}
    ),
    st.sampled_from(["lists", "lists with NaN", "arrow", "pandas"]),
)
def test_slices_of_columns(drawn, form):
    table, _ = drawn
    columns = expected = table.to_pydict()
    if form == "lists with NaN":
        columns = {n: [math.nan if v is None else v for v in vs] for n, vs in expected.items()}
    elif form != "lists":
        table = table.select([name for name in expected if name not in LISTS])
        frame, expected = (
            table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
            table.to_pydict(),
        )
        columns = {name: (table if form == "arrow" else frame)[name] for name in expected}
    assert_columns(read(lambda: Dataset.from_tensor_slices(columns), 5), expected)


@generated
@given(
    tables({kind: LISTS[kind] for kind in ("ids", "float ids", "tags")}),
    st.sampled_from([None, "GZIP", "ZLIB"]),
    BLOCKS,
    BATCHES,
)
def test_examples(drawn, compression, block, batch_size):
    dtypes = {"ids": torch.int64, "float ids": torch.float32, "tags": str}
    features = {name: VarLenFeature(dtypes[name]) for name in drawn[0].column_names}

    def write_and_open():
        for number, part in enumerate(parts(*drawn)):
            with TFRecordWriter(folder / str(number), compression) as writer:
                for row in part.to_pylist():
                    writer.write(serialize_example(row))
        return Dataset.from_tfrecord(folder, features)

    with scratch(block) as folder:
        assert_columns(read(write_and_open, batch_size), drawn[0].to_pydict())
