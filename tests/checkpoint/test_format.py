"""Checkpoints on disk: what they hold, which are kept, and what damage does."""

import json
import pickle
import shutil
import time
import zlib

import pytest
import safetensors.torch
import torch

import torchest as te
from tests.support import toy
from torchest.checkpoint import saver, writing
from torchest.checkpoint.folder import open_latest
from torchest.checkpoint.layout import MODEL, Index
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.retention import Retention
from torchest.checkpoint.saver import Saver
from torchest.checkpoint.snapshot import Snapshot
from torchest.checkpoint.writing import Shard, write_section

GRID = torch.arange(60.0).reshape(20, 3)


def save(folder, step=1, tensors=None, retention=None, since=0.0, **snapshot):
    tensors = {"w": torch.full((4,), float(step))} if tensors is None else tensors
    one = Saver(str(folder), retention or Retention(5), since)
    one.save(Snapshot(step, {MODEL: tensors}, **snapshot))
    one.wait()
    one.close()
    return Checkpoint(f"{folder}/model.ckpt-{step}")


def read_all(checkpoint):
    return {name: checkpoint.tensor(MODEL, name) for name in checkpoint.entries(MODEL)}


def listed_steps(folder):
    paths = te.get_checkpoint_state(folder).all_model_checkpoint_paths
    return [int(path.rpartition("-")[2]) for path in paths]


@pytest.mark.parametrize("budget", [2**30, 0], ids=["copied", "streamed"])
@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_every_kind_of_tensor_comes_back(tmp_path, monkeypatch, budget, remote):
    monkeypatch.setattr(saver, "COPY_BUDGET_BYTES", budget)
    tensors = {
        "whole": GRID,
        "tied": GRID,
        "transposed": GRID.t(),
        "first rows": GRID[:5],
        "overlapping rows": GRID[3:9],
        "a column": GRID[:, 1],
        "expanded": torch.ones(1).expand(3, 2),
        "trained": torch.nn.Parameter(torch.ones(2)),
        "bf16": GRID.bfloat16() / 7,
        "complex": torch.tensor([1 + 2j]).conj(),
        "complex scalar": torch.tensor(3j),
        "flags": GRID > 9,
        "scalar": torch.tensor(2**60),
        "no rows": torch.zeros(0, 3),
        "no columns": torch.zeros(3, 0, dtype=torch.int8),
    }
    checkpoint = save(f"memory:/{tmp_path}" if remote else tmp_path, tensors=tensors)
    toy.assert_same_bits(read_all(checkpoint), tensors)


def test_the_files_are_plain_safetensors_and_hold_tied_weights_once(tmp_path):
    save(tmp_path, tensors={"a": GRID, "b": GRID.detach()})
    (file,) = tmp_path.glob("*/*.safetensors")
    toy.assert_same_bits(safetensors.torch.load_file(file), {"a": GRID})


def test_later_changes_do_not_reach_a_checkpoint_that_is_being_written(tmp_path):
    live, one = torch.zeros(1000), Saver(str(tmp_path), Retention(), 0)
    for step in range(4):
        one.save(Snapshot(step, {MODEL: {"w": live}}))
        live += 1
    one.wait()
    one.close()
    means = [te.load_variable(tmp_path / f"model.ckpt-{step}", "w").mean() for step in range(4)]
    assert means == [0, 1, 2, 3]


def test_slices_of_several_writers_and_files_read_as_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 50)
    written = Index()
    for start, stop in (13, 20), (0, 0), (0, 13):
        shard = {"table": Shard(GRID[start:stop], start, 20)}
        written.add(write_section(f"{tmp_path}/model.ckpt-1", MODEL, shard))
    checkpoint = save(tmp_path, tensors={}, written=written)
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 6
    for start in range(20):
        for stop in range(start, 21):
            assert torch.equal(checkpoint.tensor(MODEL, "table", start, stop), GRID[start:stop])


def test_a_missing_slice_is_an_error_and_not_garbage(tmp_path):
    written = write_section(f"{tmp_path}/model.ckpt-1", MODEL, {"t": Shard(GRID[:9], 0, 20)})
    with pytest.raises(te.CheckpointError, match="lacks some of the rows of 't'"):
        read_all(save(tmp_path, tensors={}, written=written))


def test_variables_are_listed_and_loaded_by_name(tmp_path):
    save(tmp_path, 7, {"layer.weight": GRID.bfloat16()})
    assert te.list_variables(tmp_path) == [("global_step", []), ("layer.weight", [20, 3])]
    assert te.load_variable(tmp_path, "global_step") == 7
    assert te.load_variable(tmp_path / "model.ckpt-7", "layer.weight").tolist() == GRID.tolist()
    with pytest.raises(te.NotFoundError, match=r"Did you mean 'layer\.weight'"):
        te.load_variable(tmp_path, "layer.wieght")


