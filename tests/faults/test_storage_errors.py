"""An error of the storage is never taken for an answer."""

import builtins
import errno
import os
import shutil
import threading

import fsspec
import pyarrow.fs
import pytest
import torch
from fsspec.implementations.arrow import ArrowFSWrapper

import torchest as te
from tests.support import toy
from torchest.core import files, outages, progress
from torchest.core.errors import StorageUnavailableError
from torchest.estimator.train.set_aside import later_than
from torchest.export import export_dir
from torchest.summary.event_reader import read_scalars


@pytest.fixture
def fail(monkeypatch):
    """Makes the next `times` calls of `owner.name` fail for a path that holds `part`."""

    def fail(owner, name, part, times=1, code=errno.EIO):
        original, left = getattr(owner, name), [None] * times

        def call(path, *arguments, **options):
            if left and part in str(path):
                left.pop()
                raise OSError(code, os.strerror(code))
            return original(path, *arguments, **options)

        monkeypatch.setattr(owner, name, call)
        return left

    return fail


def test_a_failed_stat_costs_no_checkpoint_that_is_kept_for_good(tmp_path, fail):
    settings = {"keep_checkpoint_max": 1, "keep_checkpoint_every_n_hours": 1e-12}
    job = toy.estimator(tmp_path, save_checkpoints_steps=1, **settings)
    job.train(toy.endless, max_steps=3)
    left = fail(os, "stat", "ckpt-1/manifest")
    job.train(toy.endless, max_steps=4)
    assert not left
    assert toy.saved_steps(tmp_path) == [0, 1, 2, 3, 4]


def test_a_failure_to_read_is_raised_by_all_that_decide_from_it(tmp_path, fail):
    job = toy.estimator(tmp_path).train(toy.endless, max_steps=2)
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    export = job.export_saved_model(base := f"{tmp_path}/export/best", receiver)
    for owner, name, part, decide in [
        (os, "stat", "signature", lambda: export_dir.prune(base, 5)),
        (os, "stat", "ckpt-2/manifest", lambda: te.latest_checkpoint(tmp_path)),
        (builtins, "open", "signature", lambda: list(later_than(str(tmp_path), 1))),
    ]:
        fail(owner, name, part)
        with pytest.raises(OSError, match="Input/output"):
            decide()
    assert export_dir.is_intact(export)


def test_a_wait_for_storage_counts_as_progress_and_is_not_repeated_once_given_up(tmp_path, fail):
    left, before = fail(os, "stat", "away", times=100), progress.current().ticks
    with outages.waiting(0.2):
        with pytest.raises(StorageUnavailableError, match=r"away could not be reached for 0\.2 s"):
            files.exists(tmp_path / "away")
        tries = 100 - len(left)
        with pytest.raises(StorageUnavailableError):
            files.exists(tmp_path / "away")
    assert progress.current().ticks - before == tries - 1 > 0
    assert 100 - len(left) == tries + 1


@pytest.mark.parametrize(
    ("error", "path", "expected"),
    [
        (OSError(errno.ESTALE, ""), "/run", True),
        (OSError(errno.ENOSPC, "Connection reset"), "/run", False),
        (Exception("a client's own"), "s3://bucket/run", True),
        (OSError(errno.EBUSY, ""), "s3://bucket/run", True),
        (PermissionError("timed out"), "s3://bucket/run", False),
        (FileNotFoundError(), "s3://bucket/run", False),
        (KeyboardInterrupt(), "s3://bucket/run", False),
    ],
)
def test_only_an_error_that_may_pass_is_an_outage(error, path, expected):
    assert outages.is_outage(error, path) == expected


def test_summaries_that_cannot_be_written_warn_once_and_follow_later(tmp_path, fail, caplog):
    full = toy.At(2, lambda run: fail(builtins, "open", "tfevents", 3, errno.ENOSPC))
    toy.estimator(tmp_path, save_summary_steps=1).train(toy.endless, [full], max_steps=8)
    assert caplog.text.count("Could not write summaries") == 1
    assert [step for step, own in read_scalars(tmp_path).items() if "loss" in own] == [*range(1, 9)]


@pytest.mark.processes
def test_copying_model_dir_lets_no_second_job_in(tmp_path, cluster):
    folder = tmp_path / "run"

    def copy(run):
        shutil.copytree(folder / "state", tmp_path / "backup")
        rival = cluster().spawn("rival", lambda: toy.estimator(folder).train(toy.endless, steps=1))
        assert rival.wait() == 1
        assert "Another job is training" in rival.stderr

    toy.estimator(folder).train(toy.endless, [toy.At(1, copy)], max_steps=2)


@pytest.mark.parametrize("is_replaced", [False, True], ids=["removed", "replaced by its copy"])
def test_a_job_that_has_lost_its_folder_neither_saves_nor_prunes(tmp_path, is_replaced):
    folder = tmp_path / "run"

    class Lose(te.CheckpointSaverListener):
        def after_save(self, run, step):
            if step == 2:
                folder.rename(tmp_path / "old")
                if is_replaced:
                    shutil.copytree(tmp_path / "old", folder)

    job = toy.estimator(folder, save_checkpoints_steps=2, keep_checkpoint_max=1)
    with pytest.raises(te.CheckpointError, match="no longer owns"):
        job.train(toy.endless, max_steps=6, saving_listeners=[Lose()])
    assert toy.saved_steps(folder) == ([2] if is_replaced else [])


class Mounted(ArrowFSWrapper):
    """The class behind hdfs://, on the local disk."""

    protocol = "mounted"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


@pytest.fixture
def url(tmp_path):
    fsspec.register_implementation("mounted", Mounted, clobber=True)
    return f"mounted://{tmp_path}"


@pytest.mark.processes
def test_a_file_system_with_a_rename_shows_no_half_written_file(url):
    def publish():
        for _ in range(200):
            files.publish(path, b"x" * 99)

    files.publish(path := f"{url}/state/file", b"x" * 99)
    (writer := threading.Thread(target=publish)).start()
    seen = set()
    while writer.is_alive():
        seen.add(files.read(path))
    assert seen == {b"x" * 99}


def test_a_job_on_a_file_system_with_folders_leaves_no_empty_ones(url, tmp_path):
    settings = {"save_checkpoints_steps": 2, "keep_checkpoint_max": 1}
    job = toy.estimator(f"{url}/run", **settings).train(toy.endless, max_steps=4)
    assert [path.name for path in (tmp_path / "run").glob("model.*")] == ["model.ckpt-4"]
    local = toy.estimator(tmp_path / "local").train(toy.endless, max_steps=4)
    torch.testing.assert_close(toy.weights(job), toy.weights(local))


def test_sftp_is_given_no_option_that_it_would_pass_to_its_connection(monkeypatch):
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda path, **options: options)
    assert files.locate("sftp://127.0.0.1/run") == {}
