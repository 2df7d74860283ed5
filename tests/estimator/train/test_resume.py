"""A kill does not change the answer."""

import itertools
import os
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchest as te
from tests.support import toy


def noise():
    return torch.randn(4) * 0.1 + np.random.rand() * 0.1 + random.random() * 0.1


class Augmented(torch.utils.data.Dataset):
    def __init__(self, reads=None):
        self.reads = reads

    def __len__(self):
        return toy.ROWS

    def __getitem__(self, index):
        if self.reads:
            self.reads.add([os.getpid(), index])
        return {"x": toy.X[index] + noise(), "id": index}, toy.Y[index]


def dataset():
    augmented = toy.rows().shuffle().map(lambda f, y: ({**f, "x": f["x"] + noise()}, y))
    return augmented.batch(8)


def loader():
    return DataLoader(Augmented(), batch_size=8, shuffle=True)


def generator():
    for ids in torch.from_numpy(np.random.permutation(toy.ROWS)).split(8):
        yield {"x": toy.X[ids] + noise(), "id": ids}, toy.Y[ids]


def hard_job(folder, replicas, model_fn=toy.model_fn, **settings):
    return toy.estimator(
        folder,
        replicas,
        model_fn,
        model=lambda: nn.Sequential(
            nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 3)
        ),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7),
        lr_scheduler_interval="epoch",
        precision="bf16",
        keep_checkpoint_max=None,
        **{"save_checkpoints_steps": 1, **settings},
    )


class CopyEach(te.CheckpointSaverListener):
    """Keeps each checkpoint as a kill right after it would have left it."""

    def __init__(self, folder):
        self.folder = folder

    def after_save(self, run, step):
        name = f"model.ckpt-{step}"
        shutil.copytree(f"{run.config.model_dir}/{name}", self.folder / str(step) / name)


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.processes)])
@pytest.mark.parametrize(
    ("input_fn", "fast"), [(dataset, True), (loader, False), (generator, True)]
)
def test_resuming_from_every_step_is_bit_identical(tmp_path, input_fn, fast, replicas):
    # No seed is given: the one that the first run makes up must come back from the checkpoint.
    whole = hard_job(tmp_path / "whole", replicas, random_seed=None, fast_paths=fast)
    whole.train(input_fn, epochs=3, saving_listeners=[CopyEach(tmp_path)])
    for step in range(10):
        resumed = hard_job(
            tmp_path / str(step),
            replicas,
            random_seed=None,
            fast_paths=fast,
            save_checkpoints_steps=99,
        )
        resumed.train(input_fn, epochs=3)
        assert resumed.get_variable_value("global_step") == 9
        toy.assert_same_bits(toy.weights(resumed), toy.weights(whole))


def noting(notes):
    def model_fn(features, labels, mode, model, global_step):
        notes.add([global_step, toy.rank(), features["id"].tolist(), features["x"].tolist()])
        return toy.model_fn(features, labels, mode, model)

    return model_fn


def batches_in(notes):
    """The rows and their augmented values in each step. A step that was repeated counts once."""
    last = {(step, rank): (ids, x) for step, rank, ids, x in notes.read()}
    steps = itertools.groupby(sorted(last.items()), lambda item: item[0][0])
    return {
        step: [row for _, (ids, x) in parts for row in zip(ids, x, strict=True)]
        for step, parts in steps
    }


@pytest.mark.processes
def test_a_real_kill_in_the_second_epoch_changes_neither_rows_nor_weights(tmp_path, cluster):
    def job(name, hooks=()):
        notes = toy.Notes(tmp_path / f"{name}.notes")
        estimator = hard_job(tmp_path / name, 3, noting(notes), save_checkpoints_steps=2)
        listeners = [te.CheckpointSaverListener()]  # which makes the loop wait for each save
        estimator.train(loader, hooks, saving_listeners=listeners, epochs=3)
        return batches_in(notes), toy.weights(estimator)

    kill = toy.At(5, lambda run: os.kill(os.getpid(), signal.SIGKILL), rank=0)
    assert cluster().spawn("killed", lambda: job("killed", [kill])).wait() == -signal.SIGKILL
    assert toy.saved_steps(tmp_path / "killed") == [0, 2, 4]
    (rows, weights), (expected_rows, expected_weights) = job("killed"), job("whole")
    assert rows == expected_rows
    toy.assert_same_bits(weights, expected_weights)


@pytest.mark.processes
@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("input_fn", [dataset, loader, generator])
def test_another_number_of_replicas_goes_on_with_the_same_batches(tmp_path, input_fn, replicas):
    whole, before, after = (toy.Notes(tmp_path / name) for name in ("whole", "before", "after"))
    toy.estimator(tmp_path / "a", 1, noting(whole)).train(input_fn, epochs=3)
    with pytest.raises(toy.Crash):
        first = toy.estimator(tmp_path / "b", 2, noting(before), save_checkpoints_steps=4)
        first.train(input_fn, [toy.At(6, toy.crash, 0)], epochs=3)
    toy.estimator(tmp_path / "b", replicas, noting(after)).train(input_fn, epochs=3)
    assert min(batches_in(after)) == 4
    assert {**batches_in(before), **batches_in(after)} == batches_in(whole)


