"""A committed checkpoint takes a newer state without changing."""

import contextlib
from pathlib import Path

import pytest
import torch

from torchest.checkpoint.layout import MODEL
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.retention import Retention
from torchest.checkpoint.saver import Saver
from torchest.checkpoint.snapshot import Snapshot
from torchest.core.errors import CorruptCheckpointError

STORED = Path(__file__).parent / "formats" / "version_3" / "model.ckpt-1"


def state(value):
    return {"hook": {"fixed": torch.arange(3.0), "moving": torch.full((2,), value), "n": value}}


def snapshot(value):
    return Snapshot(1, {MODEL: {"w": torch.full((2,), value)}}, state(value))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_state(checkpoint, value):
    torch.testing.assert_close(checkpoint.state("hook"), state(value)["hook"], rtol=0, atol=0)


@pytest.fixture
def pins():
    return set()


@pytest.fixture
def saver(tmp_path, pins):
    with contextlib.closing(
        Saver(str(tmp_path), Retention(5, is_pinned=pins.__contains__), 0)
    ) as s:
        s.save(snapshot(0.0))
        s.wait()
        yield s


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model.ckpt-1"


def amend(saver, value):
    saver.amend(1, state(value))
    saver.wait()


def test_committed_files_stay_and_amendments_do_not_pile_up(saver, folder):
    committed = contents(folder)
    for value, added in [(1.0, 2), (2.0, 2), (0.0, 1)]:  # an unchanged tensor is not written again
        amend(saver, value)
        assert committed.items() <= contents(folder).items()
        assert len(contents(folder)) == len(committed) + added
        assert_state(Checkpoint(str(folder)), value)


def test_readers_from_before_an_amendment_still_work(saver, folder):
    first = Checkpoint(str(folder))
    amend(saver, 1.0)
    second, third = Checkpoint(str(folder)), Checkpoint(str(folder))
    amend(saver, 2.0)
    first.verify()
    third.verify()
    assert_state(first, 0.0)
    assert_state(second, 2.0)


def test_new_weights_for_a_step_drop_its_amendment_and_wait_for_its_evaluator(saver, folder, pins):
    count, reader = len(contents(folder)), Checkpoint(str(folder))
    amend(saver, 1.0)
    pins.add(1)
    saver.save(snapshot(5.0))
    saver.wait()
    assert reader.tensor(MODEL, "w").tolist() == [0, 0]
    assert_state(Checkpoint(str(folder)), 5.0)
    pins.clear()
    saver.close()
    assert len(contents(folder)) == count


def test_a_damaged_amendment_is_a_damaged_checkpoint(saver, folder):
    amend(saver, 1.0)
    (folder / "amendment.json").write_text("{}")
    with pytest.raises(CorruptCheckpointError, match=r"amendment\.json is damaged"):
        Checkpoint(str(folder))


def test_a_stored_checkpoint_of_version_3_opens():
    checkpoint = Checkpoint(str(STORED))
    checkpoint.verify()
    assert (checkpoint.version, checkpoint.tensor(MODEL, "w").tolist()) == (3, [0, 0])
    assert_state(checkpoint, 1.0)
    assert_state(Checkpoint(str(STORED), amended=False), 0.0)
