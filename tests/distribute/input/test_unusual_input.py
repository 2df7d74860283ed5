"""Inputs and batches as people really write them: they work, or a message names the cause."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import torchest as te
from tests.support import toy

ROWS = [({"x": x, "id": number}, y) for x, number, y in zip(toy.X, toy.IDS, toy.Y, strict=True)]
SEQUENCES = [(toy.X[: 1 + number % 7], toy.Y[number]) for number in range(toy.ROWS)]


def trained(folder, input_fn, **job):
    return toy.weights(toy.estimator(folder, **job).train(input_fn))


class Stream(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        return iter(ROWS[get_worker_info().id :: 2] if self.shards else ROWS)


@pytest.mark.processes
@pytest.mark.parametrize("shards", [False, True])
def test_workers_that_each_yield_every_row_are_remarked_on(tmp_path, caplog, shards):
    toy.estimator(tmp_path).train(DataLoader(Stream(shards), 5, num_workers=2), epochs=2)
    assert ["get_worker_info" in text for text in caplog.messages] == [True] * (not shards)


def test_input_that_no_replay_can_restore_is_remarked_on(tmp_path, caplog):
    def input_fn():
        while True:
            yield (
                toy.plain_batches()[0][0] | {"x": np.random.default_rng().random((5, 4), "f")},
                toy.Y[:5],
            )

    estimator = toy.estimator(tmp_path, save_checkpoints_steps=2)
    with pytest.raises(toy.Crash):
        estimator.train(input_fn, [toy.At(3, toy.crash)], max_steps=6)
    estimator.train(input_fn, max_steps=6)
    assert ["not the same as an uninterrupted one" in text for text in caplog.messages] == [True]


class ForgetfulStream:
    """Like a streamed Hugging Face dataset, it leaves its shuffle buffer out of its state."""

    read = start = 0

    def __iter__(self):
        held, self.read, self.start = [], self.start, 0
        for batch in (toy.plain_batches(2) * 2)[self.read :]:
            self.read += 1
            held.append(batch)
            if len(held) == 3:
                yield held.pop(self.read % 3)

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]


def test_a_stream_whose_state_is_incomplete_is_replayed(tmp_path, caplog):
    estimator = toy.estimator(tmp_path / "broken", save_checkpoints_steps=4)
    with pytest.raises(toy.Crash):
        estimator.train(ForgetfulStream, [toy.At(6, toy.crash)])
    resumed = toy.weights(estimator.train(ForgetfulStream))
    toy.assert_same_bits(resumed, trained(tmp_path / "whole", ForgetfulStream))
    assert caplog.text == ""


def reader(batch_first=False):
    return lambda: nn.GRU(4, 3, batch_first=batch_first)


def last_state(features, labels, mode, model):
    return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features)[1][0], labels))


def collated(join):
    def collate(rows):
        sequences, labels = zip(*rows, strict=True)
        return join(sequences), torch.stack(labels)

    return DataLoader(SEQUENCES, 5, collate_fn=collate)


@pytest.mark.parametrize(
    "split", [{"micro_batch_size": 2}, pytest.param({"replicas": 3}, marks=pytest.mark.processes)]
)
def test_packed_sequences_are_split_by_their_rows(tmp_path, split):
    batches = list(collated(lambda rows: rnn.pack_sequence(rows, enforce_sorted=False)))
    job = {"model": reader(), "model_fn": last_state}
    whole = trained(tmp_path / "whole", batches, **job)
    toy.assert_close(trained(tmp_path / "split", batches, **job, **split), whole)


def test_time_first_batches_work_whole_and_are_never_cut_along_time(tmp_path):
    loader, job = collated(rnn.pad_sequence), {"model": reader(), "model_fn": last_state}
    estimator = toy.estimator(tmp_path / "whole", **job).train(loader)
    model = estimator.load_model()
    losses = [F.cross_entropy(model(x)[1][0], y, reduction="none") for x, y in loader]
    assert estimator.evaluate(loader)["loss"] == pytest.approx(torch.cat(losses).mean().item())
    with pytest.raises(te.InputError, match="batch_first=True"):
        trained(tmp_path / "cut", loader, **job, micro_batch_size=2)


def test_zipped_columns_are_counted_and_split_by_their_rows(tmp_path):
    def model_fn(features, labels, mode, model):
        logits = torch.stack([model(sequence).mean(0) for sequence in features])
        return te.EstimatorSpec(mode, loss=F.cross_entropy(logits, torch.stack(labels)))

    loader = DataLoader(SEQUENCES, 5, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    whole = trained(tmp_path / "whole", loader, model_fn=model_fn)
    toy.assert_close(
        trained(tmp_path / "cut", loader, model_fn=model_fn, micro_batch_size=2), whole
    )


def test_a_model_fn_that_expects_labels_of_three_parts_is_told_where_they_are(tmp_path):
    with pytest.raises(te.InputError, match="3 parts"):
        trained(tmp_path, [(toy.X, toy.Y, toy.IDS)])


@pytest.mark.processes
def test_a_collate_fn_that_drops_rows_gives_one_process_s_weights(tmp_path):
    def collate(rows):
        return default_collate([row for row in rows if row[0]["id"] not in (2, 3, 9)])

    loader = DataLoader(ROWS, 4, collate_fn=collate)
    toy.assert_close(trained(tmp_path / "a", loader, replicas=2), trained(tmp_path / "b", loader))


@pytest.mark.processes
def test_a_layer_that_changes_its_own_parameters_is_named(tmp_path):
    def model_fn(features, labels, mode, model):
        return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features["id"]), labels))

    def model():
        return nn.Sequential(nn.Embedding(toy.ROWS, 3, max_norm=0.1))

    with pytest.raises(te.TorchestError, match=r"layer '0' \(Embedding\)"):
        trained(tmp_path, toy.batches, replicas=2, model=model, model_fn=model_fn)
    assert toy.saved_steps(tmp_path) == [0]


def test_ignored_labels_get_one_warning_with_the_line_to_add(tmp_path, caplog):
    batches = [(f, y.masked_fill(f["id"] % 4 == 0, -100)) for f, y in toy.plain_batches(8)]
    trained(tmp_path / "whole", batches)
    assert caplog.text == ""
    trained(tmp_path / "cut", batches, micro_batch_size=4)
    assert ["loss_weight=(labels != -100).sum()" in text for text in caplog.messages] == [True]
