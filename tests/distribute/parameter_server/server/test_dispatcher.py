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
from torchest.distribute.parameter_server.server.dispatcher import Claim, Dispatcher, HeldBatch
from torchest.distribute.parameter_server.server.parameter_shard import ParameterShard, Push
from torchest.distribute.parameter_server.worker.leases import LeasedReader
from torchest.distribute.parameter_server.worker.parameter_client import initial_values
from torchest.state.input_state import InputState, ShardCursor

MOST = 18  # batches in a job


def counting_shard(server):
    """A real shard. A push subtracts 1 from the weight that stands for its batch."""
    model = torch.nn.ParameterList(torch.zeros(4 * MOST) for _ in range(2))
    placement = place(model, {"sgd": torch.optim.SGD(model.parameters(), 1.0)}, 2)
    return ParameterShard(placement, server, initial_values(model, placement, server))


class Simulation:
    def __init__(self, workers, batches, plan, bound, sharded, run):
        self.now, self.batches, self.sharded = 0.0, batches, sharded
        position = InputState(0, sharded, [ShardCursor() for _ in range(workers if sharded else 1)])
        names, never = [str(rank) for rank in range(workers)], Timeouts(1e9, 1e9)
        self.dispatcher = Dispatcher(plan, 0, position, names, bound, never, lambda: self.now)
        self.piggybacks, self.run = bound is None, run if bound is None else 1
        self.servers = [counting_shard(0), counting_shard(1)]
        self.cuts, self.worst, self.stop_reason = [], 0, None

    def applied(self, server):
        return (-self.servers[server].pull().dense[0]).int().tolist()

    def settle(self, tickets):
        for ticket in tickets:
            done = set()
            for server in self.servers:
                done |= server.fence(ticket.serial, ticket.attempt)
                yield
            self.dispatcher.settle(ticket, [0 in done, 1 in done])

    def worker(self, rank, token, chance):
        """One incarnation. It yields wherever another worker could get in, or it could die."""
        dispatcher = self.dispatcher
        while (cursor := dispatcher.join(rank, token)) is None:
            yield from self.settle(dispatcher.in_doubt())
            yield
        epoch, own, waiting = dispatcher.epoch, cursor.batch, True
        hand, spare, tickets, done, end, resumes = [], [], [], [], None, None

        def fill(count):
            nonlocal end, own
            while len(hand) < count and (end is None or waiting or spare):
                position, own = own, own + 1
                if not self.sharded:
                    position = spare.pop(0) if spare else dispatcher.lease(rank, token, epoch)
                if position is None or position >= self.batches:
                    end = 2**62 if position is None else position
                    return
                hand.append(HeldBatch(position, ShardCursor(own) if self.sharded else None))

        def claim(returns=()):
            nonlocal done, resumes
            leases = 0 if self.sharded or not hand else chance.randrange(self.run)
            wanted, holds = hand[len(tickets) :], bool(tickets)
            wishes = Claim(epoch, wanted, done, returns, end, leases, holds, resumes=resumes)
            done, resumes = [], None
            return dispatcher.claim(rank, token, wishes)

        while True:
            if not tickets or chance.random() < 0.1:
                fill(1)
                returns, tickets = tickets, []
                reply = claim(returns)
            else:
                ticket, position = tickets.pop(0), hand.pop(0).position
                index = MOST * rank * self.sharded + epoch * self.batches + position
                gradient = torch.nn.functional.one_hot(torch.tensor(index), 4 * MOST).float()
                settings = {"sgd": [{"lr": 1.0}]}
                push = Push(*ticket[:3:2], settings, [gradient], [], {}, ticket.attempt)
                version, reply, refused = self.servers[0].pull().version, None, False
                for server in chance.sample(range(2), 2):
                    yield
                    found = self.servers[server].push(push)
                    refused |= found.refused
                    self.worst = max(self.worst, found.version - version - 1 if server == 0 else 0)
                    if server == 0 and self.piggybacks and len(tickets) < min(self.run, 2):
                        fill(self.run)
                        reply = claim()
                done.append(ticket.serial)
                yield
                if refused:
                    assert claim().evicted
                    return
                if reply is None:
                    continue
            if reply.evicted:
                return
            tickets, waiting = [*tickets, *reply.tickets], reply.has_leases
            if reply.epoch != epoch or reply.redo is not None:
                assert not tickets
                epoch, hand, end, own = reply.epoch, [], None, 0
                spare = [] if reply.redo is None else [reply.redo]
            spare += reply.leases
            if reply.decision and rank == 0:
                assert self.applied(0) == self.applied(1)
                assert sum(self.applied(0)) == reply.step
                self.cuts.append(reply.step)
                self.stop_reason, resumes = reply.decision.stop_reason, "settings"
            yield from self.settle(reply.in_doubt)
            if not tickets:
                yield


