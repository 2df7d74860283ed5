"""What the random pipelines of `test_pipelines.py` do not show: structure, errors and costs."""

import itertools
import json
import threading
import traceback

import numpy as np
import pytest
import torch

from tests.data.chains import Numbers, stream
from torchest.checkpoint import codec
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data import Dataset, TensorSpec
from torchest.data.open_source import open_source
from torchest.data.source import Partition, ReadRequest


def lists(dataset):
    return [element.tolist() for element in dataset]


def read(dataset, start=0, stop=None, **request):
    """Some batches, and the source that gave them."""
    source, positions = open_source(dataset), itertools.islice(itertools.count(), start, stop)
    return [
        batch.value for batch in source.read(ReadRequest(positions=positions, **request))
    ], source


def test_list_files_is_sorted_or_shuffled_anew_in_each_pass(save, tmp_path):
    paths = [str(save("", f"{number}.txt")) for number in range(8)]
    assert list(Dataset.list_files(tmp_path / "*.txt", shuffle=False)) == paths
    shuffled = Dataset.list_files(tmp_path / "*.txt", seed=1)
    first, second = list(shuffled), list(shuffled)
    assert sorted(first) == sorted(second) == paths != first != second


def test_nested_rows_are_padded_leaf_by_leaf():
    rows = [
        ({"ids": [1, 2], "words": ["a"], "grid": np.ones((1, 2), "f4")}, 0),
        ({"ids": [], "words": ["b", "c"], "grid": np.ones((2, 1), "f4")}, 1),
    ]
    shapes = {"ids": [3], "words": [None], "grid": [None, None]}, []
    values = {"ids": -1, "words": "<pad>", "grid": 0.5}, 0
    ((features, labels),) = Dataset.from_generator(lambda: rows).padded_batch(2, shapes, values)
    assert {name: leaf.tolist() for name, leaf in features.items()} == {
        "ids": [[1, 2, -1], [-1, -1, -1]],
        "words": [["a", "<pad>"], ["b", "c"]],
        "grid": [[[1, 1], [0.5, 0.5]], [[1, 0.5], [1, 0.5]]],
    }
    assert (features["ids"].dtype, labels.tolist()) == (torch.int64, [0, 1])


def test_each_replica_has_rows_as_long_as_the_longest_of_all():
    batches = Dataset.from_tensor_slices([[1], [2], [3, 4, 5]]).padded_batch(3)
    assert read(batches, part=Partition(0, 2))[0][0].tolist() == [[1, 0, 0], [2, 0, 0]]


def test_rows_of_unequal_lengths_can_be_cached_and_padded_later():
    calls = []
    rows = Dataset.range(1, 4).map(lambda n: calls.append(n) or torch.arange(n)).cache()
    assert lists(rows.padded_batch(3)) == [[[0, 0, 0], [0, 1, 0], [0, 1, 2]]]
    assert sorted(map(len, rows.shuffle())) == [1, 2, 3]
    assert len(calls) == 3


def test_a_generator_may_yield_batches_and_reuse_its_buffer():
    def batches():
        buffer = torch.zeros(3)
        for _ in range(3):
            yield buffer.add_(1)

    for dataset in (Dataset.from_generator(batches), Dataset.from_generator(batches).cache()):
        values, _ = read(dataset, part=Partition(0, 2))
        assert [value.tolist() for value in values] == [[1, 1], [2, 2], [3, 3]]


def test_a_signature_converts_values_but_never_changes_an_integer():
    def made(*values):
        signature = {"n": TensorSpec([None], torch.int32), "text": TensorSpec((), str)}
        rows = [{"n": values, "text": "a"}]
        return next(iter(Dataset.from_generator(lambda: rows, output_signature=signature)))

    assert made(1, 2)["n"].dtype == torch.int32
    for wrong in (2**40, 0.5):
        with pytest.raises(InputError, match=r"element\['n'\]"):
            made(wrong)


def test_files_are_read_on_another_thread_and_functions_run_on_this_one():
    readers, callers = set(), set()

    class Noting(Numbers):
        def load(self, *arguments):
            readers.add(threading.current_thread())
            return super().load(*arguments)

    rows = stream(Noting([9])).filter(lambda _: not callers.add(threading.current_thread()))
    assert len(list(rows.batch(2))) == 5
    assert callers == {threading.current_thread()}
    assert readers
    assert readers.isdisjoint(callers)


