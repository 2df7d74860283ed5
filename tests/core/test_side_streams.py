"""The order of the copies on side streams, on a stand-in. `tests/gpu` has the real thing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import torchest as te
from tests.support import toy
from tests.support.pretend_gpu import DEVICE, PretendTensor, Stream
from torchest.core import side_streams


def job(folder, **settings):
    def model():
        return nn.Sequential(nn.BatchNorm1d(4), toy.net(0.5))

    strategy = te.distribute.OneDeviceStrategy(DEVICE)
    given = {"train_distribute": strategy, "save_checkpoints_steps": 2, **settings}
    return toy.estimator(folder, model=model, **given)


def checkpoints(folder):
    paths = {step: f"{folder}/model.ckpt-{step}" for step in toy.saved_steps(folder)}
    return {
        (step, name): te.load_variable(path, name)
        for step, path in paths.items()
        for name, _ in te.list_variables(path)
    }


def beside_main(gpu):
    return {direction for direction, stream in gpu.copies if stream is not gpu.main}


def test_each_checkpoint_is_that_of_the_plain_path_also_after_a_resume(tmp_path, pretend_gpu):
    job(tmp_path / "plain").train(toy.endless, max_steps=8)
    assert beside_main(pretend_gpu) == set()
    with pytest.raises(toy.Crash):
        job(tmp_path / "fast", gpu_fast_paths=True).train(toy.endless, [toy.At(5, toy.crash)])
    job(tmp_path / "fast", gpu_fast_paths=True).train(toy.endless, max_steps=8)
    assert beside_main(pretend_gpu) == {"in", "out"}
    assert toy.saved_steps(tmp_path / "fast") == [0, 2, 4, 6, 8]
    toy.assert_same_bits(checkpoints(tmp_path / "fast"), checkpoints(tmp_path / "plain"))


def test_they_need_fast_paths_too(tmp_path, pretend_gpu):
    job(tmp_path, gpu_fast_paths=True, fast_paths=False).train(toy.batches)
    assert pretend_gpu.copies
    assert beside_main(pretend_gpu) == set()


def test_no_batch_is_read_sooner_than_on_the_plain_path(tmp_path, pretend_gpu):
    def history(name, **settings):
        events = []

        def input_fn():
            for batch in toy.plain_batches():
                events.append(("read", torch.rand(()).item()))
                yield batch

        hooks = [toy.At(step, lambda run: events.append("step")) for step in range(1, 6)]
        job(tmp_path / name, **settings).train(input_fn, hooks)
        return events

    assert history("fast", gpu_fast_paths=True) == history("plain")


def test_checkpoints_reuse_their_buffers_and_the_host_does_not_wait(
    tmp_path, pretend_gpu, monkeypatch
):
    buffers, download = [], side_streams.download

    def noting(tensor, buffer):
        before = len(pretend_gpu.waits)
        download(tensor, buffer)
        buffers.append(buffer)
        assert len(pretend_gpu.waits) == before

    monkeypatch.setattr(side_streams, "download", noting)
    job(tmp_path, gpu_fast_paths=True).train(toy.endless, max_steps=8)
    weights, momenta = 9, 6
    assert len(buffers) == 5 * weights + 4 * momenta
    assert len({id(buffer) for buffer in buffers}) == weights + momenta


def test_without_room_for_a_clone_the_copy_blocks(pretend_gpu, monkeypatch):
    def clone(self, **_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PretendTensor, "clone", clone, raising=False)
    buffer = torch.empty(3, pin_memory=True)
    side_streams.download(torch.ones(3, device=DEVICE), buffer)
    assert buffer.tolist() == [1, 1, 1]


def test_every_kind_of_leaf_arrives(pretend_gpu):
    dense = {"tensor": toy.X, "array": toy.X.numpy(), "expanded": toy.X[:1].expand(toy.ROWS, 4)}
    others = {"text": np.array(["a"]), "ragged": [toy.Y], "packed": pack_sequence([toy.Y])}
    features, labels = side_streams.upload(({**dense, **others}, None), DEVICE)
    assert [stream is pretend_gpu.main for _, stream in pretend_gpu.copies[:3]] == [False] * 3
    for name, leaf in dense.items():
        assert features[name].device == DEVICE
        assert features[name].tolist() == leaf.tolist()
    assert features["ragged"][0].device == features["packed"].data.device == DEVICE
    assert (features["text"].tolist(), labels) == (["a"], None)


@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize("omitted", ["wait_stream", "record_stream"])
def test_the_stand_in_notices_what_is_omitted(pretend_gpu, monkeypatch, direction, omitted):
    owner = Stream if omitted == "wait_stream" else PretendTensor
    monkeypatch.setattr(owner, omitted, lambda *_: None)
    if direction == "in":
        side_streams.upload(toy.X, DEVICE).sum()
    else:
        side_streams.download(torch.ones(3, device=DEVICE), torch.empty(3, pin_memory=True))
    assert pretend_gpu.races if omitted == "wait_stream" else pretend_gpu.unrecorded()
    pretend_gpu.forget()
