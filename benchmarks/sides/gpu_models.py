"""The models of the GPU comparisons, in plain torch."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


def _convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow = _convolution(inputs, width, 1)
        self.mix = _convolution(width, width, 3, stride)
        self.widen = _convolution(width, 4 * width, 1)
        nn.init.zeros_(self.widen[1].weight)  # each block starts as its shortcut
        fits = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if fits else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return (self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.shortcut(x)).relu_()


def resnet(classes, width, depths):
    layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class DecoderBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.combine = nn.Linear(width, width)
        widened = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.perceptron = nn.Sequential(nn.LayerNorm(width), *widened)

    def forward(self, x):
        by_head = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*by_head.unbind(), is_causal=True)
        x = x + self.combine(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Gpt(nn.Module):
    def __init__(self, classes, length, width, heads, layers):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(classes, width))
        self.places = nn.Parameter(0.02 * torch.randn(length, width))
        blocks = (DecoderBlock(width, heads) for _ in range(layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, ids):
        return F.linear(self.body(F.embedding(ids, self.tokens) + self.places), self.tokens)


def perceptron(*widths):
    pairs = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


class DeepCross(nn.Module):
    """A DCN ranker: cross layers beside a perceptron, on numbers and one table for all fields."""

    def __init__(self, numbers, fields, ids, dimension, hidden):
        super().__init__()
        width = numbers + fields * dimension
        self.table = nn.Embedding(ids, dimension)
        nn.init.normal_(self.table.weight, std=0.02)
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.deep, self.head = perceptron(width, hidden, hidden), nn.Linear(width + hidden, 2)

    def forward(self, features):
        x = first = torch.cat([features["numbers"], self.table(features["ids"]).flatten(1)], 1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.head(torch.cat([x, self.deep(first).relu()], 1))
