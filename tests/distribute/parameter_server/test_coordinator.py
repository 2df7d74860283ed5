import os
import signal
import time
from concurrent.futures import CancelledError

import pytest
import torch
import torch.nn.functional as F

import torchest as te
from tests.support import toy
from tests.support.transports import each_transport
from torchest.distribute import ClusterCoordinator, ParameterServerStrategy, RemoteValue

pytestmark = pytest.mark.processes


@each_transport
def test_functions_run_on_the_workers_with_their_own_input_and_shared_variables(transport):
    strategy = ParameterServerStrategy(2, 1, transport=transport)
    with strategy.scope():
        total = te.distribute.variable(0)

    def step(iterator, scale):
        time.sleep(0.05)
        batch = strategy.run(lambda batch: batch * scale, args=(next(iterator),))
        total.assign_add(batch.sum())
        return {"pid": os.getpid(), "first": int(batch[0])}

    def dataset_fn():
        return strategy.distribute_datasets_from_function(shard)

    def shard(context):
        batches = te.data.Dataset.range(1000).batch(2)
        return batches.shard(context.num_input_pipelines, context.input_pipeline_id)

    with ClusterCoordinator(strategy) as coordinator:
        iterator = iter(coordinator.create_per_worker_dataset(dataset_fn))
        values = [coordinator.schedule(step, (iterator,), {"scale": 10}) for _ in range(30)]
        assert isinstance(values[0], RemoteValue)
        coordinator.join()
        assert coordinator.done()
        results = coordinator.fetch({"all": values})["all"]
        with pytest.raises(te.ConfigError, match="Only a worker"):
            next(iterator)
    pids = {result["pid"] for result in results}
    assert len(pids - {os.getpid()}) == 2
    firsts = [[result["first"] for result in results if result["pid"] == pid] for pid in pids]
    for start, own in zip((0, 20), sorted(firsts), strict=True):
        assert own == list(range(start, start + 40 * len(own), 40))
    assert total.item() == sum(2 * result["first"] + 10 for result in results)


@each_transport
def test_one_worker_trains_a_shared_model_as_a_plain_loop_does(transport):
    def build():
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"net": toy.net(), "table": te.distribute.Embedding(30, 3)})
        return model, torch.optim.Adagrad(model.parameters(), 0.1)

    def backward(model, features, labels):
        F.cross_entropy(model.net(features["x"]) + model.table(features["id"]), labels).backward()

    def step(shared, iterator):
        with shared.step() as model:
            backward(model, *next(iterator))

    strategy = ParameterServerStrategy(1, 2, transport=transport)
    with ClusterCoordinator(strategy) as coordinator:
        with strategy.scope():
            shared = coordinator.share(*build())
        with pytest.raises(te.ConfigError, match=r"coordinator\.share"):
            coordinator.schedule(step, build())
        iterator = iter(coordinator.create_per_worker_dataset(toy.batches))
        for _ in range(5):
            coordinator.schedule(step, (shared, iterator))
        coordinator.join()
        trained = shared.state_dict()
    model, optimizer = build()
    for batch in toy.plain_batches():
        optimizer.zero_grad()
        backward(model, *batch)
        optimizer.step()
    toy.assert_close(trained, model.state_dict())


def test_an_error_is_raised_once_and_cancels_what_was_waiting(tmp_path):
    def fail():
        while not (tmp_path / "queued").exists():
            time.sleep(0.01)
        raise ValueError("no good")

    with ClusterCoordinator(ParameterServerStrategy(1, 1)) as coordinator:
        failed, waiting = coordinator.schedule(fail), coordinator.schedule(int)
        (tmp_path / "queued").touch()
        with pytest.raises(te.ReplicaError, match=r"worker:0.*ValueError: no good"):
            coordinator.join()
        pytest.raises(te.ReplicaError, failed.fetch)
        pytest.raises(CancelledError, waiting.fetch)
        assert coordinator.schedule(abs, (-3,)).fetch() == 3


@each_transport
def test_a_function_lost_with_its_worker_runs_again_and_all_tasks_end(tmp_path, cluster, transport):
    def work(number):
        if number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number**2

    def script():
        coordinator = ClusterCoordinator(ParameterServerStrategy(transport=transport))
        return coordinator.fetch([coordinator.schedule(work, (number,)) for number in range(8)])

    tasks = cluster(chief=1, worker=2, ps=1).start_all(script)
    assert tasks["chief:0"].result() == [number**2 for number in range(8)]
    assert sorted(task.wait() for task in tasks.values()) == [-signal.SIGKILL, 0, 0, 0]
