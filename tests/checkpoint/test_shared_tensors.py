"""Frozen weights are stored once, and no checkpoint that is kept ever loses them."""

import itertools
import shutil

import pytest
import torch
from torch import nn

import torchest as te
from tests.support import toy
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files

BASE_BYTES = 4 * 600 * 600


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
        pytest.param(
            te.distribute.FullyShardedStrategy(2, num_gpus=0), marks=pytest.mark.processes
        ),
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
