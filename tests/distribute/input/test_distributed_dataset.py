"""Distributed datasets and iterators, and TensorFlow's recorded answers for custom loops."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchest as te
from tests.support import reference, toy
from torchest import distribute as td

Dataset = te.data.Dataset
CASES = reference.cases("distribute_input")


def plain(value, leaf=torch.Tensor.tolist):
    if isinstance(value, dict):
        return {key: plain(item, leaf) for key, item in value.items()}
    return [plain(item, leaf) for item in value] if isinstance(value, tuple) else leaf(value)


def attempt(fn):
    """What `fn` returns, or the way that the recording writes a refusal."""
    try:
        return fn()
    except te.TorchestError as error:
        return {"error": "ValueError" if isinstance(error, ValueError) else repr(error)}


def read_dataset(strategy, rank, case):
    i = torch.arange(case["n"])
    elements = {
        "scalar": i,
        "dict": {"a": i, "b": torch.stack([i, 10 * i], 1)},
        "tuple": ({"a": i}, -i),
    }
    data = Dataset.from_tensor_slices(elements[case["element"]])
    if case["batch_size"]:
        data = data.batch(case["batch_size"], case["drop_remainder"])
    steps = list(strategy.experimental_distribute_dataset(data))
    shapes = [plain(step, lambda leaf: list(leaf.shape)) for step in steps[-1:]]
    return {"steps": [plain(step) for step in steps], "last_step_shapes": next(iter(shapes), None)}


def read_function(strategy, rank, case):
    def make(context):
        size = context.get_per_replica_batch_size(case["global_batch_size"])
        calls.append({**vars(context), "per_replica_batch_size": size})
        shard = context.num_input_pipelines, context.input_pipeline_id
        return Dataset.range(case["n"]).shard(*shard).batch(size)

    calls = []
    steps = [plain(step) for step in strategy.distribute_datasets_from_function(make)]
    return {"steps": steps, "calls": calls}


def combine(strategy, rank, case):
    own = case["values"][rank] if "values" in case else case["value"]
    value = torch.tensor(own, dtype=getattr(torch, case.get("dtype", "float32")))
    if case["kind"] == "all_reduce":
        total = strategy.run(lambda: td.get_replica_context().all_reduce(case["op"], value))
        return {"per_replica": plain(total)}
    if case["kind"] == "gather":
        return {"value": plain(strategy.gather(value, case["axis"]))}
    return {"value": plain(strategy.reduce(case["op"], value, case.get("axis")))}


def use_variable(strategy, rank, case):
    def write():
        if case["context"] == "replica":
            strategy.run(getattr(variable, case["op"]), (case["argument"][rank],))
        else:
            getattr(variable, case["op"])(case["argument"])
        return "ok"

    dtype = getattr(torch, case["dtype"])
    variable = td.variable(
        case["initial"], "v", case["synchronization"], case["aggregation"], dtype
    )
    return {
        "initial_cross_replica_read": attempt(variable.item),
        "write": attempt(write),
        "replica_reads": strategy.run(variable.item),
        "cross_replica_read": attempt(variable.item),
    }


RUNNERS = {"dataset": read_dataset, "from_function": read_function, "variable": use_variable}


@functools.cache
def answers(replicas):
    """Each replica's answer to each case, from one launch."""

    def answer_all():
        rank = strategy.run(toy.rank)
        return {
            case["id"]: attempt(
                lambda case=case: RUNNERS.get(case["kind"], combine)(strategy, rank, case)
            )
            for case in CASES
            if case["replicas"] == replicas
        }

    strategy = toy.mirrored(replicas)
    return strategy.launch(answer_all)


def as_recorded(own, keys):
    """The replicas' answers, arranged as TensorFlow's one process saw them."""
    found = {}
    for key in keys:
        values = [answer[key] for answer in own]
        if key == "steps":
            found[key] = [list(step) for step in zip(*values, strict=True)]
        elif key in ("last_step_shapes", "per_replica", "replica_reads"):
            found[key] = values
        else:
            assert values == values[:1] * len(values)
            found[key] = values[0]
    return found


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 5))


