"""Random pipelines of every operation: tf.data's answers, and the same batches however read."""

import itertools
import json
import os
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import programs
from tests.data.chains import Numbers, stream
from tests.data.programs import HORIZON
from torchest.checkpoint import codec
from torchest.data import Dataset
from torchest.data.open_source import open_source
from torchest.data.source import Partition, ReadRequest

ANSWERS = Path(__file__).parents[1] / "reference" / "pipelines" / "answers.json"
EXAMPLES = int(os.environ.get("TORCHEST_EXAMPLES", 30))

quick = settings(derandomize=True, deadline=None, max_examples=EXAMPLES)
any_program = st.integers(0, 10**6).map(
    lambda seed: programs.draw(random.Random(seed), deterministic=False)
)


class Builder(programs.Builder):
    int64, arange, total, length, scalar = torch.int64, torch.arange, torch.sum, len, int

    def __init__(self, calls=None):
        super().__init__(Dataset, calls)

    def files(self, sizes, cycle_length):
        return stream(Numbers(sizes), cycle_length).map(lambda row: row["id"])

    def add_noise(self, dataset):
        return dataset.map(lambda x: x + torch.randint(5, ()) + random.randrange(5), self.calls)

    def thin_out(self, dataset):
        return dataset.filter(lambda _: random.random() < 0.7)

    def shuffle_within(self, dataset, cycle):
        return dataset.interleave(lambda x: Dataset.range(x, x + 4).shuffle().take(2), cycle)

    def sample(self, dataset, other, stop):
        return Dataset.sample_from_datasets([dataset, self.build(other)], [2, 1], None, stop)


def read(source, positions=range(HORIZON), **request):
    batches = source.read(ReadRequest(7, 1, iter(positions), **request))
    return ([] if batch.value is None else batch.value.tolist() for batch in batches)


def opened(program, calls=None):
    return open_source(Builder(calls).build(program))


def through_a_checkpoint(state):
    return codec.decode(json.loads(json.dumps(codec.encode(state))))


def test_the_batches_are_those_of_tensorflow():
    cases = json.loads(ANSWERS.read_text())
    assert sum(bool(answer) for _, answer in cases) > 250
    for program, answer in cases:
        assert Builder().answer(program) == answer, program


@quick
@given(any_program)
def test_a_resume_from_every_position_gives_the_remaining_batches(program):
    source, whole, states = opened(program), [], [None]
    for batch in read(source):
        whole.append(batch)
        states.append(through_a_checkpoint(source.state(len(whole))))
    for start, state in enumerate(states):
        assert list(read(opened(program), range(start, HORIZON), state=state)) == whole[start:]
        assert list(read(opened(program), [start]))[: HORIZON - start] == whole[start : start + 1]


@quick
@given(any_program)
def test_a_resumed_reader_saves_states_that_resume_too(program):
    whole, state = list(read(opened(program))), None
    for position, batch in enumerate(whole):
        source = opened(program)
        assert next(read(source, [position], state=state)) == batch
        state = through_a_checkpoint(source.state(position + 1))


def test_stored_states_of_version_2_still_resume():
    cases = json.loads((ANSWERS.parents[2] / "compatibility/v0.2/streams.json").read_text())
    for program, position, state, rest in cases:
        source = opened(program)
        assert list(read(source, range(position, HORIZON), state=codec.decode(state))) == rest
        assert source.state(position) == codec.decode(state), "It was found by a replay."


@quick
@given(any_program, st.integers(2, 4))
def test_replicas_and_asynchronous_workers_share_the_same_batches(program, total):
    whole = list(read(opened(program)))
    parts = [read(opened(program), part=Partition(number, total)) for number in range(total)]
    assert [list(itertools.chain(*own)) for own in zip(*parts, strict=True)] == whole
    wandering = random.Random(total).choices(range(len(whole)), k=6) if whole else []
    assert list(read(opened(program), wandering)) == [whole[at] for at in wandering]


@pytest.mark.processes
@quick
@given(any_program)
def test_threads_and_workers_change_no_batch(program):
    whole = list(read(opened(program)))
    assert list(read(opened(program, calls=3))) == whole
    ahead = open_source(Builder(2).build(program).prefetch(2))
    assert list(read(ahead)) == whole
    start = len(whole) // 2
    resumed = read(opened(program), range(start, HORIZON), state=ahead.state(start))
    assert list(resumed) == whole[start:]
