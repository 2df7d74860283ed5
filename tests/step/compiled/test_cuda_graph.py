"""`cuda_graphs=True`, with a stand-in for the device. The tests on a real one are marked `gpu`."""

import contextlib

import pytest
import torch
from torch import nn

import torchest as te
from tests.step.compiled.test_whole_step import Seen, at_2, even, loss_fn, reads_a_value
from tests.support import toy
from torchest.core.logs import warn_once
from torchest.step.compiled import cuda_graph


@pytest.fixture
def replays(monkeypatch):
    """Like a CUDA graph, a replay knows only the memory that it was captured with."""
    counts = []

    def capture(self, function, inputs):
        random_state, number = torch.get_rng_state(), len(counts)
        results = [torch.empty_like(r) for r in function(*(x.clone() for x in inputs))]
        torch.set_rng_state(random_state)
        counts.append(0)

        def replay():
            counts[number] += 1
            for result, value in zip(results, function(*inputs), strict=True):
                result.copy_(value)

        return replay, results

    monkeypatch.setattr(cuda_graph.Cuda, "device_type", "cpu")
    monkeypatch.setattr(cuda_graph.Cuda, "__init__", lambda self: None)
    monkeypatch.setattr(cuda_graph.Cuda, "warming_up", lambda self: contextlib.nullcontext())
    monkeypatch.setattr(cuda_graph.Cuda, "capture", capture)
    return counts


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


def compare(folder, model_fn=loss_fn, batches=even, hooks=lambda: [], model=net, **settings):
    def trained(graphs):
        own = {**settings, "cuda_graphs": graphs}
        estimator = toy.estimator(folder / str(graphs), None, model_fn, model, **own)
        estimator.train(batches, [*hooks(), seen := Seen()], 20)
        return dict(toy.weights(estimator)), seen.steps

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_replayed_steps_have_the_bits_of_usual_ones(tmp_path, replays):
    compare(tmp_path, batches=toy.rows().batch(5).repeat(), clip_grad_norm=0.5)
    assert replays == [16 - 3, 4 - 3]  # the full batches, and each pass's last one


def test_a_parameter_that_moves_is_captured_again(tmp_path, replays):
    def move(run):
        run.model[0].weight.data = run.model[0].weight.data * 2

    compare(tmp_path, hooks=lambda: [toy.At(6, move)])
    assert replays == [3, 11]


def test_a_tensor_that_is_replaced_or_changed_in_place_is_seen(tmp_path, replays):
    def model_fn(features, labels, mode, model):
        model.total = model.total + features["x"].mul_(2).mean()
        model.last = features["x"]
        return te.EstimatorSpec(
            mode, loss=loss_fn(features, labels, mode, model).loss * model.total
        )

    class Look(te.Hook):
        def begin(self, run):
            run.model.total, run.model.last = torch.ones(()), None

        def after_step(self, run):
            assert torch.isin(run.model.last, 2 * toy.X).all()

    compare(tmp_path, model_fn, hooks=lambda: [Look()], clip_grad_norm=0.1)
    assert replays == [17]


def test_compiled_kernels_are_replayed_too(tmp_path, replays, interpreted):
    def trained(name, **settings):
        return toy.weights(
            toy.estimator(tmp_path / name, None, loss_fn, **settings).train(even, steps=6)
        )

    toy.assert_close(trained("a", compile=True, cuda_graphs=True), trained("b"))
    assert replays == [3]


def watch_layer(run):
    run.model[0].register_forward_hook(lambda _, __, output: 2 * output)


def checkpointed(features, labels, mode, model):
    logits = torch.utils.checkpoint.checkpoint(model[0], features["x"], use_reentrant=False)
    return te.EstimatorSpec(mode, loss=logits.square().mean())


OBSTACLES = {
    "not one graph": {"model_fn": reads_a_value},
    "has a hook": {"hooks": at_2(watch_layer)},
    "micro_batch_size": {"micro_batch_size": 3},
    "fast_paths is off": {"fast_paths": False},
    "checkpointing": {"model_fn": checkpointed},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_step_that_cannot_be_replayed_trains_as_usual_and_says_why_once(
    tmp_path, replays, caplog, reason
):
    warn_once.cache_clear()
    compare(tmp_path, **OBSTACLES[reason])
    (line,) = [text for text in caplog.messages if "CUDA graph" in text]
    assert reason in line
    assert replays == []


def test_a_value_from_the_host_is_not_frozen_into_a_graph():
    graphs = []
    torch.compile(lambda x: x * torch.rand(()), backend=lambda g, _: graphs.append(g) or g)(
        torch.ones(2, device="meta")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graph.Cuda, "device_type", "meta")
        with pytest.raises(cuda_graph.UntraceableError, match="rand is computed on the host"):
            cuda_graph.ReplayedProgram(graphs[0], [], compiles=False)


def test_without_a_gpu_it_trains_as_usual_and_says_why_once(tmp_path, caplog):
    warn_once.cache_clear()
    compare(tmp_path, train_distribute=te.distribute.OneDeviceStrategy("cpu"))
    assert [text for text in caplog.messages if "CUDA graph" in text] == [
        "Steps are not replayed as a CUDA graph, because the model is not on a GPU."
    ]
