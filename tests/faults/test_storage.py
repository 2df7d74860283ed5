"""Kills, full disks and rival jobs never cost a checkpoint."""

import errno
import itertools
import os
import signal
import sys
import threading

import fsspec
import pytest

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from torchest.checkpoint import saver
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files


def job(folder, replicas=None, **settings):
    return toy.estimator(
        folder, replicas, **{"save_checkpoints_steps": 2, "keep_checkpoint_max": 1, **settings}
    )


def assert_readable(folder):
    for step in toy.saved_steps(folder):
        Checkpoint(str(folder / f"model.ckpt-{step}")).verify()


@pytest.mark.processes
def test_a_kill_at_each_stage_of_a_save_leaves_a_checkpoint_to_resume_from(tmp_path, cluster):
    def killed_at(stage, folder):
        stages = itertools.count()

        def deadly(original, halfway=False):
            def call(path, *data):
                if next(stages) == stage:
                    if halfway:
                        original(path, data[0][: len(data[0]) // 2])
                    os.kill(os.getpid(), signal.SIGKILL)
                return original(path, *data)

            return call

        def arm(run):
            files.write, files.remove = deadly(files.write, True), deadly(files.remove)
            files.sync_folder = deadly(files.sync_folder)

        job(folder).train(
            toy.endless,
            [toy.At(3, arm)],
            max_steps=4,
            saving_listeners=[te.CheckpointSaverListener()],
        )

    expected, resumed_from = (
        toy.weights(job(tmp_path / "whole").train(toy.endless, max_steps=4)),
        set(),
    )
    for stage in itertools.count():
        folder = tmp_path / str(stage)
        if cluster().spawn("job", lambda s=stage, f=folder: killed_at(s, f)).wait() == 0:
            break
        assert_readable(folder)
        resumed_from.add(int(te.load_variable(folder, "global_step")))
        toy.assert_same_bits(toy.weights(job(folder).train(toy.endless, max_steps=4)), expected)
    assert stage >= 8
    assert resumed_from == {2, 4}


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])]
)
@pytest.mark.parametrize("pattern", ["model-*", "optimizer-*", "manifest.json"])
def test_training_goes_on_from_the_last_intact_checkpoint(tmp_path, caplog, pattern, damage):
    estimator = job(tmp_path, keep_checkpoint_max=5).train(toy.endless, max_steps=4)
    expected = toy.weights(estimator)
    (path,) = (tmp_path / "model.ckpt-4").glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    toy.assert_same_bits(toy.weights(estimator.train(toy.endless, max_steps=4)), expected)
    assert f"{path} is damaged" in caplog.text
    assert_readable(tmp_path)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("counts", "culprit"), [({"worker": 2}, "worker:0"), ({"worker": 2, "ps": 2}, "ps:1")]
)
def test_a_full_disk_ends_every_task_and_names_the_path(tmp_path, cluster, counts, culprit):
    folder = tmp_path / "run"

    def run(is_full):
        write = files.write

        def full(path, *data):
            if is_full and "model.ckpt-4" in str(path):
                write(path, data[0][:10])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(path, *data)

        files.write = full
        job(folder).train(toy.endless)

    tasks = cluster(**counts)
    for task in [tasks.start(name, lambda name=name: run(name == culprit)) for name in tasks.names]:
        assert task.wait() == 1
        assert f"Could not write {folder}/model.ckpt-4: No space left on device" in task.stderr
    assert toy.saved_steps(folder) == [2]
    assert_readable(folder)


@pytest.mark.processes
def test_training_goes_on_beside_a_blocked_write_and_nothing_is_pruned_before_it_lands(
    tmp_path, cluster
):
    folder, blocked = tmp_path / "run", tmp_path / "blocked"

    def run():
        write = files.write

        def stuck(path, *data):
            if "model.ckpt-4" in str(path):
                blocked.touch()
                threading.Event().wait()
            write(path, *data)

        files.write = stuck
        job(folder).train(toy.endless, [toy.At(6, lambda run: (tmp_path / "went on").touch())])

    task = cluster().spawn("job", run)
    wait_for(lambda: blocked.exists() and (tmp_path / "went on").exists(), "steps beside the write")
    task.signal(signal.SIGKILL)
    task.wait()
    assert not (folder / "model.ckpt-6").exists()  # one write at a time
    assert te.load_variable(folder, "global_step") == 2
    assert_readable(folder)


