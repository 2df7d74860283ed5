"""Which programs are known to keep their rows apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchest.export.row_proof import why_rows_may_mix


class Layers(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn, self.linear, self.norm = fn, nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.conv, self.attention = nn.Conv1d(4, 2, 3), nn.MultiheadAttention(4, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.fn(self, x)


def attend(model, x):
    return model.attention(x, x, x, need_weights=False)[0]


def places(x):
    return torch.arange(x.shape[0])


APART = {
    "dense": lambda m, x: m.linear(x.flatten(1)[:, :4]).relu().softmax(-1),
    "norms": lambda m, x: F.layer_norm(m.norm(x), [4]).mean((1, 2)),
    "conv": lambda m, x: F.max_pool1d(m.conv(F.pad(x, (1, 1))), 2),
    "attention": lambda m, x: attend(m, x.transpose(0, 1)).transpose(0, 1),
    "own step": lambda m, x: x[places(x), x[:, :, 0].argmax(1)],
    "pairs of fields": lambda m, x: (x @ x.transpose(1, 2)).flatten(1),
    "a loss in passing": lambda m, x: (x.mean(), x + 1)[1],
}
MIXED = {
    "centred": lambda m, x: x - x.mean(0),
    "only for large values": lambda m, x: x / x.max().clamp(min=1e6),
    "softmax": lambda m, x: x.softmax(0),
    "cumsum": lambda m, x: x.transpose(0, 2).cumsum(-1).transpose(0, 2),
    "flip": lambda m, x: x.flip(0),
    "roll": lambda m, x: x.roll(1),
    "sorted": lambda m, x: x[x[:, 0, 0].argsort()],
    "other row": lambda m, x: x[x[:, 0, 0].long()],
    "first row": lambda m, x: x[places(x) * 0],
    "rows as a table": lambda m, x: F.embedding(x[:, 0, 0].long(), x[:, 0]),
    "pairs of rows": lambda m, x: (x[:, 0] @ x[:, 0].T).sum(1),
    "count": lambda m, x: x / x.shape[0],
    "position": lambda m, x: x[:, 0, 0] + places(x),
    "reshaped": lambda m, x: x.transpose(0, 1).reshape(x.shape[0], -1),
    "batch statistics": lambda m, x: F.batch_norm(x, None, None, training=True),
    "attention": attend,
    "not by row": lambda m, x: (x, m.linear.bias + 1),
    "rows second": lambda m, x: x.transpose(0, 1),
    "squeezed": lambda m, x: x[:, :1, 0].squeeze(),
    "stateful": lambda m, x: x + m.calls.add_(1),
}


def doubt(fn):
    axes = ({0: torch.export.Dim.DYNAMIC},)
    with torch.no_grad():
        program = torch.export.export(
            Layers(fn).eval(), (torch.rand(3, 4, 4),), None, dynamic_shapes=axes
        )
    return why_rows_may_mix(program, 1)


@pytest.mark.parametrize("name", APART)
def test_common_layers_are_known_to_keep_rows_apart(name):
    assert doubt(APART[name]) is None
    model, x = Layers(APART[name]).eval(), torch.rand(5, 4, 4)
    torch.testing.assert_close(model(x), torch.cat([model(row[None]) for row in x]))


@pytest.mark.parametrize("name", MIXED)
def test_a_model_that_mixes_rows_is_doubted(name):
    assert "could not be followed" not in doubt(MIXED[name])