def test_iterating_draws_one_seed_and_leaves_the_generators_alone():
    def after(dataset):
        torch.manual_seed(0)
        list(dataset)
        return torch.rand(())

    noisy = Dataset.range(5).map(lambda n: n + torch.rand(())).filter(lambda _: torch.rand(()) < 1)
    assert after(noisy) == after(Dataset.range(5))


def fails_at_seven(n):
    if n == 7:
        raise KeyError("seven")
    return n


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: rows.map(fails_at_seven).batch(2),
        lambda rows: rows.map(fails_at_seven).filter(lambda _: True).batch(2),
        lambda rows: rows.map(fails_at_seven, 3).padded_batch(2),
        lambda rows: rows.flat_map(lambda n: Dataset.from_tensors(fails_at_seven(n))).batch(2),
        lambda rows: Dataset.from_generator(lambda: map(fails_at_seven, rows)).batch(2),
        pytest.param(
            lambda rows: rows.map(fails_at_seven, 2).batch(2), marks=pytest.mark.processes
        ),
        pytest.param(
            lambda rows: rows.filter(lambda n: fails_at_seven(n) >= 0).batch(2).prefetch(),
            marks=pytest.mark.processes,
        ),
    ],
)
def test_an_error_comes_with_its_traceback_after_the_batches_before_it(make):
    batches = iter(make(Dataset.range(20)))
    assert [next(batches).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(KeyError, match="seven") as caught:
        next(batches)
    assert "in fails_at_seven" in "".join(traceback.format_exception(caught.value))


def test_ignore_errors_counts_on_after_a_resume_and_stops_at_its_limit(caplog):
    def batches(limit):
        return (
            Dataset.range(400).map(lambda n: n + 0 // int(n % 100)).ignore_errors(limit).batch(50)
        )

    whole, source = read(batches(4))
    assert torch.cat(whole).tolist() == [n for n in range(400) if n % 100]
    assert "skipped 4 elements of 400" in caplog.messages[-1]
    caplog.clear()
    torch.testing.assert_close(read(batches(4), 6, state=source.state(6))[0], whole[6:])
    assert "skipped 4 elements of 400" in caplog.messages[-1]
    with pytest.raises(InputError, match=r"4 elements have failed, but max_errors is 3.*ZeroDiv"):
        read(batches(3), 6, state=source.state(6))


def test_ignore_errors_does_not_hide_code_that_always_fails():
    with pytest.raises(InputError, match="All 9 elements failed") as caught:
        list(Dataset.range(9).map(lambda row: row.typo).ignore_errors())
    assert caught.value.__cause__ is not None


def test_a_resume_does_the_same_work_anywhere_and_its_state_holds_no_rows():
    def batches(calls):
        rows = Dataset.range(10**6).interleave(lambda _: stream(Numbers([300])), 3)
        rows = rows.filter(lambda row: not calls.append(0) and row["id"] % 3 > 0)
        return rows.shuffle(400).batch(20).map(lambda batch: batch["id"])

    work = []
    for position in (40, 400):
        (*_, expected), source = read(batches([]), stop=position + 1)
        state, calls = source.state(position), []
        assert read(batches(calls), position, position + 1, state=state)[0][0].equal(expected)
        assert len(json.dumps(codec.encode(state))) < 1500
        work.append(len(calls))
    assert max(work) < 3000  # a replay to the second position takes 12,000


def test_a_chain_of_the_greatest_depth_is_saved_and_a_longer_one_is_refused():
    dataset = Dataset.range(9)
    for _ in range(63):
        dataset = dataset.flat_map(lambda n: Dataset.range(n, n + 1))
    _, source = read(batches := dataset.batch(3))
    state = codec.decode(codec.encode(source.state(2)))
    assert read(batches, 2, state=state)[0][0].tolist() == [6, 7, 8]
    with pytest.raises(InputError, match="up to 64 operations"):
        batches.unbatch()


def test_datasets_are_sampled_by_their_weights():
    sources = [Dataset.range(n, n + 1).repeat() for n in range(3)]
    (drawn,) = Dataset.sample_from_datasets(sources, [3, 0, 1], seed=0).take(4000).batch(4000)
    assert drawn.bincount().tolist() == pytest.approx([3000, 0, 1000], rel=0.1)


ROWS = Dataset.range(4)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Dataset.from_generator(iter([1])), ConfigTypeError, "without calling it"),
        (lambda: ROWS.flat_map(lambda n: [n]), ConfigTypeError, "must return a te.data.Dataset"),
        (lambda: ROWS.batch(2).filter(lambda n: n > 0), ConfigTypeError, "before batch"),
        (lambda: ROWS.concatenate(ROWS.batch(2)), InputError, "all hold rows"),
        (lambda: ROWS.concatenate(Dataset.from_tensor_slices([0.5])), InputError, "their types"),
        (lambda: Dataset.zip(ROWS, [1]), ConfigTypeError, "zip takes"),
        (lambda: Dataset.sample_from_datasets([ROWS], [1, 2]), ConfigError, "for each of the 1"),
        (lambda: ROWS.map(torch.arange).padded_batch(4, [2]), InputError, "cannot be padded to"),
        (lambda: ROWS.map(torch.arange).padded_batch(4, None, 0.5), ConfigError, "padding_values"),
        (lambda: ROWS.map(torch.arange).batch(4), InputError, "as padded_batch does"),
        (lambda: ROWS.bucket_by_sequence_length(len, [3], [2]), ConfigError, "one number more"),
        (lambda: open_source(ROWS.filter(bool)), InputError, "single rows"),
        (lambda: read(ROWS.flat_map(Dataset.range)), InputError, "single rows"),
    ],
)
def test_a_mistake_is_explained(make, kind, message):
    with pytest.raises(kind, match=message):
        list(make())