@settings(max_examples=200)
@given(
    st.integers(1, 4),
    st.integers(1, MOST // 2),
    st.integers(1, 6),
    st.none() | st.integers(1, 20),
    st.none() | st.integers(0, 2),
    st.sampled_from([0, 0.05, 0.1]),
    st.booleans(),
    st.sampled_from([1, 2, 5]),
    st.integers(0, 2**16),
)
def test_every_server_applies_every_batch_once_whoever_dies_or_freezes(
    workers, batches, every, last, bound, faults, sharded, run, seed
):
    chance = random.Random(seed)
    plan = StepPlan(0, 0, last, 2, every, None)
    simulation = Simulation(workers, batches, plan, bound, sharded, run)
    running, frozen = {}, []
    for turn in range(50_000):
        rank = chance.randrange(workers)
        if rank not in running or chance.random() < faults:
            frozen.append(running.get(rank, iter(())))
            running[rank] = simulation.worker(rank, str(turn), chance)
        if chance.random() < faults:  # a push of one that was replaced arrives late
            next(chance.choice(frozen[-3:]), None)
        simulation.now += 0.2 * bool(faults)  # so that slow workers are also taken for dead
        if next(running[rank], "evicted"):
            del running[rank]
        if simulation.stop_reason:
            break
    steps = min(last or 99, 2 * batches * (workers if sharded else 1))
    assert simulation.stop_reason is (StopReason.STEPS if steps == last else StopReason.INPUT)
    assert simulation.applied(0) == simulation.applied(1)
    assert Counter(simulation.applied(0)) == Counter({1: steps, 0: 4 * MOST - steps})
    assert sorted(set(simulation.cuts)) == sorted({*range(every, steps, every), steps})
    assert bound is None or faults or simulation.worst <= bound


def test_a_push_that_arrives_twice_is_applied_once():
    model = torch.nn.Linear(1, 1, bias=False)
    placement = place(model, {"sgd": torch.optim.SGD(model.parameters(), 1.0)}, 1)
    shard = ParameterShard(placement, 0, initial_values(model, placement, 0))
    for serial, floor in [(0, 0), (1, 0), (0, 0), (2, 2), (1, 0), (2, 2)]:
        values = shard.push(Push(serial, floor, {"sgd": [{"lr": 1.0}]}, [torch.ones(1)], [], {}))
    assert values.version == 3
    torch.testing.assert_close(values.dense[0], model.weight.detach()[0] - 3)


def test_a_fence_answers_for_the_servers_that_a_push_has_spared_and_refuses_a_late_one():
    shard, push = counting_shard(0), Push(0, 0, {}, [torch.ones(4 * MOST)], [], {}, spared=(2,))
    assert not shard.push(push).refused
    assert (shard.fence(0, 0), shard.fence(1, 0)) == ({0, 2}, set())
    assert shard.push(push._replace(serial=1)).refused
    assert not shard.push(push._replace(serial=2, floor=2)).refused
    assert shard.push(push).refused  # the job has gone on without its worker


def test_dense_parameters_are_balanced_by_bytes():
    model = torch.nn.ParameterList(torch.zeros(size) for size in (10, 60, 30, 20))
    placement = place(model, {"sgd": torch.optim.SGD(model.parameters(), 1.0)}, 2)
    assert [sum(p.shape[0] for p in placement.dense_on(server)) for server in (0, 1)] == [60, 60]


def test_a_worker_that_had_run_out_takes_up_every_batch_that_a_dead_one_left():
    left = []
    feed = ReplicaInput(lambda: te.data.Dataset.range(3).batch(1), 0, None)
    reader = LeasedReader(feed, lambda epoch: left.pop() if left else None)
    reader.fill()
    assert not reader.batches
    left.append(1)
    reader.fill(leases_are_waiting=True)
    reader.add_leases([2])
    first = reader.take()
    reader.fill()
    assert (first.position, reader.batches[0].position) == (1, 2)
