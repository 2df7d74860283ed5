"""Ranking films by whether a user will like them, with attention over what they rated before.

The candidate decides which earlier films matter, as in the Deep Interest Network (Zhou et al.,
2018). It shares one table with them.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from torchest import feature_column as fc
from torchest.examples import movielens

LIKED = 4  # the fewest stars that count as liking a film

# torch's Adagrad builds sparse tensors, and warns in each process until their checks are chosen.
torch.sparse.check_sparse_tensor_invariants.disable()


class Ranker(nn.Module):
    """Its tables are dynamic, unless `params` has `user_buckets` or `film_buckets` to hash into."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        width, small = params["embedding_dim"], functools.partial(nn.init.normal_, std=0.05)
        user = fc.categorical_column_with_dynamic_ids("user", torch.int64)
        film = fc.categorical_column_with_dynamic_ids("film", torch.int64)
        history = fc.sequence_categorical_column_with_dynamic_ids("history", torch.int64)
        if buckets := params.get("user_buckets"):
            user = fc.categorical_column_with_hash_bucket("user", buckets, torch.int64)
        if buckets := params.get("film_buckets"):
            film = fc.categorical_column_with_hash_bucket("film", buckets, torch.int64)
            history = fc.sequence_categorical_column_with_hash_bucket("history", buckets, "int64")
        candidate, seen = fc.shared_embeddings([film, history], width, "sum", small, "films")
        stars = fc.sequence_numeric_column("history_stars", normalizer_fn=fc.Standardize(3.5, 1.1))
        self.films = fc.SequenceFeatures([seen, stars], context_columns=[candidate])
        self.users = fc.DenseFeatures([fc.embedding_column(user, width, "sum", small)])
        self.attention = nn.Sequential(nn.Linear(2 * width, 16), nn.ReLU(), nn.Linear(16, 1))
        self.top = nn.Sequential(nn.Linear(4 * width + 1, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features: dict[str, Any]) -> torch.Tensor:
        """The logit that each row's user likes its film."""
        film, (steps, lengths) = self.films.context(features), self.films(features)
        seen = steps[..., self.films.spans["history_shared_embedding"]]
        stars = steps[..., self.films.spans["history_stars"]]
        mask = torch.arange(steps.shape[1], device=steps.device) < lengths[:, None]
        relevance = self.attention(torch.cat([seen * film[:, None], seen - film[:, None]], 2))
        weights = relevance.sigmoid() * mask[..., None]
        weights = weights / (weights.sum(1, keepdim=True) + 1)  # which is defined for no history
        taste, mood = (weights * stars * seen).sum(1), (weights * stars).sum(1)
        inputs = torch.cat([self.users(features), film, taste, taste * film, mood], 1)
        return self.top(inputs).squeeze(1)


def model_fn(features: Any, labels: Any, mode: te.ModeKeys, model: Ranker) -> te.EstimatorSpec:
    """The loss, the AUC over all rows and within each user, or the probability of a like."""
    logits = model(features)
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"liked": logits.sigmoid()})
    loss = F.binary_cross_entropy_with_logits(logits, labels.float())
    if mode == te.ModeKeys.TRAIN:
        return te.EstimatorSpec(mode, loss=loss)
    metrics = {
        "auc": te.metrics.auc(labels, logits, bins="exact"),
        "user_auc": te.metrics.grouped_auc(labels, logits, features["user"]),
    }
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> te.data.Dataset:
    """The oldest ratings to train on, and those of the period `evaluate_on` otherwise."""
    training = mode == te.ModeKeys.TRAIN
    found = movielens.rows(params, "train" if training else params["evaluate_on"])
    features = {key: found[key] for key in ("user", "film", "history", "history_stars")}
    rows = te.data.Dataset.from_tensor_slices((features, found["stars"] >= LIKED))
    return rows.shuffle().batch(params["batch_size"]) if training else rows.batch(1024)
