"""Exporting models of padded sequences."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchest as te
from tests.export.models import predicted

PADDED = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 0, 0, 0], [8, 9, 1, 0, 0]])
OTHER = torch.tensor([[3, 1, 0, 0], [4, 1, 5, 9]])


class Tagger(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.kind, self.embedding = params["kind"], nn.Embedding(10, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.transformer = nn.TransformerEncoder(layer, 1)
        self.rnn = nn.LSTM(8, 8, batch_first=True)

    def forward(self, tokens):
        vectors = self.embedding(tokens)
        if self.kind == "transformer":
            return self.transformer(vectors, src_key_padding_mask=tokens == 0)
        if self.kind == "masked":
            return self.rnn(vectors)[0] * (tokens != 0)[..., None]
        packed = pack_padded_sequence(vectors, (tokens != 0).sum(1), True, enforce_sorted=False)
        packed = self.rnn(packed)[0] if self.kind == "packed" else packed
        return pad_packed_sequence(packed, True, total_length=tokens.shape[1])[0]


def model_fn(features, mode, model):
    output = model(features)
    return te.EstimatorSpec(mode, predictions=output, loss=output[..., 0].mean())


def tagger(folder, kind):
    return te.Estimator(
        model_fn,
        folder,
        params={"kind": kind},
        model=Tagger,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
    )


def export(estimator, example, **options):
    receiver = te.export.build_raw_serving_input_receiver_fn(example, **options)
    return te.export.load(estimator.export_saved_model(f"{estimator.model_dir}/export", receiver))


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    return tagger(tmp_path_factory.mktemp("transformer"), "transformer").train(lambda: [PADDED])


@pytest.mark.parametrize("example", [PADDED, PADDED[:1]], ids=["padded", "unpadded"])
def test_a_transformer_with_a_padding_mask_exports_as_it_was_trained(transformer, example):
    found = export(transformer, example, dynamic_axes={"input": 1})(OTHER)["output"]
    model = Tagger({"kind": "transformer"})
    weights = {name: transformer.get_variable_value(name) for name in model.state_dict()}
    model.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    np.testing.assert_allclose(found, model(OTHER).detach(), atol=1e-5)


def test_predict_agrees_with_an_exported_transformer_at_padded_positions(transformer):
    found = export(transformer, PADDED)(PADDED)["output"]
    np.testing.assert_allclose(found, predicted(transformer, PADDED), atol=1e-5)


@pytest.mark.parametrize("kind", ["packed", "packed without an RNN"])
def test_a_packed_sequence_is_named_as_the_cause(tmp_path, kind):
    estimator = tagger(tmp_path, kind).train(lambda: [PADDED])
    with pytest.raises(te.ExportError, match="cannot trace a PackedSequence") as refused:
        export(estimator, PADDED)
    assert "torch.where" not in str(refused.value)


def test_the_advice_for_a_packed_rnn_exports_the_same_values(tmp_path):
    packed = tagger(tmp_path, "packed").train(lambda: [PADDED])
    masked = tagger(tmp_path, "masked")
    found = export(masked, PADDED)(PADDED[1:])["output"]
    np.testing.assert_allclose(found, predicted(packed, PADDED[1:]), atol=1e-5)
    found = export(masked, PADDED, dynamic_axes={"input": 1})(OTHER)["output"]
    np.testing.assert_allclose(found, predicted(packed, OTHER), atol=1e-5)


def of_module(folder, make, compute):
    def model_fn(features, mode, model):
        output = compute(model, features)
        return te.EstimatorSpec(mode, output, sum(p.sum() for p in model.parameters()))

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.01)

    return te.Estimator(model_fn, folder, model=make, optimizer=optimizer).train([STEPS])


STEPS = torch.rand(2, 5, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2, dropout=0.5),
        lambda: nn.GRU(3, 2, batch_first=True),
        lambda: nn.RNN(3, 2, batch_first=True, nonlinearity="relu", bias=False),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_an_rnn_answers_rows_of_any_lengths_as_if_each_were_alone(tmp_path, make):
    def compute(model, x):
        return {"each": (steps := model(x)[0]), "last": steps[:, -1]}

    estimator = of_module(tmp_path, make, compute)
    served, model = export(estimator, STEPS, dynamic_axes={"input": 1}), estimator.load_model()
    rows = [torch.rand(length, 3) for length in (9, 1, 40, 9, 2)]
    found = served([row.tolist() for row in rows])
    assert found["last"].dtype == np.float32
    for place, row in enumerate(rows):
        expected = model(row[None])[0][0].detach()
        np.testing.assert_allclose(found["each"][place], expected, atol=1e-5)
        np.testing.assert_allclose(found["last"][place], expected[-1], atol=1e-5)


def test_a_transformer_answers_rows_of_unequal_length(transformer):
    found = export(transformer, PADDED, dynamic_axes={"input": 1})([[3, 1], [4, 1, 5]])["output"]
    np.testing.assert_allclose(found[0], predicted(transformer, OTHER[:1, :2])[0], atol=1e-5)


def test_unequal_rows_are_refused_by_a_model_that_mixes_rows(tmp_path):
    estimator = of_module(tmp_path, lambda: nn.Linear(3, 1), lambda m, x: m(x).sum(1).softmax(0))
    with pytest.raises(te.InputError, match="cannot be computed apart because softmax"):
        export(estimator, STEPS, dynamic_axes={"input": 1})([[[1, 2, 3]], [[1, 2, 3]] * 2])


@pytest.mark.parametrize(
    ("compute", "size"),
    [
        (lambda model, x: model(x).sum(1) if x.shape[1] < 100 else model(x).mean(1), "size of 100"),
        (lambda model, x: model(x).sum(1) if x.shape[1] % 2 else model(x).mean(1), "size of 2"),
        (lambda model, x: model(x) if x.shape[1] != 1 else -model(x), "size of 1"),
        (lambda model, x: model(x) if x.shape[0] < 500 else -model(x), "500 rows"),
    ],
)
def test_a_trace_that_would_not_answer_for_a_declared_size_is_refused(tmp_path, compute, size):
    estimator = of_module(tmp_path, lambda: nn.Linear(3, 1), compute)
    with pytest.raises(te.ExportError, match=size):
        export(estimator, STEPS, dynamic_axes={"input": 1})
