"""`Dataset`: an input pipeline that can be split between replicas and resumed without replay."""

import builtins
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchest.core import nest, seeds
from torchest.core.checks import check_int, check_number
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data import memory, tensor_spec
from torchest.data.caching import cached
from torchest.data.element_kinds import check_alike
from torchest.data.file_sources import FileSources
from torchest.data.formats import storage
from torchest.data.formats.once import warn_once
from torchest.data.indexed import IndexedPipeline
from torchest.data.ops.bucket import Bucketed, check_buckets
from torchest.data.ops.concatenate import Concatenated
from torchest.data.ops.filter import Filtered
from torchest.data.ops.generator import Generated
from torchest.data.ops.held_elements import HeldElements
from torchest.data.ops.ignore_errors import WithoutErrors
from torchest.data.ops.interleave import Interleaved
from torchest.data.ops.map import Unpacking
from torchest.data.ops.padded_batch import PaddedBatched, Padding
from torchest.data.ops.repeat import Repeat
from torchest.data.ops.sample import Sampled
from torchest.data.ops.select import Select
from torchest.data.ops.shuffle import Shuffle
from torchest.data.ops.unbatch import Unbatched
from torchest.data.ops.zip import Zipped
from torchest.data.pipeline import Pipeline
from torchest.data.source import Batch, ReadRequest
from torchest.data.stream import Stream
from torchest.data.streaming import StreamingPipeline

AUTOTUNE = -1
"""Leaves a `buffer_size`, `cycle_length` or `num_parallel_calls` to torchest."""

_CYCLE_LENGTH = 4  # tf.data takes the number of cores, so that its order depends on the machine
_MOST_CALLS = 4


