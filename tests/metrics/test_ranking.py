"""`f1_score`, `grouped_auc` and `ndcg`, against scikit-learn."""

import functools
import logging
import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, ndcg_score, roc_auc_score

import torchest as te
from tests.support import toy
from torchest.core.logs import warn_once

metrics = te.metrics
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)

KEYS = [[-(2**63), 0, 2**53, 2**53 + 1], ["", "a", "a\0", "né"]]
SCORES = st.sampled_from([-3.0, -0.0, 0.0, 0.5, 0.75]) | st.floats(-9, 9)
WEIGHTS = st.sampled_from([0.0, 1.0, 1.0, 0.25, 7.0])
ROWS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 3), SCORES, WEIGHTS), min_size=1, max_size=40
).map(lambda rows: list(map(np.array, zip(*rows, strict=True))))


def scattered(measure, count, chance):
    """The result of `measure` on random batches, merged in random order and partly pickled."""
    owners = np.array([chance.randrange(5) for _ in range(count)])
    parts = [measure(np.flatnonzero(owners == owner)) for owner in range(5)]
    while len(parts) > 1:
        chance.shuffle(parts)
        parts.append(parts.pop().merge(pickle.loads(pickle.dumps(parts.pop()))))
    return parts[0].result()


def average(pairs):
    return np.average([v for v, _ in pairs], weights=[w for _, w in pairs]) if pairs else math.nan


def close_to(value):
    return pytest.approx(value, abs=1e-12, nan_ok=True)


def expected_ndcg(lists, k):
    pairs = []
    for gains, scores, weights in lists:
        if gains[own := weights > 0].any():
            # scikit-learn refuses a list of one item, and a worthless last one changes nothing.
            value = ndcg_score([[*gains[own], 0]], [[*scores[own], -99]], k=k)
            pairs.append((value, weights[own].mean()))
    return average(pairs)


@seeded
@given(ROWS, st.sampled_from([0.0, 0.5]), st.randoms())
def test_f1_is_scikit_learns_however_the_rows_are_split(rows, threshold, chance):
    _, grades, scores, weights = rows
    true, expected = grades > 1, math.nan
    if weights.any():
        expected = f1_score(true, scores > threshold, sample_weight=weights, zero_division=np.nan)

    def measure(own):
        return metrics.f1_score(true[own], scores[own], weights[own], threshold)

    assert scattered(measure, len(true), chance) == close_to(expected)


@seeded
@given(ROWS, st.sampled_from(KEYS), st.sampled_from(["rows", "positives", "uniform"]), st.randoms())
def test_grouped_auc_is_the_mean_of_scikit_learns_areas(rows, keys, how, chance):
    groups, grades, scores, weights = rows
    true, pairs = grades > 1, []
    for own in ((groups == group) & (weights > 0) for group in range(4)):
        if len(set(true[own])) == 2:
            shares = {"rows": weights[own].sum(), "positives": weights[own & true].sum()}
            area = roc_auc_score(true[own], scores[own], sample_weight=weights[own])
            pairs.append((area, shares.get(how, 1)))

    def measure(own):
        named = [keys[group] for group in groups[own]]
        return metrics.grouped_auc(true[own], scores[own], named, weights[own], average=how)

    assert scattered(measure, len(true), chance) == close_to(average(pairs))


@seeded
@given(ROWS, st.sampled_from(KEYS), st.none() | st.integers(1, 6), st.booleans(), st.randoms())
def test_ndcg_is_scikit_learns_by_group_and_by_padded_list(rows, keys, k, exponential, chance):
    groups, grades, scores, weights = rows
    gains, gain = (2.0**grades - 1, "exponential") if exponential else (grades, "linear")
    members = groups == np.arange(4)[:, None]
    expected = expected_ndcg([(gains[own], scores[own], weights[own]) for own in members], k)

    def by_group(own):
        named = [keys[group] for group in groups[own]]
        return metrics.ndcg(grades[own], scores[own], k, weights[own], groups=named, gain=gain)

    def by_list(own):
        padded = (np.where(members[own], values, np.nan) for values in (grades, scores))
        return metrics.ndcg(*padded, k, members[own] * weights, gain=gain)

    assert scattered(by_group, len(groups), chance) == close_to(expected)
    assert scattered(by_list, 4, chance) == close_to(expected)


def test_a_weight_for_each_list_is_scikit_learns_sample_weight():
    generator = np.random.default_rng(0)
    grades, scores = generator.integers(1, 4, (2, 6, 5))
    expected = ndcg_score(grades, scores, k=3, sample_weight=(weights := generator.random(6)))
    assert metrics.ndcg(grades, scores, 3, weights).result() == close_to(expected)
    keyed = metrics.ndcg(grades, scores, 3, weights, groups=torch.arange(6)[:, None])
    assert keyed.result() == close_to(expected)


