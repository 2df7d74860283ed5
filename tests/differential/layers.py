"""Layers for generated jobs. Each takes `h` of shape [rows, 4] and three ids a row."""

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY, CLASSES = 4, 11, 3


class Plain(nn.Sequential):
    def forward(self, h, ids):
        return super().forward(h)


class Lookup(nn.Module):
    def __init__(self, kind=nn.Embedding, **options):
        super().__init__()
        self.table = kind(VOCABULARY, WIDTH, **options)

    def forward(self, h, ids):
        rows = self.table(ids)
        return h + (rows.mean(1) if rows.ndim == 3 else rows)


class Tied(Lookup):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.out.weight = self.table.weight

    def forward(self, h, ids):
        return self.out(super().forward(h, ids))[:, :WIDTH].tanh()


class Recurrent(Lookup):
    def __init__(self, kind, packs=False):
        super().__init__()
        self.rnn, self.packs = kind(WIDTH, WIDTH, batch_first=True), packs

    def forward(self, h, ids):
        steps = self.table(ids) + h[:, None]
        if not (self.packs and len(h)):
            return self.rnn(steps)[0][:, -1]
        packed = nn.utils.rnn.pack_padded_sequence(steps, 1 + ids[:, 0] % 3, True, False)
        return self.rnn(packed)[1][0]


class Attention(Lookup):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, "gelu", batch_first=True)

    def forward(self, h, ids):
        return self.layer(self.table(ids) + h[:, None]).mean(1)


class Experts(nn.ModuleList):
    """An expert that no row chooses has no gradient, on one replica or on all."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, h, ids):
        for number, expert in enumerate(self):
            if (chosen := (ids[:, 0] % len(self) == number).nonzero()[:, 0]).numel():
                h = h.index_add(0, chosen, expert(h[chosen]).tanh())
        return h


class Unused(nn.Linear):
    def forward(self, h, ids):
        return h


class Checkpointed(nn.Linear):
    """One layer that is used twice, and run again in the backward pass."""

    def __init__(self, reentrant):
        super().__init__(WIDTH, WIDTH)
        self.reentrant = reentrant

    def forward(self, h, ids):
        for _ in range(2):
            h = checkpoint(super().forward, h, use_reentrant=self.reentrant).tanh()
        return h


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, WIDTH, 2).to(memory_format=torch.channels_last)

    def forward(self, h, ids):
        return self.conv(torch.stack([h, h.sin()], 1).view(-1, 2, 2, 2)).flatten(1)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, h, ids):
        if self.training and len(h):
            self.mean.lerp_(h.detach().mean(0), 0.3)
        return h - self.mean


def linear():
    return nn.Linear(WIDTH, WIDTH)


def frozen_batch_norm():
    norm = nn.BatchNorm1d(WIDTH).requires_grad_(False).eval()
    norm.running_mean.normal_()
    return Plain(norm)


LAYERS = {
    "linear": lambda: Plain(linear(), nn.Tanh()),
    "prelu": lambda: Plain(linear(), nn.PReLU()),
    "layer_norm": lambda: Plain(nn.LayerNorm(WIDTH)),
    "group_norm": lambda: Plain(nn.GroupNorm(1, WIDTH)),
    "rms_norm": lambda: Plain(nn.RMSNorm(WIDTH)),
    "weight_norm": lambda: Plain(parametrizations.weight_norm(linear())),
    "frozen": lambda: Plain(linear().requires_grad_(False)),
    "frozen_batch_norm": frozen_batch_norm,
    "embedding": lambda: Lookup(padding_idx=0),
    "sparse": lambda: Lookup(sparse=True),
    "sparse_bag": lambda: Lookup(nn.EmbeddingBag, sparse=True),
    "tied": Tied,
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
    "packed": lambda: Recurrent(nn.GRU, packs=True),
    "attention": Attention,
    "experts": Experts,
    "unused": lambda: Unused(WIDTH, WIDTH),
    "checkpointed": lambda: Checkpointed(reentrant=False),
    "reentrant": lambda: Checkpointed(reentrant=True),
    "channels_last": ChannelsLast,
    "dropout": lambda: Plain(nn.Dropout(0.3)),
    "batch_norm": lambda: Plain(nn.BatchNorm1d(WIDTH)),
    "running_mean": RunningMean,
    "spectral_norm": lambda: Plain(parametrizations.spectral_norm(linear())),
    "max_norm": lambda: Lookup(max_norm=0.5),
    "by_frequency": lambda: Lookup(scale_grad_by_freq=True),
}
# In these, the arithmetic itself depends on how a batch is split.
COUPLING_LAYERS = {"batch_norm", "running_mean", "spectral_norm", "max_norm", "by_frequency"}


class Net(nn.Module):
    """A stem, the named layers and a head. `late` is frozen until a hook thaws it."""

    def __init__(self, names, dtype):
        super().__init__()
        self.stem, self.late = linear(), linear().requires_grad_(False)
        self.layers = nn.ModuleList(LAYERS[name]() for name in names)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.to(dtype)

    def forward(self, x, ids):
        h = self.stem(x) + self.late(x)
        for layer in self.layers:
            h = layer(h, ids)
        return self.head(h)
