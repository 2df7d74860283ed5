"""Tickets under random schedules and random deaths, with a clock that the test turns."""

import random
from collections import Counter

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchest as te
from torchest.cluster.topology.timeouts import Timeouts
from torchest.distribute.engine import StepPlan, StopReason
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.parameter_server.placement import place
from torchest.distribute.parameter_server.server.dispatcher import Claim, Dispatcher
from torchest.distribute.parameter_server.server.parameter_shard import ParameterShard, Push
from torchest.distribute.parameter_server.worker.leases import LeasedReader
from torchest.distribute.parameter_server.worker.parameter_client import initial_values
from torchest.state.input_state import InputState, ShardCursor


class Simulation:
    def __init__(self, workers, batches, plan, bound):
        self.now, self.batches = 0.0, batches
        position, names = InputState(0, False, [ShardCursor()]), [str(r) for r in range(workers)]
        self.dispatcher = Dispatcher(
            plan, 0, position, names, bound, Timeouts(1e9, 1e9), lambda: self.now
        )
        self.applied, self.used, self.cuts, self.worst, self.stop_reason = (
            {},
            Counter(),
            [],
            0,
            None,
        )

    def worker(self, rank, token):
        """One incarnation. It yields wherever another worker could get in, or it could die."""
        dispatcher = self.dispatcher
        while dispatcher.join(rank, token) is None:
            yield
        epoch, batch, end, done, resumes, waiting = dispatcher.epoch, None, None, None, None, True
        while True:
            if batch is None and (end is None or waiting):
                batch = dispatcher.lease(rank, token, epoch)
                if batch is None or batch >= self.batches:
                    batch, end = None, 2**62 if batch is None else batch
            claim = Claim(epoch, batch is not None, done and done[1:], None, end, resumes=resumes)
            answer = dispatcher.claim(rank, token, claim)
            if answer.evicted:
                return
            if done:
                self.used[done[0], done[2]] += 1
            done, resumes, waiting = None, None, answer.has_leases
            if answer.epoch != epoch:
                epoch, batch, end = answer.epoch, None, None
            if answer.decision and rank == 0:
                assert len(self.applied) == answer.step  # the cut is consistent
                self.cuts.append(answer.step)
                self.stop_reason, resumes = answer.decision.stop_reason, "settings"
            version = len(self.applied)
            yield
            if ticket := answer.ticket:
                self.worst = max(self.worst, len(self.applied) - version)
                self.applied.setdefault(ticket.serial, ticket.step)
                done, batch = (epoch, ticket.serial, batch, None), None
                yield


@settings(max_examples=150)
@given(
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(1, 6),
    st.none() | st.integers(1, 20),
    st.none() | st.integers(0, 2),
    st.sampled_from([0, 0.05]),
    st.integers(0, 2**16),
)
def test_every_step_and_batch_counts_once_whoever_dies(
    workers, batches, every, last, bound, deaths, seed
):
    chance = random.Random(seed)
    simulation = Simulation(workers, batches, StepPlan(0, 0, last, 2, every, None), bound)
    running = {}
    for turn in range(20_000):
        rank = chance.randrange(workers)
        if rank not in running or chance.random() < deaths:
            running[rank] = simulation.worker(rank, str(turn))
        simulation.now += 0.2 * bool(deaths)  # so that slow workers are also taken for dead
        if next(running[rank], "evicted"):
            del running[rank]
        if simulation.stop_reason:
            break
    steps = min(last or 99, 2 * batches)
    assert simulation.stop_reason is (StopReason.STEPS if steps == last else StopReason.INPUT)
    assert sorted(simulation.applied.values()) == list(range(steps))
    assert list(simulation.used.values()) == [1] * steps
    assert sorted(set(simulation.cuts)) == sorted({*range(every, steps, every), steps})
    assert bound is None or deaths or simulation.worst <= bound


def test_a_push_that_arrives_twice_is_applied_once():
    model = torch.nn.Linear(1, 1, bias=False)
    placement = place(model, {"sgd": torch.optim.SGD(model.parameters(), 1.0)}, 1)
    shard = ParameterShard(placement, 0, initial_values(model, placement, 0))
    for serial, floor in [(0, 0), (1, 0), (0, 0), (2, 2), (1, 0), (2, 2)]:
        values = shard.push(Push(serial, floor, {"sgd": [{"lr": 1.0}]}, [torch.ones(1)], [], {}))
    assert values.version == 3
    torch.testing.assert_close(values.dense[0], model.weight.detach()[0] - 3)


def test_dense_parameters_are_balanced_by_bytes():
    model = torch.nn.ParameterList(torch.zeros(size) for size in (10, 60, 30, 20))
    placement = place(model, {"sgd": torch.optim.SGD(model.parameters(), 1.0)}, 2)
    assert [sum(p.shape[0] for p in placement.dense_on(server)) for server in (0, 1)] == [60, 60]


def test_a_worker_that_had_run_out_takes_up_every_batch_that_a_dead_one_left():
    left = []
    feed = ReplicaInput(lambda: te.data.Dataset.range(3).batch(1), 0, None)
    reader = LeasedReader(feed, lambda epoch: left.pop() if left else None)
    reader.fill()
    assert reader.batch is None
    left.append(1)
    reader.fill(leases_are_waiting=True)
    reader.add_lease(2)
    first, _ = reader.take()
    reader.fill()
    assert (first.position, reader.batch.position) == (1, 2)