DIFFERENCES = {
    # Unbatched input is refused with an InputError, which says to batch it.
    "dataset_r2_n4_bNone_scalar": {"error": "ValueError"},
    "dataset_r3_n4_bNone_scalar": {"error": "ValueError"},
    # ShardValues of unequal shapes are refused before they are sent, and not by a kernel.
    **{
        f"reduce_r{replicas}_{values}_{op}_axisNone": {"error": "ValueError"}
        for replicas in (2, 3)
        for values in ("uneven", "one_empty")
        for op in ("SUM", "MEAN")
    },
    # Every value is a replica's own, so there is no plain kind whose sum could be refused.
    "reduce_r2_plain_SUM": {"value": 6},
    "reduce_r3_plain_SUM": {"value": 9},
    # Slices are even: 4 rows over 3 replicas are 2, 1 and 1, where TensorFlow has 2, 2 and 0.
    "dataset_r3_n8_b4_scalar": {"steps": [[[0, 1], [2], [3]], [[4, 5], [6], [7]]]},
    "dataset_r3_n6_b4_scalar": {"steps": [[[0, 1], [2], [3]], [[4], [5], []]]},
    "dataset_r3_n5_b4_dict": {
        "steps": [
            [
                {"a": [0, 1], "b": [[0, 0], [1, 10]]},
                {"a": [2], "b": [[2, 20]]},
                {"a": [3], "b": [[3, 30]]},
            ],
            [{"a": [4], "b": [[4, 40]]}, {"a": [], "b": []}, {"a": [], "b": []}],
        ]
    },
    "dataset_r3_n5_b4_tuple": {
        "steps": [
            [[{"a": [0, 1]}, [0, -1]], [{"a": [2]}, [-2]], [{"a": [3]}, [-3]]],
            [[{"a": [4]}, [-4]], [{"a": []}, []], [{"a": []}, []]],
        ]
    },
}


@pytest.mark.processes
@reference.each_case("distribute_input")
def test_the_answer_is_tensorflows(case):
    own = [answer[case["id"]] for answer in answers(case["replicas"])]
    recorded = {"error": case["error"]} if "error" in case else case["expect"]
    expected = recorded
    if difference := DIFFERENCES.get(case["id"]):
        expected = {**case.get("expect", {}), **difference}
        assert expected != recorded
    assert expected.keys() <= own[0].keys(), own
    assert rounded(as_recorded(own, expected)) == rounded(expected)


def test_one_replica_takes_unbatched_elements_from_either_form():
    strategy = td.OneDeviceStrategy("cpu")
    whole = strategy.distribute_dataset(Dataset.range(4))
    made = strategy.distribute_datasets_from_function(lambda context: Dataset.range(4))
    for dataset in whole, made:
        assert isinstance(dataset, td.DistributedDataset)
        assert isinstance(iterator := iter(dataset), td.DistributedIterator)
        assert [int(element) for element in iterator] == [0, 1, 2, 3]


def test_an_iterator_ends_for_good_until_it_is_initialized_again():
    iterator = iter(td.Strategy().distribute_dataset(Dataset.range(3).batch(2)))
    for _ in range(2):
        assert iterator.get_next().tolist() == [0, 1]
        assert iterator.get_next_as_optional().get_value().tolist() == [2]
        assert not iterator.get_next_as_optional().has_value()
        with pytest.raises(te.InputError, match="has_value"):
            iterator.get_next_as_optional().get_value()
        with pytest.raises(StopIteration):
            iterator.get_next()
        iterator.initialize()


def test_element_spec_describes_each_leaf_and_uses_up_no_batch():
    def batches():
        for number in range(2):
            features = {"x": np.zeros((2, 3), "float32"), "word": ["a", "b"], "ids": [[1], []]}
            yield features, torch.tensor([number] * 2)

    dataset = td.Strategy().distribute_dataset(batches())
    features = {
        "x": ((None, 3), torch.float32),
        "word": ((None,), str),
        "ids": ((None, None), list),
    }
    assert dataset.element_spec == (features, td.TensorSpec((None,), torch.int64))
    iterator = iter(dataset)
    assert iterator.element_spec == dataset.element_spec
    assert [labels.tolist() for _, labels in iterator] == [[0, 0], [1, 1]]


def test_batches_go_to_the_device_unless_the_options_say_no():
    def device(**options):
        dataset = td.OneDeviceStrategy("meta").distribute_dataset(
            [toy.X], td.InputOptions(**options)
        )
        return next(iter(dataset)).device.type

    assert (device(), device(experimental_prefetch_to_device=False)) == ("meta", "cpu")


def test_per_replica_mode_is_only_for_the_function_form():
    options = td.InputOptions(experimental_replication_mode=td.InputReplicationMode.PER_REPLICA)
    with pytest.raises(NotImplementedError, match="distribute_datasets_from_function"):
        td.Strategy().distribute_dataset([toy.X], options)


def test_input_workers_say_which_pipeline_feeds_which_replica():
    workers = td.InputWorkers([("a", ["cuda:0", "cpu"]), ("b", ["cuda:1"])])
    assert (workers.num_workers, workers.worker_devices) == (2, ("a", "b"))
    assert workers.compute_devices_for_worker(0) == ("cuda:0", "cpu")
    assert [workers.locate(replica) for replica in range(3)] == [(0, 0), (0, 1), (1, 0)]


