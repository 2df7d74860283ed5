"""Predicting clicks with DeepFM (Guo et al., 2017), from one table that servers share by row.

The clicks are synthetic. Each id has a hidden appeal of its own and a hidden taste, and a click is
likelier when the tastes of the first two fields agree, which no linear model can learn.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import torchest as te

FIELDS = 4
_TRAINING_ROWS, _EVALUATION_ROWS = 400_000, 20_000

# torch's Adagrad builds sparse tensors, and warns in each process until their checks are chosen.
torch.sparse.check_sparse_tensor_invariants.disable()


class DeepFM(nn.Module):
    """The sum of a linear model, a factorization machine and a perceptron, on shared rows."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        width = params["embedding_dim"]
        # Unlike nn.Embedding, this allocates no rows on a worker. Column 0 is the linear weight.
        self.table = te.distribute.Embedding(
            FIELDS * params["ids_per_field"],
            1 + width,
            initializer=functools.partial(nn.init.normal_, std=0.01),
        )
        self.deep = nn.Sequential(nn.Linear(FIELDS * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The logit of a click, for each row of one id per field."""
        rows = self.table(ids)
        weights, vectors = rows[..., 0], rows[..., 1:]
        all_pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return weights.sum(1) + all_pairs + self.deep(vectors.flatten(1)).squeeze(1)


def model_fn(features: Any, labels: Any, mode: te.ModeKeys, model: DeepFM) -> te.EstimatorSpec:
    """The loss, the AUC or the probability of a click, as `mode` asks."""
    logits = model(features["ids"])
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"click": logits.sigmoid()})
    loss = F.binary_cross_entropy_with_logits(logits, labels)
    if mode == te.ModeKeys.TRAIN:
        return te.EstimatorSpec(mode, loss=loss)
    auc = te.metrics.auc(labels, logits.sigmoid())
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops={"auc": auc})


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> te.data.Dataset:
    """Batches of synthetic impressions: other ones to evaluate on than to train on."""
    training = mode == te.ModeKeys.TRAIN
    count = _TRAINING_ROWS if training else _EVALUATION_ROWS
    ids, clicks = synthetic_clicks(count, params["ids_per_field"], seed=int(training))
    rows = te.data.Dataset.from_tensor_slices(({"ids": ids}, clicks))
    return rows.shuffle().repeat().batch(params["batch_size"]) if training else rows.batch(4096)


def synthetic_clicks(count: int, per_field: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of ids, of which a few are common and most are rare, and whether each was clicked."""
    generator = torch.Generator().manual_seed(seed)
    ranks = (per_field ** torch.rand(count, FIELDS, generator=generator) ** 2).long() - 1
    scattered = ranks * 7919 % per_field  # or the common ids would all be neighbours in the table
    ids = scattered + per_field * torch.arange(FIELDS)
    appeal, taste = torch.sin(ids * 1.7), torch.sin(ids * 2.9 + 1)
    logits = appeal.sum(1) / 2 + 5 * taste[:, 0] * taste[:, 1]
    return ids, torch.bernoulli(logits.sigmoid(), generator=generator)