@pytest.mark.processes
@pytest.mark.parametrize("kind", ["loader", "dataset"])
def test_a_replica_loads_only_its_own_rows_and_a_resume_none_of_the_earlier(tmp_path, kind):
    reads, used = toy.Notes(tmp_path / "reads"), toy.Notes(tmp_path / "used")

    def input_fn():
        if kind == "loader":
            return DataLoader(Augmented(reads), batch_size=5, shuffle=True)
        return (
            te.data.Dataset.range(toy.ROWS)
            .shuffle()
            .map(lambda i: Augmented(reads)[int(i)])
            .batch(5)
        )

    def model_fn(features, labels, mode, model):
        for row in features["id"].tolist():
            used.add([os.getpid(), row])
        return toy.model_fn(features, labels, mode, model)

    estimator = toy.estimator(tmp_path / "run", 3, model_fn)
    estimator.train(input_fn, steps=2).train(input_fn, resume_input=True)
    assert sorted(reads.read()) == sorted(used.read())
    assert sorted(row for _, row in reads.read()) == list(range(toy.ROWS))


class Stream:
    """An input that knows its own place, and reshuffles by its own count of passes."""

    def __init__(self):
        self.place, self.passes, self.made = 0, 0, 0

    def __iter__(self):
        batches = toy.plain_batches()
        random.Random(self.passes).shuffle(batches)
        while self.place < len(batches):
            self.place, self.made = self.place + 1, self.made + 1
            yield batches[self.place - 1]
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("settings", "saved"), [({"save_checkpoints_steps": 7}, 7), ({"save_checkpoints_epochs": 1}, 5)]
)
def test_an_input_with_state_resumes_without_replay(tmp_path, settings, saved):
    estimator, stream = toy.estimator(tmp_path / "a", **settings), Stream()
    with pytest.raises(toy.Crash):
        estimator.train(Stream(), [toy.At(8, toy.crash)], epochs=3)
    estimator.train(stream, epochs=3)
    assert stream.made == 15 - saved
    whole = toy.estimator(tmp_path / "b").train(Stream(), epochs=3)
    toy.assert_same_bits(toy.weights(estimator), toy.weights(whole))


def test_an_interrupted_call_finishes_its_steps_and_brings_its_hooks_back(tmp_path):
    class Total(te.Hook):
        total = 0

        def after_step(self, run):
            self.total += run.global_step

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    estimator, total = toy.estimator(tmp_path, save_checkpoints_steps=3), Total()
    with pytest.raises(toy.Crash):
        estimator.train(toy.endless, [Total(), toy.At(8, toy.crash)], steps=10)
    estimator.train(toy.endless, [total], steps=10)
    assert (estimator.get_variable_value("global_step"), total.total) == (10, 55)


def test_resuming_into_another_input_is_refused_until_told_to_start_afresh(tmp_path):
    estimator = toy.estimator(tmp_path, save_checkpoints_steps=2)
    with pytest.raises(toy.Crash):
        estimator.train(toy.batches, [toy.At(3, toy.crash)])
    shorter = toy.rows().take(15).batch(5)
    with pytest.raises(te.InputError, match="resume_input=False"):
        estimator.train(shorter)
    assert estimator.train(shorter, resume_input=False).get_variable_value("global_step") == 5


@pytest.mark.processes
def test_shards_resume_on_as_many_replicas_and_on_no_other_number(tmp_path):
    def shards(input_context):
        own = toy.rows().shard(input_context.num_input_pipelines, input_context.input_pipeline_id)
        return own.shuffle().take(4 + 7 * input_context.input_pipeline_id).batch(2)

    with pytest.raises(toy.Crash):
        interrupted = toy.estimator(tmp_path / "a", 2, save_checkpoints_steps=3)
        interrupted.train(shards, [toy.At(4, toy.crash, 0)], epochs=2)
    with pytest.raises(te.InputError, match=r"2 shards.*resume_input=False"):
        toy.estimator(tmp_path / "a", 3).train(shards, epochs=2)
    whole = toy.estimator(tmp_path / "b", 2).train(shards, epochs=2)
    toy.assert_same_bits(toy.weights(interrupted.train(shards, epochs=2)), toy.weights(whole))


@pytest.mark.processes
@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_and_prefetching_give_the_same_batches(tmp_path, persistent):
    def trained(name, input_fn):
        return toy.weights(toy.estimator(tmp_path / name).train(input_fn, epochs=2))

    workers = DataLoader(Augmented(), 8, shuffle=True, num_workers=2, persistent_workers=persistent)
    toy.assert_same_bits(trained("a", workers), trained("b", loader))
    toy.assert_same_bits(trained("c", dataset().prefetch(2)), trained("d", dataset))
