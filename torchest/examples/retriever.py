"""Finding the film that a user will rate next, with two towers and in-batch negatives.

Each row's film is a negative for the other rows of the global batch, so replicas gather their
vectors. Popular films are negatives more often, which the logits correct for (Yi et al., 2019).
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from torchest import feature_column as fc
from torchest.examples import movielens

# torch's Adagrad builds sparse tensors, and warns in each process until their checks are chosen.
torch.sparse.check_sparse_tensor_invariants.disable()


class TwoTowers(nn.Module):
    """A vector for a history and a vector for a film, from one dynamic table."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        width, small = params["embedding_dim"], functools.partial(nn.init.normal_, std=0.05)
        film = fc.categorical_column_with_dynamic_ids("film", torch.int64)
        history = fc.sequence_categorical_column_with_dynamic_ids("history", torch.int64)
        candidate, seen = fc.shared_embeddings([film, history], width, "sum", small, "films")
        self.films = fc.SequenceFeatures([seen], context_columns=[candidate])
        self.top = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, width))

    def query(self, features: dict[str, Any]) -> torch.Tensor:
        """The vector of each row's history, in which recent films count most."""
        steps, lengths = self.films(features)
        ages = lengths[:, None] - torch.arange(steps.shape[1], device=steps.device)
        weights = (ages > 0) / ages.clamp(min=1)  # padding has an age of 0 or less
        pooled = (steps * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp(min=1)
        return pooled + self.top(pooled)

    def key(self, features: dict[str, Any]) -> torch.Tensor:
        """The vector of each row's film."""
        return self.films.context(features)


def model_fn(
    features: Any, labels: Any, mode: te.ModeKeys, model: TwoTowers, params: dict[str, Any]
) -> te.EstimatorSpec:
    """The in-batch loss, the rank of each row's film among all films, or the two vectors."""
    queries = model.query(features)
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"query": queries, "key": model.key(features)})
    if mode == te.ModeKeys.TRAIN:
        own = queries, model.key(features), features["film"], labels
        return te.EstimatorSpec(mode, loss=in_batch_loss(*own))
    films = torch.from_numpy(catalogue(params)).to(queries.device)
    scores, is_next = queries @ model.key({"film": films}).T, features["film"][:, None] == films
    ndcg = te.metrics.ndcg(is_next, scores, k=10, weights=labels)
    loss = F.cross_entropy(scores, is_next.float())
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops={"ndcg_at_10": ndcg})


def in_batch_loss(*own: torch.Tensor) -> torch.Tensor:
    """The loss of the global batch, from a replica's queries, keys, films and their shares."""
    replica = te.distribute.get_replica_context()
    assert replica is not None
    queries, keys, films, shares = replica.all_gather(own)
    places = torch.arange(len(films), device=films.device)
    is_repeat = (films[:, None] == films) & (places[:, None] != places)
    logits = (queries @ keys.T - shares.log()).masked_fill(is_repeat, -torch.inf)
    return F.cross_entropy(logits, places)


def catalogue(params: dict[str, Any]) -> np.ndarray:
    """The ids of all films, in order."""
    return np.unique(movielens.ratings(params)[:, 1])


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> te.data.Dataset:
    """The oldest ratings to train on, and those of the period `evaluate_on` otherwise.

    In training, a row's label is its film's share of the rows. Otherwise it tells which films of
    the catalogue are candidates, because the user has not rated them before.
    """
    training = mode == te.ModeKeys.TRAIN
    found = movielens.rows(params, "train" if training else params["evaluate_on"])
    features = {key: found[key] for key in ("film", "history")}
    if training:
        _, places, counts = np.unique(found["film"], return_inverse=True, return_counts=True)
        shares = (counts / counts.sum()).astype(np.float32)[places]
        rows = te.data.Dataset.from_tensor_slices((features, shares))
        return rows.shuffle().batch(params["batch_size"])
    return te.data.Dataset.from_tensor_slices((features, _candidates(found, params))).batch(512)


def _candidates(found: dict[str, Any], params: dict[str, Any]) -> np.ndarray:
    users, films, _, times = movielens.ratings(params).T
    all_users, all_films = np.unique(users), catalogue(params)
    rated_at = np.full((len(all_users), len(all_films)), times.max())
    rated_at[all_users.searchsorted(users), all_films.searchsorted(films)] = times
    return rated_at[all_users.searchsorted(found["user"])] >= found["time"][:, None]
