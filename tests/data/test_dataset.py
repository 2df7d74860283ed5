import collections
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import chains
from tests.data.chains import build, model, read
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data import Dataset
from torchest.data.source import Partition, ReadRequest

quick = settings(derandomize=True, deadline=None, max_examples=100)
sizes = st.integers(0, 11)


def ids(size):
    return Dataset.from_tensor_slices({"id": torch.arange(size)})


@settings(quick, max_examples=200)
@given(sizes, chains.chains(shuffled=False))
def test_a_chain_gives_what_plain_lists_give(size, chain):
    dataset, expected = build(ids(size), chain), model(size, chain)
    assert read(dataset) == expected
    if len(expected) < chains.HORIZON:
        assert len(dataset) == len(expected)


@settings(quick, max_examples=50)
@given(sizes, chains.chains(shuffled=True), st.integers(0, 99))
def test_a_batch_is_the_same_from_any_position_and_in_any_parts(size, chain, seed):
    chains.check_any_reading_agrees(lambda: build(ids(size), chain), random.Random(seed))


@quick
@given(sizes, chains.chains(shuffled=True))
def test_shuffles_lose_and_add_no_rows(size, chain):
    chains.check_shuffles_lose_nothing(ids(size), size, chain)


@quick
@given(st.integers(1, 11), chains.chains(shuffled=True), st.integers(1, 6))
def test_what_is_not_reshuffled_repeats_alike(size, chain, count):
    fixed = [(*stage[:3], False) if stage[0] == "shuffle" else stage for stage in chain]
    lap = build(ids(size), fixed).take(count)
    assert read(lap.repeat(3)) == read(lap) * 3


def test_an_endless_shuffle_starts_each_lap_at_the_start_of_a_window():
    laps = read(ids(5).repeat().shuffle(3).take(3).repeat(4).batch(3))
    assert [sorted(lap) for lap in laps] == [[0, 1, 2]] * 4


def test_a_shuffle_changes_with_the_seed_the_epoch_and_the_lap():
    free, seeded = (ids(50).shuffle(seed=seed).repeat(2).batch(50) for seed in (None, 1))
    orders = [*read(free, seed=0), *read(free, seed=1), *read(seeded), *read(seeded, epoch=1)]
    assert len(set(map(tuple, orders))) == 8
    assert read(seeded, seed=0) == read(seeded, seed=1)


def test_a_shuffle_is_uniform():
    orders = read(ids(3).shuffle().repeat(3000).batch(3), range(3000))
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 6
    assert all(430 < count < 570 for count in counts.values())


def test_iterating_follows_the_global_seed_and_reshuffles():
    dataset = Dataset.range(20).shuffle().batch(20)
    torch.manual_seed(0)
    first, second = next(iter(dataset)), next(iter(dataset))
    torch.manual_seed(0)
    assert next(iter(dataset)).tolist() == first.tolist() != second.tolist()


def test_a_range_is_never_held_in_memory():
    last = Dataset.range(5, 10**15, 5).batch(2).pipeline.read(ReadRequest(positions=iter([10**13])))
    assert next(last).value.tolist() == [10**14 + 5, 10**14 + 10]


def test_structure_and_kinds_of_leaves_survive_batching():
    features = {"x": np.eye(3), "word": ["a", "b", "c"], "tags": [[1], [], [2, 3]], "no": None}
    source = Dataset.from_tensor_slices((features, [0.5, 1.5, 2.5])).skip(1)
    for dataset in (source, source.map(lambda row: row), source.cache()):
        ((batch, labels),) = dataset.batch(2)
        assert batch.pop("x").tolist() == [[0, 1, 0], [0, 0, 1]]
        assert batch == {"word": ["b", "c"], "tags": [[], [2, 3]], "no": None}
        assert labels.tolist() == [1.5, 2.5]


def test_a_tuple_is_unpacked_only_for_a_function_of_several_arguments():
    pairs = Dataset.from_tensor_slices(([1, 2], [10, 20]))
    assert [int(row) for row in pairs.map(lambda x, y: x + y)] == [11, 22]
    assert [len(row) for row in pairs.map(lambda pair: pair)] == [2, 2]


def test_a_map_that_works_in_place_leaves_the_data_alone():
    rows = Dataset.from_tensor_slices(torch.zeros(4))
    for dataset in (rows, rows.batch(2), rows.batch(2).cache()):
        assert all((value == 1).all() for value in dataset.map(lambda x: x.add_(1)).repeat(2))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_replica_maps_only_its_own_rows(batch_first):
    seen = []

    def note(element):
        seen.extend(element["id"].reshape(-1).tolist())
        return element

    dataset = ids(13).batch(4).map(note) if batch_first else ids(13).map(note).batch(4)
    assert read(dataset, [1, 2, 3], part=Partition(1, 2)) == [[6, 7], [10, 11], []]
    assert seen == [6, 7, 10, 11]