def test_infinite_scores_tie_with_each_other_and_not_with_padding():
    scores, expected = [[-math.inf, -math.inf, -math.inf]], (1 + 1 / math.log2(3)) / 2
    for groups in None, [5]:
        found = metrics.ndcg([[0, 1, 0]], scores, weights=[[0, 1, 1]], groups=groups)
        assert found.result() == close_to(expected)


def test_a_heavy_group_does_not_round_away_a_light_one():
    weights = [1e30, 1e30, 1e-9, 1e-9]
    found = metrics.grouped_auc(
        [1, 0, 1, 0], [0, 1, 1, 0], [1, 1, 2, 2], weights, average="uniform"
    )
    assert found.result() == 0.5


def test_keys_are_copied_and_bytes_are_text():
    buffer = torch.tensor([1])
    first = metrics.grouped_auc([1], [0.9], buffer)
    buffer += 1
    assert first.merge(metrics.grouped_auc([0], [0.1], np.array([1], np.int8))).result() == 1
    assert metrics.grouped_auc([1, 0], [0.9, 0.1], ["é", "é".encode()]).result() == 1


def test_a_merge_copies_nothing_however_many_came_before():
    part = metrics.grouped_auc([1, 0], [0.9, 0.1], [1, 1])
    total = functools.reduce(lambda total, own: total.merge(own), [part] * 50_000)
    tracemalloc.start()
    total = total.merge(part)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000
    assert pickle.loads(pickle.dumps(total)).result() == close_to(1)


def _model_fn(features, labels, mode, model):
    scores, groups = features["x"][:, 0], features["id"] % 3
    found = {
        "f1": metrics.f1_score(labels == 0, scores, threshold=0),
        "auc": metrics.grouped_auc(labels == 1, scores, list(map(str, groups.tolist()))),
        "ndcg": metrics.ndcg(labels, scores, 4, groups=groups),
    }
    return te.EstimatorSpec(mode, loss=model(features["x"]).mean(), eval_metric_ops=found)


@pytest.mark.parametrize("replicas", [None, pytest.param(3, marks=pytest.mark.processes)])
def test_an_evaluation_joins_groups_over_batches_and_replicas(tmp_path, replicas):
    toy.estimator(tmp_path).train(toy.batches)
    found = toy.estimator(tmp_path, replicas, _model_fn).evaluate(lambda: toy.rows().batch(7))
    y, x = toy.Y.numpy(), toy.X[:, 0].numpy()
    areas = [(roc_auc_score(y[n::3] == 1, x[n::3]), len(y[n::3])) for n in range(3)]
    assert found["f1"] == close_to(f1_score(y == 0, x > 0))
    assert found["auc"] == close_to(average(areas))
    gains = [ndcg_score([y[n::3]], [x[n::3]], k=4) for n in range(3)]
    assert found["ndcg"] == close_to(np.mean(gains))


def test_lists_of_one_item_draw_a_warning(caplog):
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        metrics.ndcg([1, 0], [[0.2], [0.4]])
    assert "lists of one item" in caplog.text


def test_f1_of_a_prediction_that_is_nan_is_nan():
    assert math.isnan(metrics.f1_score([1, 0], [0.9, math.nan]).result())


_AUC = functools.partial(metrics.grouped_auc, [1, 0], [0.9, 0.1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: _AUC(torch.ones(2)), "integers or text, but hold float"),
        (lambda: _AUC(["a", None]), "integers or text"),
        (lambda: _AUC(["1", 1]), "integers or text"),
        (lambda: _AUC(np.array([1, 2**63], np.uint64)), "beyond int64"),
        (lambda: _AUC([1, 2, 3]), "one key per row"),
        (lambda: _AUC(1), "one key per row"),
        (lambda: _AUC([1, 1], [1, math.nan]), "weights that are NaN"),
        (lambda: _AUC([1, 1], average="mean"), "average"),
        (lambda: _AUC([1, 1]).merge(_AUC(["1", "1"])).result(), "in one type"),
        (lambda: metrics.grouped_auc([2, 0], [0.9, 0.1], [1, 1]), "labels of 0 and 1"),
        (lambda: metrics.grouped_auc([1, 0], [math.nan, 0.1], [1, 1]), "that are NaN"),
        (lambda: metrics.ndcg([1, 0], [0.9, 0.1]), "groups="),
        (lambda: metrics.ndcg([[1, -1]], [[0.9, 0.1]]), "from 0 up"),
        (lambda: metrics.ndcg([[1, math.nan]], [[0.9, 0.1]]), "from 0 up"),
        (lambda: metrics.ndcg([[1, 0]], [[0.9, 0.1]], 0), "k"),
    ],
)
def test_what_would_give_a_wrong_value_is_refused(make, message):
    with pytest.raises(te.TorchestError, match=message):
        make()
