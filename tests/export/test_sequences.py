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
    with pytest.raises(te.ExportError, match="leave it out of dynamic_axes"):
        export(masked, PADDED, dynamic_axes={"input": 1})