def test_single_rows_are_not_split_into_parts():
    assert read(ids(3), part=Partition(1, 2)) == [0, 1, 2]


@pytest.mark.parametrize(
    "draw", [lambda: int(torch.randint(999, ())), lambda: np.random.randint(999)]
)
def test_a_random_map_of_rows_draws_alike_on_any_replica(draw):
    dataset = ids(12).map(lambda row: {"id": draw()}).batch(6)
    left, right = (read(dataset, seed=3, part=Partition(number, 2)) for number in (0, 1))
    whole = read(dataset, seed=3)
    assert [a + b for a, b in zip(left, right, strict=True)] == whole != read(dataset, seed=4)
    assert len(set(itertools.chain(*whole))) > 6


@pytest.mark.processes
def test_prefetching_changes_nothing():
    dataset = ids(9).shuffle().map(lambda row: {"id": row["id"] + torch.rand(())}).batch(2)
    assert read(dataset.prefetch(), range(1, 9), seed=1) == read(dataset, range(1, 9), seed=1)


@quick
@given(sizes, chains.chains(shuffled=False), st.integers(0, 7))
def test_a_cache_anywhere_in_a_chain_changes_nothing(size, chain, at):
    at = min(at, [*chain, ("repeat", None)].index(("repeat", None)))
    dataset = build(build(ids(size), chain[:at]).cache(), chain[at:])
    assert read(dataset) == model(size, chain)


def test_cached_batches_keep_their_own_widths_and_can_be_split():
    def pad(batch):
        return {"id": batch["id"][:, None].expand(-1, int(batch["id"].max()))}

    dataset = ids(5).batch(3).map(pad).cache()
    assert read(dataset) == [[[0, 0], [1, 1], [2, 2]], [[3] * 4, [4] * 4]]
    assert read(dataset, part=Partition(2, 3)) == [[[2, 2]], []]


def test_a_cache_runs_its_function_once_on_all_rows():
    sizes = []
    dataset = Dataset.range(9).cache(lambda x: sizes.append(len(x)) or {"id": x.numpy() * 2})
    assert read(dataset.repeat(2).batch(9)) == [list(range(0, 18, 2))] * 2
    assert sizes == [9]


def test_a_cache_is_alike_in_every_process_and_leaves_the_generators_alone():
    noisy = ids(9).shuffle().map(lambda row: {"id": row["id"] + torch.rand(())})
    caches = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        caches.append(noisy.cache())
        assert torch.equal(torch.get_rng_state(), before)
    assert read(caches[0]) == read(caches[1])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Dataset.from_tensor_slices(([1, 2], [1])), InputError, "equal numbers of rows"),
        (lambda: Dataset.from_tensor_slices({}), InputError, "given none"),
        (lambda: ids(3).batch(0), ConfigError, "batch_size"),
        (lambda: ids(3).batch(2).batch(2), InputError, "batched already"),
        (lambda: ids(3).shard(2, 2), ConfigError, "no shard 2 of 2"),
        (lambda: ids(3).map("x"), ConfigTypeError, "takes a function"),
        (lambda: ids(3).prefetch(-2), ConfigError, "buffer_size"),
        (lambda: ids(3).repeat().shuffle(), InputError, r"shuffle\(\) before repeat"),
        (lambda: ids(3).repeat().cache(), InputError, r"cache\(\) before repeat"),
        (lambda: ids(3).cache("/tmp/cache"), ConfigTypeError, "in memory"),
        (lambda: len(ids(3).repeat()), TypeError, "endless"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_split_after_a_shuffle_that_changes_warns(caplog):
    shuffled = Dataset.range(100).shuffle(seed=4242)
    shuffled.take(20)
    assert not caplog.messages
    for _ in range(2):
        shuffled.batch(10).skip(2)
    (message,) = caplog.messages
    assert "reshuffle_each_iteration=False" in message


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda rows: rows.shuffle(seed=42, reshuffle_each_iteration=False),
        lambda rows: rows.shuffle(seed=42).cache(),
    ],
    ids=["fixed", "cached"],
)
def test_a_split_after_a_fixed_shuffle_holds_in_every_pass(caplog, shuffle):
    shuffled = shuffle(Dataset.range(100))
    held_out, rest = shuffled.take(20), shuffled.skip(20).shuffle().repeat(3)
    assert set(map(int, rest)) == set(range(100)) - set(map(int, held_out))
    assert not caplog.messages
