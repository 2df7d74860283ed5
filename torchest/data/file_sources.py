"""The constructors of `Dataset` that read files and tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from torchest.core.checks import check_int
from torchest.core.errors import import_extra
from torchest.data.formats import storage, tfrecord
from torchest.data.formats.example import Spec
from torchest.data.formats.labels import Vocabularies
from torchest.data.formats.reader import FormatReader
from torchest.data.formats.storage import Patterns
from torchest.data.formats.text_lines import TextLinesReader
from torchest.data.indexed import IndexedPipeline
from torchest.data.ops.scan import Scan
from torchest.data.pipeline import Pipeline
from torchest.data.streaming import StreamingPipeline


class FileSources:
    """The base of `Dataset`, which gives it a constructor for each format."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    @classmethod
    def from_csv(
        cls,
        files: Patterns,
        *,
        columns: Iterable[str] | None = None,
        label: str | Sequence[str] | None = None,
        label_vocabulary: Vocabularies | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        column_names: Iterable[str] | None = None,
        header: bool | None = None,
        skip_lines: int | None = None,
        comment: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        na_values: Iterable[str] = (),
        encoding: str | None = None,
        quote: str | None = "auto",
        trim: bool = True,
        skip_blank_rows: bool = True,
        cycle_length: int = 1,
    ) -> Self:
        """The rows of CSV files, plain or with gzip, as dicts by column name.

        What the options leave open is worked out from the start of the files. Where that is
        ambiguous, a warning or an error names the option that settles it.

        Args:
            files: A path, a URL, a folder or a glob pattern, or a list of them.
            columns: The columns to read; all by default. Folders such as `day=1` are columns too.
            label: A column to return separately, so that elements are `(features, label)`.
                With a list of columns, the label is a dict by name.
            label_vocabulary: The possible labels, which are then delivered as their int64 index.
                A dict from label to class id lets a class have several spellings. If `label` is
                a list, this is a dict from some of its names to their vocabularies.
            dtypes: A torch dtype, `str` or `bytes` for some columns. The others are int64,
                float32, bool or text, or float64 where float32 would round ids.
            defaults: A value for the missing cells of some columns. Without one, missing text is
                "", a missing float is NaN, and anything else that is missing is an error.
                A default also fills a column that some of the files lack.
            column_names: The names of all columns, for files without a header.
            header: Whether there is a header. By default, unless `column_names` is given.
            skip_lines: The number of lines above the header, or above the rows if there is none.
            comment: Lines that start with this are not rows.
            delimiter: What stands between cells: one character, or several such as "::".
            decimal: The decimal mark, "." or ",".
            thousands: The mark between groups of digits, if there is one.
            na_values: Cells that mean a missing value, besides empty ones.
            encoding: The encoding of files without a byte-order mark, if it is not UTF-8.
            quote: The character that may enclose a cell, or None if there is none. "auto" is the
                double quote, with a check for stray ones that would join rows.
            trim: Whether to remove the spaces around text. TensorFlow's readers keep them.
            skip_blank_rows: Whether to leave out rows whose cells are all empty.
            cycle_length: How many files to read at once, taking a row from each in turn.
        """
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats.column_options import names_in
        from torchest.data.formats.csv_layout import CsvOptions
        from torchest.data.formats.csv_reader import CsvReader

        options = CsvOptions(
            column_names=None if column_names is None else names_in("column_names", column_names),
            header=header,
            skip_lines=skip_lines,
            comment=comment,
            delimiter=delimiter,
            decimal=decimal,
            thousands=thousands,
            na_values=names_in("na_values", na_values),
            encoding=encoding,
            quote=quote,
            trim=trim,
            skip_blank_rows=skip_blank_rows,
        )
        return cls._scanning(CsvReader(storage.find(files), selection, options), cycle_length)

    @classmethod
    def from_parquet(
        cls,
        files: Patterns,
        *,
        columns: Iterable[str] | None = None,
        label: str | Sequence[str] | None = None,
        label_vocabulary: Vocabularies | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        cycle_length: int = 1,
    ) -> Self:
        """The rows of Parquet files, as dicts by column name. The options are `from_csv`'s."""
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats.parquet_reader import ParquetReader

        return cls._scanning(ParquetReader(storage.find(files), selection), cycle_length)

    @classmethod
    def from_jsonl(
        cls,
        files: Patterns,
        *,
        columns: Iterable[str] | None = None,
        label: str | Sequence[str] | None = None,
        label_vocabulary: Vocabularies | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        encoding: str | None = None,
        cycle_length: int = 1,
    ) -> Self:
        """The objects in JSON Lines files, plain or with gzip. The options are `from_csv`'s.

        The first rows decide the keys and their types. A value may be a number, a boolean, text,
        or a list of one of those. A null and a missing key are both a missing value.
        """
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats.json_reader import JsonLinesReader

        reader = JsonLinesReader(storage.find(files), selection, encoding)
        return cls._scanning(reader, cycle_length)

    @classmethod
    def from_text_lines(
        cls,
        files: Patterns,
        compression_type: str | None = None,
        *,
        encoding: str | None = None,
        cycle_length: int = 1,
    ) -> Self:
        """Each line of text files as a `str` without its line end, as in `TextLineDataset`.

        Args:
            files: A path, a URL, a folder or a glob pattern, or a list of them.
            compression_type: "GZIP", "ZLIB" or "" for none. By default gzip is detected.
            encoding: As for `from_csv`.
            cycle_length: As for `from_csv`.
        """
        reader = TextLinesReader(storage.find(files), compression_type, encoding)
        return cls._scanning(reader, cycle_length)

    @classmethod
    def from_tfrecord(
        cls,
        files: Patterns,
        features: Spec | None = None,
        *,
        label: str | Sequence[str] | None = None,
        label_vocabulary: Vocabularies | None = None,
        compression_type: str | None = None,
        max_record_bytes: int = tfrecord.MAX_RECORD_BYTES,
        cycle_length: int = 1,
    ) -> Self:
        """The records of TFRecord files. Every checksum is verified.

        Args:
            files: A path, a URL, a folder or a glob pattern, or a list of them.
            features: What to parse out of each `tf.Example`. Without it, elements are bytes.
            label: One of `features` to return separately, so that elements are `(features, label)`.
            label_vocabulary: As for `from_csv`.
            compression_type: "GZIP", "ZLIB" or "" for none. By default each file's is detected.
            max_record_bytes: A longer record is an error.
            cycle_length: As for `from_csv`.
        """
        options = (features, label, label_vocabulary, compression_type, max_record_bytes)
        return cls._scanning(tfrecord.RecordReader(storage.find(files), *options), cycle_length)

    @classmethod
    def from_arrow(
        cls,
        table: Any,
        *,
        columns: Iterable[str] | None = None,
        label: str | Sequence[str] | None = None,
        label_vocabulary: Vocabularies | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> Self:
        """An Arrow table's rows, as dicts by column name. The options are `from_csv`'s."""
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats import typed_tables

        return cls(IndexedPipeline.of(typed_tables.read_table(table, selection)))

    @classmethod
    def from_pandas(
        cls,
        frame: Any,
        *,
        columns: Iterable[str] | None = None,
        label: str | Sequence[str] | None = None,
        label_vocabulary: Vocabularies | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> Self:
        """A DataFrame's rows, as dicts by column name. The options are `from_csv`'s."""
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats import typed_tables

        return cls(IndexedPipeline.of(typed_tables.read_frame(frame, selection)))

    @classmethod
    def _scanning(cls, reader: FormatReader, cycle_length: int) -> Self:
        check_int("cycle_length", cycle_length)
        return cls(StreamingPipeline(Scan(reader, range(len(reader.files)), cycle_length)))


def _column_options(*options: Any) -> Any:
    """The options that all tables share. Imports pyarrow, which is optional."""
    import_extra("pyarrow", "data")
    from torchest.data.formats.column_options import ColumnOptions

    return ColumnOptions(*options)
