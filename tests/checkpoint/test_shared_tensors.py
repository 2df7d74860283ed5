"""Frozen weights are stored once, and no checkpoint that is kept ever loses them."""

import itertools
import shutil

import farmhash
import numpy as np
import pytest
import torch
from torch import nn

import torchest as te
from tests.support import toy
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files, torch_internals

BASE_BYTES = 4 * 600 * 600
ON_CPU = te.distribute.OneDeviceStrategy("cpu")
SHARDED = te.distribute.FullyShardedStrategy(2, num_gpus=0)


def net():
    base = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(600, 3))


def job(folder, **settings):
    return toy.estimator(folder, model=net, **{"save_checkpoints_steps": 1, **settings})


def bases(folder):
    return round(sum(path.stat().st_size for path in folder.rglob("*.safetensors")) / BASE_BYTES)


class Teacher(te.Hook):
    """Changes one frozen value in each step, in a way that torch's version counter misses."""

    def after_step(self, run):
        run.model[0][1].weight.data[7, 7] = run.global_step


@pytest.mark.parametrize(
    "strategy",
    [
        None,
        pytest.param(SHARDED, marks=pytest.mark.processes),
        pytest.param(te.distribute.ParameterServerStrategy(1, 2), marks=pytest.mark.processes),
    ],
)
def test_five_checkpoints_take_one_base_across_calls(tmp_path, strategy):
    for _ in range(2):
        estimator = job(tmp_path / "a", train_distribute=strategy).train(toy.endless, steps=2)
    assert (toy.saved_steps(tmp_path / "a"), bases(tmp_path / "a")) == ([0, 1, 2, 3, 4], 1)
    expected = job(tmp_path / "b").train(toy.endless, steps=2).train(toy.endless, steps=2)
    toy.assert_close(toy.weights(estimator), toy.weights(expected), 1e-4)


def test_a_frozen_weight_that_changes_is_saved_and_its_old_files_go(tmp_path):
    job(tmp_path, keep_checkpoint_max=2).train(toy.batches, [Teacher()])
    for step in (4, 5):
        assert te.load_variable(tmp_path / f"model.ckpt-{step}", "0.1.weight")[7, 7] == step
    assert bases(tmp_path) == 3  # the first file also holds the weights that never changed


class BytesHashed(te.Hook):
    """Notes how much of the frozen weights each process hashes after its second step."""

    def __init__(self, path, monkeypatch):
        self.notes, self._patch = toy.Notes(path), monkeypatch.setattr

    def before_step(self, run):
        def hashing(data):
            self.notes.add(len(data))
            return fingerprint(data)

        if run.global_step == 2:
            fingerprint = farmhash.Fingerprint128
            self._patch(farmhash, "Fingerprint128", hashing)


@pytest.mark.parametrize(
    ("settings", "saves_that_read"),
    [
        ({}, 0),
        ({"precision": "bf16", "ema_decay": 0.9, "micro_batch_size": 2}, 0),
        ({"fast_paths": False}, 3),
        pytest.param({"replicas": 2}, 0, marks=pytest.mark.processes),
        pytest.param({"train_distribute": SHARDED}, 0, marks=pytest.mark.processes),
    ],
    ids=str,
)
def test_later_saves_do_not_read_the_base(tmp_path, monkeypatch, settings, saves_that_read):
    hashed = BytesHashed(tmp_path / "hashed", monkeypatch)
    specs = te.TrainSpec(toy.batches, hooks=[hashed]), te.EvalSpec(toy.batches, every_n_steps=2)
    te.train_and_evaluate(job(tmp_path / "run", **settings), *specs)
    assert sum(hashed.notes.read()) / BASE_BYTES == pytest.approx(saves_that_read, rel=0.02)


def _through_an_earlier_array(weight):
    array = weight.numpy()
    return lambda: array.__setitem__((7, 7), 9)


def _through_an_earlier_view(weight):
    row = weight.data[7]
    return lambda: row[7:8].fill_(9)


def _through_an_earlier_pointer(weight):
    array = np.from_dlpack(weight.detach())
    return lambda: array.fill(9)


def _in_shared_memory(weight):
    weight.share_memory_()
    return lambda: weight.data[7, 7].fill_(9)


def _then_watched_again(weight):
    return lambda: torch_internals.watch_for_writes(weight.data[7, 7].fill_(9))


WRITERS = [
    lambda weight: lambda: weight.data[7, 7].fill_(9),
    lambda weight: lambda: weight.numpy().__setitem__((7, 7), 9),
    lambda weight: lambda: setattr(weight, "data", torch.full_like(weight, 9)),
    lambda weight: lambda: torch.add(torch.zeros(1), 9, out=weight.data[7, 7:8]),
    lambda weight: lambda: torch._foreach_copy_([weight.data[7, 7]], [torch.tensor(9.0)]),
    lambda weight: (
        lambda: weight.untyped_storage().copy_(torch.full_like(weight, 9).untyped_storage())
    ),
    _through_an_earlier_array,
    _through_an_earlier_view,
    _through_an_earlier_pointer,
    _in_shared_memory,
    _then_watched_again,
]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_change_is_saved_however_it_is_made(tmp_path, writer):
    def model():
        writes.append(writer((made := net())[0][1].weight))
        return made

    writes, settings = [], {"save_checkpoints_steps": 1, "train_distribute": ON_CPU}
    estimator = toy.estimator(tmp_path, model=model, **settings)
    estimator.train(toy.batches, [toy.At(3, lambda run: writes[-1]())])
    saved = [te.load_variable(tmp_path / f"model.ckpt-{step}", "0.1.weight") for step in (2, 3, 5)]
    assert [weight[7, 7] == 9 for weight in saved] == [False, True, True]


