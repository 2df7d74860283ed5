"""Whole jobs on streams: they resume exactly, and agree under every strategy."""

import datasets
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchest as te
from tests.support import toy
from torchest.data import Dataset, FixedLenFeature, TFRecordWriter, VarLenFeature

SPEC = {"ids": VarLenFeature(torch.int64), "n": FixedLenFeature((), torch.int64)}


def write_sentences(folder):
    """Four files of 60 rows. One record is no Example."""
    for part in range(4):
        with TFRecordWriter(folder / f"part-{part}.tfrecord") as writer:
            for n in range(60 * part, 60 * part + 60):
                row = {"ids": [1 + n * k % 9 for k in range(n % 6)], "n": n}
                writer.write(b"\xff" if n == 7 else te.data.serialize_example(row))


def sentences(folder):
    def parse(record):
        row = te.data.parse_single_example(record, SPEC)
        return {"x": torch.tensor(row["ids"], dtype=torch.int64), "id": row["n"]}, row["n"] % 3

    rows = Dataset.list_files(folder / "*.tfrecord").interleave(Dataset.from_tfrecord, 2)
    rows = rows.shuffle(20).map(parse).ignore_errors()
    return rows.filter(lambda features, _: len(features["x"])).padded_batch(7)


def bag():
    """It averages over the padding too, so it shows if a batch is padded to another length."""
    return nn.EmbeddingBag(10, 3)


def job(folder, **settings):
    return toy.estimator(folder, model=bag, save_checkpoints_steps=4, **settings)


def interrupted(make, input_fn, step, **limits):
    with pytest.raises((toy.Crash, te.ReplicaError)):
        make().train(input_fn, [toy.At(step, toy.crash)], **limits)
    return make().train(input_fn, **limits)


@pytest.mark.parametrize(
    ("strategy", "compare"),
    [
        pytest.param(lambda: None, toy.assert_same_bits, id="alone"),
        pytest.param(lambda: toy.mirrored(3), toy.assert_close, marks=pytest.mark.processes),
        pytest.param(
            lambda: te.distribute.ParameterServerStrategy(num_workers=1, num_ps=1),
            toy.assert_close,
            marks=pytest.mark.processes,
        ),
    ],
)
def test_an_interrupted_job_ends_as_one_process_does(tmp_path, strategy, compare):
    write_sentences(tmp_path)
    whole = job(tmp_path / "whole").train(lambda: sentences(tmp_path), epochs=2)
    resumed = interrupted(
        lambda: job(tmp_path / "resumed", train_distribute=strategy()),
        lambda: sentences(tmp_path),
        step=47,
        epochs=2,
    )
    compare(toy.weights(resumed), toy.weights(whole))


@pytest.mark.processes
def test_workers_resume_a_stream_without_a_replay_and_take_each_row_once(tmp_path):
    looked_at, trained_on = toy.Notes(tmp_path / "looked at"), toy.Notes(tmp_path / "trained on")

    def is_kept(n):
        if n % 100 == 0:
            looked_at.add(int(n))
        return n % 5 > 0

    def input_fn():
        rows = Dataset.range(4000).filter(is_kept)
        return rows.batch(40).map(lambda n: ({"x": n[:, None] % 10, "id": n}, n % 3))

    def model_fn(features, labels, mode, model):
        trained_on.add(features["id"].tolist())
        return toy.model_fn(features, labels, mode, model)

    strategy = te.distribute.ParameterServerStrategy(num_workers=2, num_ps=1)
    estimator = job(tmp_path / "run", model_fn=model_fn, train_distribute=strategy)
    estimator.train(input_fn, max_steps=60)
    looked_at.path.unlink()
    estimator.train(input_fn, resume_input=True)
    assert min(looked_at.read()) >= 1000
    assert sorted(n for ids in trained_on.read() for n in ids) == [n for n in range(4000) if n % 5]


def hugging_face(streaming):
    rows = datasets.Dataset.from_dict({"x": toy.X.repeat(4, 1), "y": toy.Y.repeat(4)})
    if streaming:
        rows = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=10)
    return rows.map(lambda row: {"y": (row["y"] + 1) % 3}).with_format("torch")


@pytest.mark.parametrize(
    "input_fn",
    [
        lambda: DataLoader(hugging_face(streaming=False), 5, shuffle=True),
        lambda: DataLoader(hugging_face(streaming=True), 5),
        lambda: hugging_face(streaming=False).batch(5),
        lambda: hugging_face(streaming=True).batch(5),
        lambda: Dataset.from_generator(hugging_face, args=[False]).shuffle(9).batch(5),
        lambda: Dataset.from_generator(hugging_face, args=[True]).shuffle(9).batch(5),
        lambda: Dataset.from_generator(lambda rows: rows, args=[hugging_face(True)]).batch(5),
    ],
)
@pytest.mark.parametrize("step", [13, 33])
def test_hugging_face_datasets_resume_exactly(tmp_path, input_fn, step):
    def model_fn(features, mode, model):
        return toy.model_fn(features, features["y"], mode, model)

    def make(name):
        return toy.estimator(tmp_path / name, model_fn=model_fn, save_checkpoints_steps=4)

    resumed = interrupted(lambda: make("resumed"), input_fn, step=step, epochs=2)
    whole = make("whole").train(input_fn, epochs=2)
    assert toy.saved_steps(whole.model_dir)[-1] == 38
    toy.assert_same_bits(toy.weights(resumed), toy.weights(whole))