def stop_at_30(value):
    return next(iter([])) if (value == 30).any() else value


class Stopping(torch.utils.data.Dataset):
    def __len__(self):
        return 99

    def __getitem__(self, index):
        return stop_at_30(torch.tensor(index))


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: rows.map(stop_at_30).batch(10),
        lambda rows: rows.batch(10).map(stop_at_30),
        lambda rows: rows.map(stop_at_30).filter(lambda _: True).batch(10),
        lambda rows: rows.map(stop_at_30, num_parallel_calls=2).batch(10),
        lambda _: torch.utils.data.DataLoader(Stopping(), 10),
        lambda _: torch.utils.data.DataLoader(Stopping(), 10, num_workers=1),
    ],
)
def test_a_stop_iteration_in_the_users_code_does_not_end_the_input(make):
    with pytest.raises(RuntimeError, match="raised StopIteration") as caught:
        read(make(Dataset.range(99)))
    assert "in stop_at_30" in "".join(traceback.format_exception(caught.value))
    traceback.clear_frames(caught.tb)


@pytest.mark.parametrize("operation", [Dataset.batch, Dataset.padded_batch])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    "rows",
    [
        [{"a": 1}, {"a": 2, "w": 3}],
        [{"a": 1}, {"b": 2}],
        [(1, 2), (1, 2, 3)],
        [({"a": 1}, 0), ({"a": (1, 2)}, 0)],
    ],
)
def test_rows_of_different_structures_are_refused(operation, step, rows):
    with pytest.raises(InputError, match="the same structure"):
        list(operation(Dataset.from_generator(lambda: rows[::step]), 2))


@pytest.mark.parametrize("verdict", [None, (False,), "text"])
def test_a_predicate_must_give_a_truth_value(verdict):
    with pytest.raises(ConfigTypeError, match="must return True or False"):
        list(Dataset.range(3).filter(lambda _: verdict))


def test_a_generator_that_is_used_up_is_refused():
    once = (n for n in range(3))
    with pytest.raises(InputError, match="used up"):
        list(Dataset.from_generator(lambda: once).repeat(2))


def test_an_error_of_the_input_leaves_a_worker_process_as_it_is():
    rows = Dataset.from_generator(lambda: [[1], [1, 2]]).map(torch.tensor).batch(2).prefetch()
    with pytest.raises(InputError, match=r"^Rows of shapes"):
        read(rows)