@pytest.mark.processes
def test_saving_on_each_of_two_hundred_steps_on_two_replicas(tmp_path):
    often = job(tmp_path / "a", 2, save_checkpoints_steps=1).train(toy.endless, steps=200)
    once = job(tmp_path / "b", 2, save_checkpoints_steps=200).train(toy.endless, steps=200)
    toy.assert_same_bits(toy.weights(often), toy.weights(once))
    assert [path.name for path in (tmp_path / "a").glob("model.ckpt-*")] == ["model.ckpt-200"]


def test_state_beyond_the_budget_is_streamed_and_not_copied(tmp_path, monkeypatch):
    expected = toy.weights(job(tmp_path / "a").train(toy.endless, steps=5))
    monkeypatch.setattr(saver, "COPY_BUDGET_BYTES", 100)
    monkeypatch.delattr(saver.Saver, "_copy")
    landed = toy.At(3, lambda run: Checkpoint(f"{run.config.model_dir}/model.ckpt-2"))
    toy.assert_same_bits(
        toy.weights(job(tmp_path / "b").train(toy.endless, [landed], steps=5)), expected
    )


@pytest.mark.processes
def test_a_second_job_is_refused_but_a_restart_after_a_crash_is_not(tmp_path, cluster):
    first = cluster().spawn("first", lambda: job(tmp_path / "run").train(toy.endless))
    wait_for(lambda: te.latest_checkpoint(tmp_path / "run"), "the first job")
    with pytest.raises(
        te.ConfigError, match=f"Another job is training .*process {first.process.pid}"
    ):
        job(tmp_path / "run").train(toy.endless, steps=1)
    first.signal(signal.SIGKILL)
    first.wait()
    step = te.load_variable(tmp_path / "run", "global_step")
    assert (
        job(tmp_path / "run").train(toy.endless, steps=1).get_variable_value("global_step")
        == step + 1
    )


@pytest.mark.processes
@pytest.mark.parametrize("counts", [{"chief": 1, "worker": 1}, {"chief": 1, "ps": 1}])
def test_a_model_dir_that_is_not_shared_is_found_at_start_up(tmp_path, cluster, counts):
    def run():
        (own := tmp_path / te.RunConfig().task_type).mkdir()
        os.chdir(own)
        job("run").train(toy.endless)

    for task in cluster(**counts).start_all(run).values():
        assert task.wait() == 1
        assert "is not the chief's. All tasks need the same one" in task.stderr
    assert not list(tmp_path.glob("*/run/model.ckpt-*"))


@pytest.fixture
def s3(cluster, monkeypatch):
    """An S3 mock on loopback, as the environment of this process and of those that it starts."""
    mock = cluster(s3=1)
    host, port = mock.spec["s3"][0].split(":")
    environment = {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": host,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "-H", host, "-p", port]
    server = mock.spawn("moto", lambda: os.execv(command[0], command))
    wait_for(lambda: "Running on" in server.stderr, "the mock")
    store = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    store.mkdir("bucket")
    return store


@pytest.mark.processes
def test_a_job_on_object_storage_end_to_end(tmp_path, cluster, s3):
    def run(steps, hooks=()):
        estimator = job("s3://bucket/a run", save_checkpoints_steps=4, save_summary_steps=4)
        exporter = te.LatestExporter(
            "latest", te.export.build_raw_serving_input_receiver_fn({"x": toy.X}), exports_to_keep=1
        )
        return te.train_and_evaluate(
            estimator,
            te.TrainSpec(toy.endless, steps, hooks),
            te.EvalSpec(toy.batches, exporters=exporter),
        )

    def rival(_):
        with pytest.raises(te.ConfigError, match="Another job is training"):
            run(99)

    def resume():
        metrics, (export,) = run(12, [toy.At(9, rival)])
        return metrics, te.export.load(export)({"x": toy.X})["logits"]

    cluster(chief=1, ps=1, evaluator=1).run(lambda: run(8))
    metrics, logits = cluster().spawn("resume", resume).result()
    s3.get("bucket/a run", str(copy := tmp_path / "copy"), recursive=True)
    local = job(tmp_path / "local").train(toy.endless, steps=8).train(toy.endless, steps=4)
    toy.assert_close(toy.weights(job(copy)), toy.weights(local))
    assert logits == pytest.approx(local.load_model()(toy.X).detach().numpy(), abs=1e-5)
    assert [step for step, _ in toy.curves(copy)["loss"]] == [1, 5, 9]
    assert toy.curves(copy / "eval")["loss"][-1] == (12, pytest.approx(metrics["loss"]))
    assert (toy.saved_steps(copy), len(list((copy / "export" / "latest").iterdir()))) == ([12], 1)
