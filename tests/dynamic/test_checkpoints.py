"""Checkpoints that write only the rows that have changed."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchest as te
from tests.dynamic import jobs
from tests.support import toy
from torchest.checkpoint import row_reader, row_writer
from torchest.checkpoint.layout import ROW_IDS
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.row_links import LinkKey
from torchest.core import files

ROWS, WIDTH = 20_000, 16


def estimator(folder, policy=(), **more):
    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, loss=model(features).sin().mean())

    return toy.estimator(
        folder,
        model_fn=model_fn,
        model=lambda: te.distribute.DynamicEmbedding(WIDTH, *policy),
        optimizer=lambda model: torch.optim.Adagrad(model.parameters(), lr=0.5),
        **{"save_checkpoints_steps": 1, **more},
    )


def shared(folder):
    return {path.name: path.stat().st_size for path in (folder / "shared").iterdir()}


def links(path):
    return {LinkKey.parse(name).link for name in Checkpoint(path).entries(ROW_IDS)}


class States(te.Hook):
    """The live table after each step, without the optimizer's state."""

    def __init__(self):
        self.seen = {}

    def after_step(self, run):
        state = run.model.state_dict()
        self.seen[run.global_step] = {k: v for k, v in state.items() if "slot" not in k}


def assert_all_kept_are_whole(job, states):
    for step in filter(None, toy.saved_steps(job.model_dir)):
        found = job.load_model(f"{job.model_dir}/model.ckpt-{step}").state_dict()
        toy.assert_same_bits(found, states.seen[step])


def test_no_save_after_the_first_writes_5_percent_if_1_has_changed_even_across_runs(tmp_path):
    estimator(tmp_path).train([torch.arange(ROWS)])
    table, states, written, on_disk = ROWS * WIDTH * 4 * 2, States(), [], []
    for ids in torch.randperm(ROWS, generator=torch.Generator().manual_seed(0)).split(200)[:40]:
        before = shared(tmp_path)
        estimator(tmp_path).train([ids], [states])
        written.append(sum(size for name, size in shared(tmp_path).items() if name not in before))
        on_disk.append(sum(shared(tmp_path).values()))
        assert len(links(te.latest_checkpoint(tmp_path))) <= 32
    assert max(written) <= 0.052 * table  # a sector of a table this small varies by a tenth
    assert np.mean(written) <= 0.048 * table
    assert max(on_disk) < 2.9 * table
    assert on_disk[-1] < 1.8 * table
    assert_all_kept_are_whole(estimator(tmp_path), states)


@settings(max_examples=12)
@given(st.integers(0, 2**16), st.integers(1, 3), st.integers(1, 30), st.integers(20, 400))
def test_every_kept_checkpoint_holds_the_table_of_its_step(
    tmp_path_factory, seed, count, age, rows
):
    policy = count, age, rows
    generator, states = np.random.default_rng(seed), States()
    sizes = [500, *generator.choice([1, 3, 30, 300], 24, p=[0.4, 0.4, 0.15, 0.05])]
    batches = [torch.from_numpy(generator.integers(-200, 200, size)) for size in sizes]
    job = estimator(tmp_path_factory.mktemp("job"), policy, keep_checkpoint_max=12)
    with pytest.MonkeyPatch.context() as patch:
        for module, size in ((row_writer, 4000), (row_reader, 3000)):
            patch.setattr(module, "PIECE_BYTES", size)
        job.train(batches[:17], [states]).train(batches[17:], [states])
        assert_all_kept_are_whole(job, states)


def test_a_failure_at_any_write_or_removal_leaves_whole_checkpoints_and_the_same_end(tmp_path):
    batches = [torch.arange(300), *torch.arange(200, 420).split([3, 7, 200, 10])]
    states, policy, calls = States(), (1, None, 350), itertools.count()
    estimator(tmp_path / "whole", policy).train(batches, [states])

    def failing(call, at):
        def wrapper(*arguments):
            if next(calls) >= at:  # as after a kill, nothing more happens
                raise toy.Crash
            return call(*arguments)

        return wrapper

    for at in itertools.count(0, 2):
        job, calls = estimator(tmp_path / str(at), policy, keep_checkpoint_max=2), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            for name in ("write", "remove"):
                patch.setattr(files, name, failing(getattr(files, name), at))
            try:
                job.train(batches)
                break
            except toy.Crash:
                pass
        assert_all_kept_are_whole(job, states)
        if toy.saved_steps(job.model_dir)[-1:] != [5]:
            toy.assert_same_bits(toy.weights(job.train(batches)), states.seen[5])
    assert at > 25


def test_a_chain_whose_file_is_lost_is_not_built_upon(tmp_path):
    def lose(run):
        next((tmp_path / "shared").glob("model_rows*")).unlink()

    states, job = States(), estimator(tmp_path, keep_checkpoint_max=1)
    job.train([torch.arange(999), *torch.arange(4).split(1)], [toy.At(4, lose), states])
    assert_all_kept_are_whole(job, states)


def test_a_row_that_is_not_finite_is_not_saved(tmp_path):
    class Spoil(te.Hook):
        def before_update(self, run):
            if run.global_step == 1:
                run.model.weight.grad *= torch.nan

    with pytest.raises(te.NanLossDuringTrainingError, match="weight held NaN"):
        estimator(tmp_path).train([torch.arange(5)] * 2, [Spoil()])
    assert toy.saved_steps(tmp_path) == [0, 1]


def test_a_copy_needs_nothing_else_and_its_rows_can_be_listed(tmp_path):
    job = jobs.estimator(tmp_path / "job", save_checkpoints_steps=1).train(jobs.batches, epochs=2)
    state, copied = toy.weights(job), te.copy_checkpoint(tmp_path / "job", tmp_path / "copy")
    shutil.rmtree(tmp_path / "job")
    assert dict(te.list_variables(copied))["table.weight"] == list(state["table.weight"].shape)
    for name in ("table.ids", "table.weight"):
        np.testing.assert_array_equal(te.load_variable(copied, name), state[name])


def test_a_stored_job_of_format_5_goes_on(tmp_path):
    """Two servers wrote it, after 9 steps."""
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/formats/version_5", tmp_path / "job")
    policy = {"min_count": 2, "steps_to_live": 4}
    job = jobs.estimator(tmp_path / "job", policy=policy)
    job.train(jobs.batches, max_steps=26, epochs=None, resume_input=True)
    toy.assert_close(toy.weights(job), jobs.by_hand("Adagrad", policy), atol=1e-5)
