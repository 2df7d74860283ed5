"""`Dataset`: an input pipeline that can be split between replicas and resumed without replay."""

import builtins
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from torchest.core import nest, seeds
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError, InputError, import_extra, listing
from torchest.data import stages
from torchest.data.formats import rounding, storage, tfrecord
from torchest.data.formats.example import Spec
from torchest.data.formats.labels import Vocabulary
from torchest.data.formats.once import warn_once
from torchest.data.formats.storage import Patterns
from torchest.data.indexed import IndexedPipeline, StoredBatches
from torchest.data.pipeline import Pipeline
from torchest.data.source import ReadRequest
from torchest.data.streaming import StreamingPipeline

_ALL_ROWS = 2**48  # a batch size that no dataset reaches, and that leaves room for arithmetic


class Dataset:
    """A sequence of rows or batches. Each method returns a new dataset.

    Start from values in memory (`from_tensor_slices`, `from_pandas`, `from_arrow`, `range`) or from
    files, which are read as they are needed (`from_csv`, `from_parquet`, `from_tfrecord`).
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._reshuffle: str | None = None  # identifies an earlier reshuffle, which skip() warns of
        self._passes = 0

    @staticmethod
    def range(*bounds: int) -> "Dataset":
        """The int64 values of Python's `range(*bounds)`."""
        values = builtins.range(*bounds)
        return Dataset(IndexedPipeline.of(values, len(values)))

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        """The rows of a tensor, an array or a list, or of tuples and dicts of them.

        Tensors and arrays are not copied. Lists of numbers become tensors, of float64 if float32
        would round ids. Lists of strings, and lists of lists of unequal lengths, stay lists.
        """
        if isinstance(tensors, list) and tensors and isinstance(tensors[0], (dict, torch.Tensor)):
            tensors = tuple(tensors) if len(tensors) == 2 and np.ndim(tensors[1]) else tensors
        columns = nest.to_tensors(nest.map_leaves(_as_column, tensors))
        named = nest.named_leaves(columns, "tensors")
        sizes = {path: nest.leaf_rows(leaf) for path, leaf in named if leaf is not None}
        (size, *others) = set(sizes.values()) or {None}
        if size is None or others:
            found = listing(f"{path} has {rows or 'none'}" for path, rows in sizes.items())
            raise InputError(
                "from_tensor_slices needs tensors, arrays or lists with equal numbers of rows, but "
                f"{found or 'it was given none'}. For batches whose leaves differ in length, write "
                "an input_fn that takes input_context."
            )
        return Dataset(IndexedPipeline.of(columns, size))

    @staticmethod
    def from_csv(
        files: Patterns,
        *,
        columns: Iterable[str] | None = None,
        label: str | None = None,
        label_vocabulary: Vocabulary | None = None,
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
    ) -> "Dataset":
        """The rows of CSV files, plain or with gzip, as dicts by column name.

        What the options leave open is worked out from the start of the files. Where that is
        ambiguous, a warning or an error names the option that settles it.

        Args:
            files: A path, a URL, a folder or a glob pattern, or a list of them.
            columns: The columns to read; all by default. Folders such as `day=1` are columns too.
            label: A column to return separately, so that elements are `(features, label)`.
            label_vocabulary: The possible labels, which are then delivered as their int64 index.
                A dict from label to class id lets a class have several spellings.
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
        return Dataset(StreamingPipeline.of(CsvReader(storage.find(files), selection, options)))

    @staticmethod
    def from_parquet(
        files: Patterns,
        *,
        columns: Iterable[str] | None = None,
        label: str | None = None,
        label_vocabulary: Vocabulary | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The rows of Parquet files, as dicts by column name. The options are `from_csv`'s."""
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats import typed_tables

        reader = typed_tables.ParquetReader(storage.find(files), selection)
        return Dataset(StreamingPipeline.of(reader))

    @staticmethod
    def from_tfrecord(
        files: Patterns,
        features: Spec | None = None,
        *,
        label: str | None = None,
        label_vocabulary: Vocabulary | None = None,
        compression_type: str | None = None,
        max_record_bytes: int = tfrecord.MAX_RECORD_BYTES,
    ) -> "Dataset":
        """The records of TFRecord files. Every checksum is verified.

        Args:
            files: A path, a URL, a folder or a glob pattern, or a list of them.
            features: What to parse out of each `tf.Example`. Without it, elements are bytes.
            label: One of `features` to return separately, so that elements are `(features, label)`.
            label_vocabulary: As for `from_csv`.
            compression_type: "GZIP", "ZLIB" or "" for none. By default each file's is detected.
            max_record_bytes: A longer record is an error.
        """
        options = (features, label, label_vocabulary, compression_type, max_record_bytes)
        return Dataset(StreamingPipeline.of(tfrecord.RecordReader(storage.find(files), *options)))

    @staticmethod
    def from_arrow(
        table: Any,
        *,
        columns: Iterable[str] | None = None,
        label: str | None = None,
        label_vocabulary: Vocabulary | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """An Arrow table's rows, as dicts by column name. The options are `from_csv`'s."""
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats import typed_tables

        return _in_memory(typed_tables.read_table(table, selection))

    @staticmethod
    def from_pandas(
        frame: Any,
        *,
        columns: Iterable[str] | None = None,
        label: str | None = None,
        label_vocabulary: Vocabulary | None = None,
        dtypes: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """A DataFrame's rows, as dicts by column name. The options are `from_csv`'s."""
        selection = _column_options(columns, label, label_vocabulary, dtypes, defaults)
        from torchest.data.formats import typed_tables

        return _in_memory(typed_tables.read_frame(frame, selection))

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
    ) -> "Dataset":
        """Shuffles the elements, in another order for each epoch and each repetition.

        A finite in-memory dataset is shuffled whole, whatever `buffer_size` is. Any other is
        shuffled within consecutive blocks of `buffer_size` elements. If this is the first stage,
        the files are shuffled too. Without a `seed`, the job's `random_seed` decides the order.
        """
        check_int("buffer_size", buffer_size, optional=True)
        check_int("seed", seed, None, optional=True)
        return self._then(stages.Shuffle(buffer_size, seed, reshuffle_each_iteration))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Repeats the elements `count` times; forever if that is None or -1."""
        check_int("count", count, -1, optional=True)
        return self._then(stages.Repeat(None if count == -1 else count))

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "Dataset":
        """Joins rows into batches. The last may be smaller, unless `drop_remainder` drops it."""
        check_int("batch_size", batch_size)
        return self._then(stages.Batching(batch_size, drop_remainder))

    def map(self, map_func: Callable[..., Any]) -> "Dataset":
        """Applies a function to each element. A tuple is unpacked if it takes several arguments.

        After `batch` it is called once per batch, which is much faster than once per row. It is
        then given only this replica's rows, so it should treat each row alone.
        """
        if not callable(map_func):
            raise ConfigTypeError(f"map takes a function, but was given {map_func!r}.")
        return self._then(stages.Map(map_func, _takes_several(map_func)))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`th element, starting with element `index`."""
        check_int("num_shards", num_shards)
        check_int("index", index, 0)
        if index >= num_shards:
            raise ConfigError(f"There is no shard {index} of {num_shards}: they count from 0.")
        return self._then(stages.Select(start=index, step=num_shards))

    def take(self, count: int) -> "Dataset":
        """The first `count` elements; all of them if that is -1."""
        check_int("count", count, -1)
        return self._then(stages.Select(limit=None if count == -1 else count))

    def skip(self, count: int) -> "Dataset":
        """All but the first `count` elements."""
        check_int("count", count, 0)
        if count and self._reshuffle:
            warn_once(
                self._reshuffle,
                f"skip({count}) follows a shuffle that draws a new order for each pass, so it "
                "skips other rows each time, and rows that take() holds out are trained on. To "
                "split data, call shuffle(seed=..., reshuffle_each_iteration=False) first.",
            )
        return self._then(stages.Select(start=count))

    def prefetch(self, buffer_size: int = 2) -> "Dataset":
        """Runs the maps in another process, `buffer_size` elements ahead. The result is equal."""
        check_int("buffer_size", buffer_size, -1)
        return self._then(stages.Prefetch(2 if buffer_size == -1 else buffer_size))

    def cache(self, map_func: Callable[..., Any] | None = None) -> "Dataset":
        """Reads all elements now, and keeps them in memory, where any batch is one gather.

        Earlier shuffles and random maps run once, with the same result in every process.

        Args:
            map_func: Applied before the elements are kept, as by `map`. Rows are given to it all
                at once, as one batch, which is the cheapest way to encode them:
                `from_csv(path).cache(encode).shuffle().batch(64)`.
        """
        if self.pipeline.endless:
            raise InputError("An endless dataset cannot be cached. Call cache() before repeat().")
        if map_func is not None and not callable(map_func):
            raise ConfigTypeError(
                f"cache keeps elements in memory, and takes a function or nothing, but was given "
                f"{map_func!r}."
            )
        batches = self if self.pipeline.batched else self.batch(_ALL_ROWS)
        if map_func is not None:
            batches = batches.map(map_func)
        with seeds.preserved():
            values = [nest.to_tensors(b.value) for b in batches.pipeline.read(ReadRequest())]
        if self.pipeline.batched:
            return Dataset(StoredBatches.of(values))
        return _in_memory(values[0]) if values else Dataset.range(0)

    def _then(self, stage: stages.Stage) -> "Dataset":
        dataset = Dataset(self.pipeline.then(stage))
        if isinstance(stage, stages.Shuffle) and stage.reshuffle and not self.pipeline.endless:
            dataset._reshuffle = repr((stage, self.pipeline.fingerprint()))
        elif not isinstance(stage, stages.Repeat) or stage.count == 1:
            dataset._reshuffle = self._reshuffle
        return dataset

    def __iter__(self) -> Iterator[Any]:
        seed = int(torch.randint(2**62, ()))
        request = ReadRequest(seed, self._passes, itertools.count(), reseed=False)
        self._passes += 1
        return (batch.value for batch in self.pipeline.read(request))

    def __len__(self) -> int:
        if self.pipeline.length is None:
            reason = "is endless" if self.pipeline.endless else "is read as a stream"
            raise TypeError(f"This dataset has no length: it {reason}.")
        return self.pipeline.length

    def __bool__(self) -> bool:
        return True


def _column_options(*options: Any) -> Any:
    """The options that all tables share. Imports pyarrow, which is optional."""
    import_extra("pyarrow", "data")
    from torchest.data.formats.column_options import ColumnOptions

    return ColumnOptions(*options)


def _in_memory(batch: Any) -> Dataset:
    return Dataset(IndexedPipeline.of(batch, nest.count_rows(batch)))


def _as_column(leaf: Any) -> Any:
    if hasattr(leaf, "to_numpy"):  # a pandas or an Arrow column, whose gaps make floats of integers
        array = np.asarray(leaf)
        if array.dtype == np.float64 and (np.abs(array) >= rounding.FLOAT64_EXACT).any():
            items = leaf.to_pylist() if hasattr(leaf, "to_pylist") else leaf.astype(object)
            return np.asarray(items, object) if _rounded(items, array) else array
        return array
    if isinstance(leaf, range):
        leaf = list(leaf)
    if not isinstance(leaf, list):
        return leaf
    try:
        if leaf and np.asarray(leaf[0]).dtype.kind not in "biuf":
            return leaf
        tensor = torch.tensor(leaf)
        if not tensor.numel():  # torch misses ragged rows if the first is empty; NumPy raises
            np.shape(leaf)
    except (ValueError, TypeError, RuntimeError):  # ragged, or not numbers throughout
        return leaf
    if not tensor.is_floating_point() or not (tensor.abs() >= rounding.FLOAT32_EXACT).any():
        return tensor
    wide = torch.tensor(leaf, dtype=torch.float64)
    if rounding.all_whole(wide.numpy()) and _rounded(leaf, wide.numpy()):
        return leaf
    return wide if rounding.needs_float64(wide.numpy()) else tensor


def _rounded(items: Any, floats: np.ndarray) -> bool:
    """Whether `floats` has lost digits of an integer in `items`."""
    large = np.abs(floats) >= rounding.FLOAT64_EXACT
    pairs = zip(np.asarray(items, object)[large], floats[large].tolist(), strict=True)
    return any(isinstance(item, Integral) and int(item) != value for item, value in pairs)


def _takes_several(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        return False
    kinds = [parameter.kind for parameter in inspect.signature(fn).parameters.values()]
    return kinds[0] is inspect.Parameter.VAR_POSITIONAL or (
        kinds[1:2] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    )