class Dataset(FileSources):
    """A sequence of rows or batches. Each method returns a new dataset.

    Start from values in memory (`from_tensor_slices`, `from_pandas`, `from_arrow`, `range`), from
    files, which are read as they are needed (`from_csv`, `from_parquet`, `from_tfrecord`,
    `from_jsonl`, `from_text_lines`), or from your own code (`from_generator`).
    """

    def __init__(self, pipeline: Pipeline, _reshuffle: str | None = None) -> None:
        super().__init__(pipeline)
        self._reshuffle = _reshuffle  # identifies an earlier reshuffle, which skip() warns of
        self._passes = 0

    @staticmethod
    def range(*bounds: int) -> "Dataset":
        """The int64 values of Python's `range(*bounds)`."""
        return Dataset(IndexedPipeline.of(builtins.range(*bounds)))

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        """The rows of a tensor, an array or a list, or of tuples and dicts of them.

        Tensors and arrays are not copied. Lists of numbers become tensors, of float64 if float32
        would round ids. Lists of strings, and lists of lists of unequal lengths, stay lists.
        """
        return Dataset(IndexedPipeline.of(memory.as_columns(tensors)))

    @staticmethod
    def from_tensors(tensors: Any) -> "Dataset":
        """One element, which may be a row or a whole batch."""
        return _streaming(
            HeldElements([nest.to_tensors(nest.map_leaves(memory.as_column, tensors))])
        )

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
        output_signature: Any = None,
    ) -> "Dataset":
        """The elements of `generator(*args)`, which is called anew for each pass.

        A resume replays the pass, unless the iterable has `state_dict` and `load_state_dict`.

        Args:
            generator: A generator function, or any function that returns an iterable.
            output_types: With `output_shapes`, an older spelling of `output_signature`.
            output_shapes: See `output_types`.
            args: The function's arguments.
            output_signature: A `TensorSpec` for each leaf of an element, which is then checked and
                converted. Without one, elements stay as they are.
        """
        if not callable(generator):
            raise ConfigTypeError(
                f"from_generator takes a function, but was given {generator!r:.60}. Pass the "
                "generator function without calling it, or wrap an iterable: lambda: rows."
            )
        signature = tensor_spec.signature_of(output_signature, output_types, output_shapes)
        return _streaming(Generated(generator, tuple(args or ()), signature))

    @staticmethod
    def list_files(
        file_pattern: storage.Patterns, shuffle: bool | None = None, seed: int | None = None
    ) -> "Dataset":
        """The paths that match one or more patterns, shuffled unless `shuffle` is False."""
        files = storage.find(file_pattern)
        paths = IndexedPipeline.of([file.path for file in files])
        dataset = Dataset(dataclasses.replace(paths, files=files))
        return dataset if shuffle is not None and not shuffle else dataset.shuffle(seed=seed)

    @staticmethod
    def zip(*args: Any, datasets: Any = None) -> "Dataset":
        """Elements that hold one of each dataset, until the shortest ends.

        Give it several datasets, or one nest of tuples and dicts of them.
        """
        if datasets is None:
            datasets = args[0] if len(args) == 1 else args
        datasets = tuple(datasets) if isinstance(datasets, list) else datasets
        given = _datasets(nest.leaves(datasets), "zip")
        streams = nest.map_leaves(lambda dataset: dataset.pipeline.as_stream(), datasets)
        return _streaming(Zipped(streams), *given)

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["Dataset"],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = None,
    ) -> "Dataset":
        """Takes each element from one of `datasets`, which is drawn at random.

        Args:
            datasets: Their elements must be of one kind.
            weights: How likely each is to be drawn. They are equal by default.
            seed: Without one, the job's `random_seed` decides the draws.
            stop_on_empty_dataset: Whether to end when a dataset does, or to go on with the others.
            rerandomize_each_iteration: Whether a `seed` gives other draws in each pass.
        """
        datasets = _datasets(datasets, "sample_from_datasets")
        check_int("seed", seed, None, optional=True)
        shares = [1.0] * len(datasets) if weights is None else list(map(_plain, weights))
        for share in shares:
            check_number("Each of weights", share, zero=True)
        if len(shares) != len(datasets) or not 0 < sum(shares) < math.inf:
            raise ConfigError(
                f"weights must hold a number for each of the {len(datasets)} datasets, and not "
                f"only zeros, but is {shares}."
            )
        streams = [own.pipeline.as_stream() for own in itertools.compress(datasets, shares)]
        check_alike(streams, "sample_from_datasets")
        draws = Shuffle(None, seed, seed is None or bool(rerandomize_each_iteration))
        positive = tuple(float(share) for share in shares if share)
        return _streaming(Sampled(streams, positive, draws, stop_on_empty_dataset), *datasets)

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
    ) -> "Dataset":
        """Shuffles the elements, in another order for each epoch and each repetition.

        A finite in-memory dataset is shuffled whole, whatever `buffer_size` is. Any other is
        shuffled within consecutive blocks of `buffer_size` elements. A reader's files are shuffled
        too, if nothing but maps and filters stands between. Without a `seed`, the job's
        `random_seed` decides the order.
        """
        check_int("buffer_size", buffer_size, optional=True)
        check_int("seed", seed, None, optional=True)
        shuffle = Shuffle(buffer_size, seed, reshuffle_each_iteration)
        if reshuffle_each_iteration and not self.pipeline.endless:
            name = repr((shuffle, self.pipeline.fingerprint()))
            return Dataset(self.pipeline.arranged(shuffle), name)
        return self._with(self.pipeline.arranged(shuffle))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Repeats the elements `count` times; forever if that is None or -1."""
        check_int("count", count := _plain(count), -1, optional=True)
        pipeline = self.pipeline.arranged(Repeat(None if count == -1 else count))
        return self._with(pipeline) if count == 1 else Dataset(pipeline)

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`th element, starting with element `index`."""
        check_int("num_shards", num_shards)
        check_int("index", index, 0)
        if index >= num_shards:
            raise ConfigError(f"There is no shard {index} of {num_shards}: they count from 0.")
        return self._with(self.pipeline.arranged(Select(start=index, step=num_shards)))

    def take(self, count: int) -> "Dataset":
        """The first `count` elements; all of them if that is -1."""
        check_int("count", count := _plain(count), -1)
        return self._with(self.pipeline.arranged(Select(limit=None if count == -1 else count)))

    def skip(self, count: int) -> "Dataset":
        """All but the first `count` elements."""
        check_int("count", count := _plain(count), 0)
        if count and self._reshuffle:
            warn_once(
                self._reshuffle,
                f"skip({count}) follows a shuffle that draws a new order for each pass, so it "
                "skips other rows each time, and rows that take() holds out are trained on. To "
                "split data, call shuffle(seed=..., reshuffle_each_iteration=False) first.",
            )
        return self._with(self.pipeline.arranged(Select(start=count)))

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """These elements, and then those of `dataset`, which must be of the same kind."""
        _datasets([dataset], "concatenate")
        streams = self.pipeline.as_stream(), dataset.pipeline.as_stream()
        check_alike(streams, "concatenate")
        return _streaming(Concatenated.of(*streams), self, dataset)

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Applies a function to each element. A tuple is unpacked if it takes several arguments.

        After `batch` it is called once per batch, which is much faster than once per row. It is
        then given only this replica's rows, so it should treat each row alone.

        Args:
            map_func: The function.
            num_parallel_calls: How many calls may run at once. It changes no result.
            deterministic: Has no effect, since the order is always kept.
        """
        fn = Unpacking(map_func, "map")
        return self._with(self.pipeline.mapped(fn, _parallel_calls(num_parallel_calls)))

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        """The elements for which `predicate` is true."""
        return self._then(Filtered(self.pipeline.as_stream(), Unpacking(predicate, "filter")))

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        """The elements of the datasets that `map_func` makes of these, one after another."""
        return self._then(Interleaved(self.pipeline.as_stream(), _opening(map_func), 1, 1))

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Mixes the elements of the datasets that `map_func` makes of these, in tf.data's order.

        Args:
            map_func: Makes a dataset of an element, such as `Dataset.from_tfrecord` of a path.
            cycle_length: How many of those datasets are open at once; 4 by default.
            block_length: How many elements are taken from each in its turn; 1 by default.
            num_parallel_calls: Has no effect. Files are always read ahead, on one thread.
            deterministic: Has no effect, since the order is always kept.
        """
        cycle_length = _CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        check_int("cycle_length", cycle_length)
        check_int("block_length", block_length, optional=True)
        _parallel_calls(num_parallel_calls)
        stream, fn = self.pipeline.as_stream(), _opening(map_func)
        return self._then(Interleaved(stream, fn, cycle_length or 1, block_length or 1))

    def ignore_errors(
        self, max_errors: int | None = None, *, log_warning: bool = True
    ) -> "Dataset":
        """Leaves out the elements that could not be read, or on which a function raised.

        Args:
            max_errors: The most that may be left out in a pass. One more ends the job.
            log_warning: Has no effect, since what is left out is always counted and logged.
        """
        check_int("max_errors", max_errors, 0, optional=True)
        return self._then(WithoutErrors(self.pipeline.as_stream(), max_errors))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> "Dataset":
        """Joins rows into batches. The last may be smaller, unless `drop_remainder` drops it.

        `num_parallel_calls` and `deterministic` are tf.data's, and have no effect.
        """
        check_int("batch_size", batch_size)
        return self._with(self._rows().in_batches(batch_size, drop_remainder))

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Joins rows of unequal shapes into batches. Each is padded whole, before it is split.

        Args:
            batch_size: The rows in a batch.
            padded_shapes: For each leaf of a row, the size of each axis, or None for the longest
                in the batch. By default every axis is padded to the longest.
            padding_values: One value for all leaves, or one for each. By default 0, or empty text.
            drop_remainder: Whether to drop a last, smaller batch.
        """
        check_int("batch_size", batch_size)
        rows, padding = self._rows().as_stream(), Padding(padded_shapes, padding_values)
        return self._then(PaddedBatched(rows, batch_size, drop_remainder, padding))

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Like `padded_batch`, but each batch holds rows of similar lengths.

        Args:
            element_length_func: Gives a row's length.
            bucket_boundaries: The length at which each bucket but the first starts.
            bucket_batch_sizes: The batch size of each bucket: one more than there are boundaries.
            padded_shapes: As for `padded_batch`.
            padding_values: As for `padded_batch`.
            pad_to_bucket_boundary: Whether to pad to the longest length that the bucket allows.
            no_padding: Whether to join the rows as `batch` does.
            drop_remainder: Whether to drop the last, smaller batch of each bucket.
        """
        length_of = Unpacking(element_length_func, "bucket_by_sequence_length")
        boundaries, sizes = check_buckets(bucket_boundaries, bucket_batch_sizes)
        padding = None if no_padding else Padding(padded_shapes, padding_values)
        rows, options = self._rows().as_stream(), (pad_to_bucket_boundary, drop_remainder)
        return self._then(Bucketed(rows, length_of, boundaries, sizes, padding, *options))

    def unbatch(self) -> "Dataset":
        """Splits each element along its first axis."""
        return self._then(Unbatched(self.pipeline.as_stream()))

    def prefetch(self, buffer_size: int = 2) -> "Dataset":
        """Runs your functions in another process, `buffer_size` elements ahead of the step.

        It changes no result. Files are read ahead without it.
        """
        check_int("buffer_size", buffer_size, AUTOTUNE)
        ahead = 2 if buffer_size == AUTOTUNE else buffer_size
        return self._with(dataclasses.replace(self.pipeline, prefetch=ahead))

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
        fn = None if map_func is None else Unpacking(map_func, "cache")
        return Dataset(cached(self.pipeline, fn))

    def _rows(self) -> Pipeline:
        if self.pipeline.batched:
            raise InputError("This dataset is batched already. Call batch() once.")
        return self.pipeline

    def _with(self, pipeline: Pipeline) -> "Dataset":
        return Dataset(pipeline, self._reshuffle)

    def _then(self, stream: Stream) -> "Dataset":
        return self._with(_streaming(stream, self).pipeline)

    def __iter__(self) -> Iterator[Any]:
        request = ReadRequest(int(torch.randint(2**62, ())), self._passes)
        self._passes += 1
        batches = self.pipeline.opened().read(request)
        if self.pipeline.runs_user_code:
            batches = _leaving_generators(batches)
        return (batch.value for batch in batches)

    def __len__(self) -> int:
        if self.pipeline.length is None:
            reason = "is endless" if self.pipeline.endless else "is read as a stream"
            raise TypeError(f"This dataset has no length: it {reason}.")
        return self.pipeline.length

    def __bool__(self) -> bool:
        return True