def test_two_iterators_of_one_dataset_do_not_disturb_each_other():
    dataset = td.Strategy().distribute_dataset(Dataset.range(20).shuffle().batch(4))
    first, second = (
        torch.cat(own).tolist() for own in zip(*zip(dataset, dataset, strict=True), strict=True)
    )
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def generated(rows, size):
    yield from torch.randperm(rows).split(size) if rows else ()


INPUTS = {
    "Dataset": lambda rows, size: Dataset.range(rows).shuffle().batch(size),
    "DataLoader": lambda rows, size: DataLoader(range(rows), size, shuffle=rows > 0),
    "generator": generated,
}


def check_each_row_is_used_once(strategy, shapes):
    def read_all():
        return {
            (kind, shape): [batch.tolist() for batch in strategy.distribute_dataset(make(*shape))]
            for kind, make in INPUTS.items()
            for shape in shapes
        }

    everyone = strategy.launch(read_all)
    for key in everyone[0]:
        rows, size = key[1]
        steps = list(zip(*(own[key] for own in everyone), strict=True))
        assert sorted(row for step in steps for own in step for row in own) == [*range(rows)], key
        sizes = [len(batch) for batch in np.split(np.arange(rows), range(size, rows, size))]
        even = [[len(part) for part in np.array_split(range(n), len(everyone))] for n in sizes if n]
        assert [[len(own) for own in step] for step in steps] == even, key


@pytest.mark.parametrize(
    "replicas", [1, *(pytest.param(n, marks=pytest.mark.processes) for n in (2, 3, 4))]
)
def test_each_row_is_used_once_in_even_slices(replicas):
    draw = random.Random(replicas).randint
    shapes = [(0, 3), (1, 1), (1, 9), *((draw(1, 40), draw(1, 12)) for _ in range(20))]
    check_each_row_is_used_once(toy.mirrored(replicas), shapes)


@pytest.mark.processes
def test_shards_of_any_lengths_are_used_up_together():
    def read():
        def shard(context):
            own = context.input_pipeline_id
            return [torch.full((2, 1), own)] * (0, 3, 1)[own]

        options = td.InputOptions(replication_mode="per_replica")
        dataset = strategy.distribute_datasets_from_function(shard, options)
        return dataset.element_spec, [(*batch.shape, int(batch.sum())) for batch in dataset]

    strategy, none = toy.mirrored(3), (0, 1, 0)
    specs, steps = zip(*strategy.launch(read), strict=True)
    assert specs == (((None, 1), torch.int64),) * 3
    assert steps == ([none] * 3, [(2, 1, 2)] * 3, [(2, 1, 4), none, none])


@pytest.mark.processes
def test_saved_state_goes_on_from_every_place_on_another_number_of_replicas():
    def rest(strategy, iterator):
        return [strategy.gather(batch).tolist() for batch in iterator]

    def record(strategy):
        found = {}
        for kind, make in INPUTS.items():
            iterator, states, batches = iter(strategy.distribute_dataset(make(10, 3))), [], []
            if kind != "generator":
                iterator.initialize()  # so that it is not the first pass
            states.append(json.dumps(iterator.state_dict()))
            for batch in iterator:
                batches.append(strategy.gather(batch).tolist())
                states.append(json.dumps(iterator.state_dict()))
            found[kind] = states, batches
        return found

    def resume(strategy, kind, state):
        iterator = iter(strategy.distribute_dataset(INPUTS[kind](10, 3)))
        iterator.load_state_dict(json.loads(state))
        return rest(strategy, iterator)

    two, three = toy.mirrored(2), toy.mirrored(3)
    recorded, same = two.launch(record, (two,))
    assert recorded == same
    found = three.launch(lambda: {k: [resume(three, k, s) for s in recorded[k][0]] for k in INPUTS})
    for kind, (_, batches) in recorded.items():
        assert found[0][kind] == [batches[place:] for place in range(5)], kind


def test_state_of_another_input_or_a_newer_version_is_refused():
    iterator = iter(td.Strategy().distribute_dataset(Dataset.range(9).batch(2)))
    next(iterator)
    with pytest.raises(te.InputError, match="middle of an input of size"):
        iter(td.Strategy().distribute_dataset(toy.rows().batch(2))).load_state_dict(
            iterator.state_dict()
        )
    with pytest.raises(te.InputError, match="Upgrade torchest"):
        iterator.load_state_dict({**iterator.state_dict(), "version": 99})
