"""Jobs and files on S3, through outages and beside rivals."""

import time

import fsspec
import pytest
import s3fs
from botocore.exceptions import ClientError

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from tests.support.s3 import BUCKET, S3Server
from torchest.cluster.health.status_file import CHIEF, HeartbeatReader
from torchest.core import files
from torchest.estimator.job.model_dir_lock import lock_model_dir

pytestmark = pytest.mark.processes

RUN = "s3://bucket/run"


@pytest.fixture
def s3(tmp_path):
    with S3Server(tmp_path / "s3") as server:
        yield server


@pytest.fixture
def spawn(s3, cluster):
    def spawn(fn, tasks=None, name=None):
        def run():
            # The client's own retries would hide a short outage.
            fsspec.get_filesystem_class("s3").retries = 1
            fsspec.config.conf["s3"] = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
            return fn()

        if tasks is not None:
            return tasks.start(name, run, environ=s3.environ)
        return cluster().spawn("job", run, s3.environ)

    return spawn


def pause_at(step, folder):
    def pause(run):
        (folder / "paused").touch()
        wait_for((folder / "go").exists, "the test")

    return toy.At(step, pause)


def test_a_job_and_its_heartbeat_outlast_an_outage(s3, spawn, tmp_path):
    def is_beating(run):
        assert HeartbeatReader(RUN, CHIEF).is_beating()

    def run():
        job = toy.estimator(RUN, save_checkpoints_steps=4, save_summary_steps=1)
        hooks = [pause_at(3, tmp_path), toy.At(9, is_beating)]
        return toy.weights(job.train(toy.endless, hooks, max_steps=12))

    task = spawn(run)
    wait_for((tmp_path / "paused").exists, "the third step")
    s3.relay.cut()
    (tmp_path / "go").touch()
    wait_for(lambda: "cannot be reached" in task.stderr, "a retry")
    time.sleep(2.5)  # longer than a beat
    s3.relay.mend()
    expected = toy.estimator(tmp_path / "local").train(toy.endless, max_steps=12)
    toy.assert_same_bits(task.result(), toy.weights(expected))


def test_an_outage_past_the_timeout_asks_for_a_restart(s3, spawn, tmp_path):
    settings = {"save_checkpoints_steps": 4, "timeout_secs": 2}
    task = spawn(lambda: toy.estimator(RUN, **settings).train(toy.endless, [pause_at(3, tmp_path)]))
    wait_for((tmp_path / "paused").exists, "the third step")
    s3.relay.cut()
    (tmp_path / "go").touch()
    assert task.wait(20) == 200, task.stderr
    assert "could not be reached for 2 s" in task.stderr


@pytest.mark.parametrize("other", ["worker", "ps", "evaluator"])
def test_every_task_asks_for_a_restart_after_a_long_outage(s3, spawn, cluster, tmp_path, other):
    def run():
        job = toy.estimator(RUN, save_checkpoints_steps=4, timeout_secs=3, startup_timeout_secs=12)
        train = te.TrainSpec(toy.endless, 100, [pause_at(3, tmp_path)])
        te.train_and_evaluate(job, train, te.EvalSpec(toy.batches))

    tasks = cluster(chief=1, **{other: 1})
    started = [spawn(run, tasks, name) for name in tasks.names]
    wait_for(lambda: (tmp_path / "paused").exists() and s3.keys("run/checkpoint"), "a checkpoint")
    s3.relay.cut()
    (tmp_path / "go").touch()
    assert [task.wait(45) for task in started] == [200, 200], [task.stderr for task in started]


def test_of_jobs_that_start_together_one_is_admitted(spawn, tmp_path):
    notes = toy.Notes(tmp_path / "notes")

    def contend():
        create = files.create

        def together(*arguments):
            notes.add("ready")
            wait_for(lambda: len(notes.read()) >= 3, "the rivals")
            return create(*arguments)

        files.create = together
        try:
            with lock_model_dir(RUN):
                wait_for(lambda: notes.read().count("refused") == 2, "the refusals", 20)
        except te.ConfigError:
            notes.add("refused")

    assert [task.wait() for task in [spawn(contend) for _ in range(3)]] == [0, 0, 0]
    assert notes.read().count("refused") == 2


def test_a_job_whose_folder_was_emptied_writes_no_checkpoint_into_it(s3, spawn, tmp_path):
    hooks = [pause_at(3, tmp_path)]
    task = spawn(lambda: toy.estimator(RUN, save_checkpoints_steps=4).train(toy.endless, hooks))
    wait_for(lambda: (tmp_path / "paused").exists() and s3.keys("run/checkpoint"), "a checkpoint")
    for key in s3.keys("run/"):
        s3.client.delete_object(Bucket=BUCKET, Key=key)
    (tmp_path / "go").touch()
    assert task.wait() == 1
    assert "no longer owns s3://bucket/run" in task.stderr
    assert not s3.keys("run/model.ckpt")


def test_no_partial_object_no_phantom_child_and_one_listing(s3, spawn):
    def write_and_list():
        with pytest.raises(toy.Crash), files.open_file("s3://bucket/half", "wb") as file:
            file.write(b"half")
            raise toy.Crash
        return files.list_names("s3://bucket/data")

    def find():
        from torchest.data.formats import storage

        found = storage._matches("s3://bucket/data")
        assert found[0].head(1) == b"x"  # which checks the listed version against the file's
        return len(found)

    s3.put("data/")
    for number in range(30):
        s3.put(f"data/{number:02}.csv", b"x\n1\n")
    assert spawn(write_and_list).result() == [f"{number:02}.csv" for number in range(30)]
    assert not s3.keys("half")
    s3.relay.requests.clear()
    assert spawn(find).result() == 30
    assert len(s3.relay.requests) <= 10, s3.relay.requests


def test_a_published_file_carries_a_digest_unless_the_server_refuses_one(s3, spawn):
    def publish():
        files.publish(f"{RUN}/a", b"hello")

        def refuse(*_, **__):
            raise s3fs.errors.translate_boto_error(
                ClientError({"Error": {"Code": "InvalidRequest", "Message": "no"}}, "PutObject")
            )

        files.locate(RUN)[0].pipe_file = refuse
        files.publish(f"{RUN}/b", b"again")
        return files.read(f"{RUN}/a"), files.read(f"{RUN}/b")

    assert spawn(publish).result() == (b"hello", b"again")
    assert "Content-MD5: XUFAKrxLKna5cZ2REBfFkg==" in s3.relay.headers[0]