def test_the_state_file_has_tensorflows_form_and_survives_a_move(tmp_path):
    for step in 8, 9, 10:
        save(tmp_path / "a", step, retention=Retention(2))
    assert (tmp_path / "a/checkpoint").read_text().splitlines() == [
        'model_checkpoint_path: "model.ckpt-10"',
        'all_model_checkpoint_paths: "model.ckpt-9"',
        'all_model_checkpoint_paths: "model.ckpt-10"',
    ]
    moved = (tmp_path / "a").rename(tmp_path / "b [1]")
    assert toy.saved_steps(moved) == listed_steps(moved) == [9, 10]
    assert te.latest_checkpoint(moved) == f"{moved}/model.ckpt-10"
    assert te.get_checkpoint_state(tmp_path / "a") is te.latest_checkpoint(tmp_path / "a") is None


def test_editing_the_state_file_rolls_back_and_losing_it_loses_nothing(tmp_path):
    for step in 1, 2, 3:
        save(tmp_path, step)
    (tmp_path / "checkpoint").write_bytes(b'\xef\xbb\xbfmodel_checkpoint_path: "model.ckpt-2"\r\n')
    assert open_latest(str(tmp_path)).step == 2
    (tmp_path / "checkpoint").unlink()
    assert open_latest(str(tmp_path)).step == 3


@pytest.mark.parametrize("keep", [None, 0])
def test_without_a_maximum_all_are_kept(tmp_path, keep):
    for step in range(7):
        save(tmp_path, step, retention=Retention(keep))
    assert toy.saved_steps(tmp_path) == list(range(7))


def test_one_checkpoint_in_every_n_hours_is_kept_for_good(tmp_path, monkeypatch):
    for step in range(12):  # one in 50 minutes, each saved by a new process
        monkeypatch.setattr(time, "time", lambda step=step: 5e8 + step * 50 * 60)
        save(tmp_path, step, retention=Retention(2, keep_every_hours=2), since=5e8)
    assert toy.saved_steps(tmp_path) == [3, 6, 9, 10, 11]
    assert listed_steps(tmp_path) == [10, 11]


def test_a_wanted_checkpoint_is_pruned_once_it_is_let_go(tmp_path):
    wanted = {1}
    for step in 1, 2, 3:
        save(tmp_path, step, retention=Retention(1, is_pinned=wanted.__contains__))
    assert toy.saved_steps(tmp_path) == [1, 3]
    save(tmp_path, 4, retention=Retention(1))
    assert toy.saved_steps(tmp_path) == [4]


def test_what_a_kill_left_is_ignored_and_then_cleared(tmp_path):
    save(tmp_path, 1)
    for step in 2, 3:
        write_section(f"{tmp_path}/model.ckpt-{step}", MODEL, {"w": GRID})
    assert open_latest(str(tmp_path)).step == 1
    save(tmp_path, 3)
    assert sorted(file.parent.name[-1] for file in tmp_path.glob("*/*.safetensors")) == ["1", "3"]


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "flipped early": lambda file: flip(file, 20),
    "flipped late": lambda file: flip(file, -3),
    "removed": lambda file: file.unlink(),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return toy.estimator(folder, save_checkpoints_steps=3).train(toy.endless, max_steps=6)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "model-*", "optimizer-*"])
def test_training_falls_back_from_damage_with_a_warning(tmp_path, trained, caplog, name, damage):
    folder = shutil.copytree(trained.model_dir, tmp_path / "copy")
    (file,) = (folder / "model.ckpt-6").glob(name)
    DAMAGE[damage](file)
    steps = []
    hook = toy.At(4, lambda run: steps.append(run.global_step))
    again = toy.estimator(folder).train(toy.endless, [hook], max_steps=6)
    assert steps == [4]
    assert "model.ckpt-6" in caplog.text
    assert "Looking for an earlier checkpoint" in caplog.text
    toy.assert_same_bits(toy.weights(again), toy.weights(trained))
    assert open_latest(str(folder)).step == 6


def test_with_no_intact_checkpoint_training_does_not_start_afresh(tmp_path):
    save(tmp_path)
    flip(next(tmp_path.glob("*/model-*")), -1)
    with pytest.raises(te.CheckpointError, match=r"No checkpoint in .* is intact"):
        toy.estimator(tmp_path).train(toy.batches)


def rewrite_manifest(checkpoint, change):
    with open(f"{checkpoint.path}/manifest.json", "r+") as file:
        manifest = json.load(file)
        del manifest["crc32"]
        change(manifest)
        manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
        file.seek(0)
        file.truncate()
        json.dump(manifest, file)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    save(tmp_path, 1)
    rewrite_manifest(save(tmp_path, 2), lambda manifest: manifest.update(version=99))
    with pytest.raises(te.CheckpointError, match=r"format version 99.*Upgrade torchest"):
        open_latest(str(tmp_path))


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    def point_away(manifest):
        manifest["files"]["../checkpoint"] = {"bytes": 1, "crc32": 0}

    rewrite_manifest(save(tmp_path), point_away)
    with pytest.raises(te.CheckpointError, match="a file outside it"):
        open_latest(str(tmp_path))


def test_nothing_is_unpickled_to_resume(tmp_path, trained, monkeypatch):
    folder = shutil.copytree(trained.model_dir, tmp_path / "copy")
    assert {file.suffix for file in folder.glob("model.ckpt-*/*")} == {".json", ".safetensors"}
    for module, name in (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load"):
        monkeypatch.setattr(module, name, None)
    assert toy.estimator(folder).train(toy.endless, steps=1).get_variable_value("global_step") == 7