def test_a_change_through_a_pointer_that_a_hook_has_kept_is_saved(tmp_path):
    class Keeper(te.Hook):
        def begin(self, run):
            self.array = np.from_dlpack(run.model[0][1].weight.data)

        def after_step(self, run):
            self.array[7, 7] = run.global_step

    job(tmp_path, train_distribute=ON_CPU).train(toy.batches, [Keeper()])
    assert te.load_variable(tmp_path, "0.1.weight")[7, 7] == 5


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_large_buffer_may_grow_in_place_after_a_save(tmp_path, fast_paths):
    def model():
        (made := net()).register_buffer("bank", torch.zeros(100_000))
        return made

    grow = toy.At(2, lambda run: run.model.bank.resize_(200_000).fill_(1))
    settings = {"save_checkpoints_steps": 1, "fast_paths": fast_paths}
    toy.estimator(tmp_path, model=model, **settings).train(toy.batches, [grow])
    assert te.load_variable(tmp_path, "bank").sum() == 200_000


def test_a_resume_that_undoes_a_cast_says_so(tmp_path, caplog):
    cast = toy.At(2, lambda run: run.model[0].bfloat16())
    job(tmp_path).train(toy.endless, steps=1).train(toy.endless, [cast], steps=1)
    assert "was saved as" not in caplog.text
    job(tmp_path).train(toy.endless, steps=1)
    assert "'0.0.weight' was saved as bfloat16, but training goes on in float32" in caplog.text


def test_a_kill_at_any_removal_harms_no_checkpoint(tmp_path, monkeypatch):
    remove = files.remove
    for last in itertools.count():
        left = itertools.count(last, -1)

        def failing(path, left=left):
            if next(left) <= 0:
                raise toy.Crash
            remove(path)

        folder = tmp_path / str(last)
        with monkeypatch.context() as patch, pytest.raises(toy.Crash):
            patch.setattr(files, "remove", failing)
            job(folder, keep_checkpoint_max=1).train(toy.batches, [Teacher()], max_steps=2)
            raise toy.Crash
        for step in toy.saved_steps(folder):
            Checkpoint(f"{folder}/model.ckpt-{step}").verify()
        job(folder, keep_checkpoint_max=1).train(toy.batches, [Teacher()], max_steps=3)
        assert bases(folder) <= 1 + len([*folder.rglob("manifest.json")])
        if next(left) > 0:
            break
    assert last > 6


def test_a_checkpoint_that_was_set_aside_stays_whole(tmp_path):
    job(tmp_path).train(toy.batches, [Teacher()], max_steps=3)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-1"')
    job(tmp_path, keep_checkpoint_max=1).train(toy.batches, max_steps=5)
    (aside,) = tmp_path.glob("abandoned/*/model.ckpt-3")
    assert te.load_variable(aside, "0.1.weight")[7, 7] == 3


def test_a_shared_file_that_is_deleted_is_written_again(tmp_path):
    wipe = toy.At(3, lambda run: shutil.rmtree(tmp_path / "shared"))
    estimator = job(tmp_path, save_checkpoints_steps=5).train(toy.batches, [wipe])
    Checkpoint(estimator.latest_checkpoint()).verify()


@pytest.mark.parametrize("root", ["local", "memory"])
def test_a_copy_needs_nothing_else_and_a_plain_copy_says_so(tmp_path, root):
    folder = f"memory://{tmp_path.name}" if root == "memory" else tmp_path / "job"
    estimator = job(folder).train(toy.batches)
    expected, copy = toy.weights(estimator), te.copy_checkpoint(folder, tmp_path / "out/whole")
    (tmp_path / "out/plain").mkdir()
    for name in files.list_names(path := estimator.latest_checkpoint()):
        files.copy(files.join(path, name), tmp_path / "out/plain" / name)
    files.remove(folder)
    toy.assert_same_bits(estimator.load_model(copy).state_dict(), expected)
    with pytest.raises(te.CheckpointError, match=r"use te\.copy_checkpoint"):
        estimator.load_model(tmp_path / "out/plain")
    with pytest.raises(te.CheckpointError, match="holds a checkpoint already"):
        te.copy_checkpoint(copy, copy)


def test_a_copy_into_a_model_dir_is_refused(tmp_path):
    older = job(tmp_path / "other").train(toy.batches, steps=1).model_dir
    job(tmp_path).train(toy.batches, steps=2)
    with pytest.raises(te.CheckpointError, match="is a job's model_dir"):
        te.copy_checkpoint(older, tmp_path)
    assert te.load_variable(tmp_path, "global_step") == 2


def test_a_frozen_weight_that_turns_nan_is_not_saved(tmp_path):
    spoil = toy.At(2, lambda run: run.model[0][1].bias.data.fill_(torch.nan))
    with pytest.raises(te.NanLossDuringTrainingError, match=r"0\.1\.bias"):
        job(tmp_path).train(toy.batches, [spoil])
    assert toy.saved_steps(tmp_path) == [0, 1]