def _streaming(stream: Stream, *inputs: Dataset) -> Dataset:
    """The dataset of `stream`, which works as far ahead as any of `inputs`."""
    prefetch = max((dataset.pipeline.prefetch for dataset in inputs), default=0)
    return Dataset(StreamingPipeline(stream, prefetch=prefetch))


def _datasets(given: Any, operation: str) -> list[Dataset]:
    datasets = list(given) if isinstance(given, list | tuple) else []
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise ConfigTypeError(f"{operation} takes te.data.Datasets, but was given {given!r:.80}.")
    return datasets


def _opening(map_func: Callable[..., Dataset]) -> Callable[[Any], Stream]:
    fn = Unpacking(map_func, "interleave or flat_map")

    def open_stream(element: Any) -> Stream:
        if not isinstance(dataset := fn(element), Dataset):
            raise ConfigTypeError(
                f"The function of interleave or flat_map must return a te.data.Dataset, but "
                f"returned {dataset!r:.60}. Wrap rows in Dataset.from_tensor_slices."
            )
        return dataset.pipeline.as_stream()

    return open_stream


def _parallel_calls(count: int | None) -> int:
    if count == AUTOTUNE:
        return min(os.cpu_count() or 1, _MOST_CALLS)
    check_int("num_parallel_calls", count, optional=True)
    return count or 1


def _plain(number: Any) -> Any:
    """A number in place of a tensor, as which the function of a `flat_map` is given it."""
    return number.item() if isinstance(number, torch.Tensor) and not number.ndim else number


def _leaving_generators(batches: Iterator[Batch]) -> Iterator[Batch]:
    """`batches`, without the effect that making them has on the global random generators."""
    while True:
        with seeds.preserved():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
