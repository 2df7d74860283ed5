"""The metrics, against scikit-learn."""

import functools
import math

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchest as te
from torchest import metrics
from torchest.core.logs import warn_once

ROWS = 60
_random = np.random.default_rng(0)
WEIGHTS = _random.uniform(0, 3, ROWS) * (_random.random(ROWS) > 0.2)
TRUTH = _random.integers(0, 2, ROWS)
# These have ties, and no two different ones share a bin of the default thresholds.
CHANCES = (np.round(_random.random(ROWS) * 14 + 5 * TRUTH) / 20 + 0.0123).astype("float32")
CLASSES, SCORES = _random.integers(0, 5, ROWS), _random.normal(size=(ROWS, 5))
TARGETS, GUESSES = _random.normal(size=(2, ROWS, 3))


def above(threshold, score):
    return lambda labels, chances, **named: score(labels, chances > threshold, **named)


def mean_square_root(*values, **named):
    return math.sqrt(sk.mean_squared_error(*values, **named))


def weighted_mean(values, sample_weight):
    return np.average(values.mean(1), weights=sample_weight)


part = functools.partial
CASES = {
    "mean": (metrics.mean, weighted_mean, TARGETS),
    "accuracy": (metrics.accuracy, sk.accuracy_score, CLASSES, SCORES.argmax(1)),
    "top 2": (
        part(metrics.top_k_accuracy, k=2),
        part(sk.top_k_accuracy_score, k=2),
        CLASSES,
        SCORES,
    ),
    "precision": (metrics.precision, above(0.5, sk.precision_score), TRUTH, CHANCES),
    "recall": (part(metrics.recall, threshold=0.3), above(0.3, sk.recall_score), TRUTH, CHANCES),
    "binned ROC": (metrics.auc, sk.roc_auc_score, TRUTH, CHANCES),
    "exact ROC": (part(metrics.auc, num_thresholds=None), sk.roc_auc_score, TRUTH, SCORES[:, 0]),
    "logit ROC": (part(metrics.auc, bins="logit"), sk.roc_auc_score, TRUTH, CHANCES),
    "exact PR": (
        part(metrics.auc, num_thresholds=None, curve="PR"),
        sk.average_precision_score,
        TRUTH,
        CHANCES.astype("float64"),  # from 1.10, scikit-learn computes in the scores' type
    ),
    "MAE": (metrics.mean_absolute_error, sk.mean_absolute_error, TARGETS, GUESSES),
    "MSE": (metrics.mean_squared_error, sk.mean_squared_error, TARGETS, GUESSES),
    "RMSE": (metrics.root_mean_squared_error, mean_square_root, TARGETS, GUESSES),
}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", CASES)
def test_a_metric_equals_scikit_learns(name, weights):
    ours, theirs, *values = CASES[name]
    result = ours(*map(torch.tensor, values), weights=weights).result()
    assert result == pytest.approx(theirs(*values, sample_weight=weights), rel=1e-12)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=15)
@given(cuts=st.lists(st.integers(0, ROWS), max_size=6), random=st.randoms())
def test_any_split_merges_to_the_whole_in_any_order(name, cuts, random):
    ours, theirs, *values = CASES[name]
    pieces = np.split(np.arange(ROWS), sorted(cuts))  # some are empty
    parts = [ours(*(torch.tensor(v[i]) for v in values), weights=WEIGHTS[i]) for i in pieces]
    while len(parts) > 1:
        random.shuffle(parts)
        parts.append(parts.pop().merge(parts.pop()))
    assert parts[0].result() == pytest.approx(theirs(*values, sample_weight=WEIGHTS), rel=1e-12)


def test_the_binned_pr_area_is_that_of_ties_broken_evenly():
    # Each row becomes 2,000 light ones, interleaved with those of the rows that it ties with.
    shifts = np.linspace(0, 1e-3, 2000)
    scores = (CHANCES.astype(float)[:, None] + shifts).ravel()
    expected = sk.average_precision_score(
        TRUTH.repeat(2000), scores, sample_weight=WEIGHTS.repeat(2000)
    )
    found = metrics.auc(TRUTH, CHANCES, WEIGHTS, curve="PR").result()
    assert found == pytest.approx(expected, abs=1e-4)


def test_weights_are_one_number_one_per_row_or_one_per_value():
    square = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    weights = [2.0, [1, 0], [[1], [0]], [[1, 0], [1, 0]]]
    assert [metrics.mean(square, w).result() for w in weights] == [2.5, 1.5, 1.5, 2]


def test_a_column_of_predictions_is_not_broadcast_against_its_labels():
    labels = torch.arange(3.0)
    assert metrics.mean_squared_error(labels, labels[:, None]).result() == 0
    assert metrics.mean_squared_error(labels[:, None], labels).result() == 0


def test_a_weight_of_zero_masks_whatever_stands_there():
    mask = [1, 0]
    assert metrics.mean([2.0, math.nan], mask).result() == 2
    assert metrics.top_k_accuracy([1, -100], [[0.0, 1], [1, 0]], 1, mask).result() == 1
    assert metrics.recall([1, -100], [0.9, 0.1], mask).result() == 1
    assert metrics.auc([1, 0, -100], [0.9, 0.1, math.nan], [1, 1, 0]).result() == 1


@pytest.mark.parametrize("name", CASES)
def test_with_no_rows_or_no_weight_a_metric_is_nan(name):
    ours, _, *values = CASES[name]
    assert math.isnan(ours(*(torch.tensor(v[:0]) for v in values)).result())
    for weight in 0, math.nan:
        assert math.isnan(ours(*map(torch.tensor, values), weights=weight).result())


@pytest.mark.parametrize("bins", ["uniform", "logit", "exact"])
@pytest.mark.parametrize("curve", ["ROC", "PR"])
def test_an_area_over_one_class_is_nan(curve, bins):
    for labels, weights in ([1, 1], None), ([0, 0], None), ([0, 1], [0, 1]):
        area = metrics.auc(labels, [0.1, 0.2], weights, curve=curve, bins=bins)
        assert math.isnan(area.result())


def test_a_share_of_nothing_or_of_nan_is_nan():
    assert math.isnan(metrics.precision([1, 0], [0.1, 0.2]).result())
    assert math.isnan(metrics.recall([0, 0], [0.1, 0.9]).result())
    assert math.isnan(metrics.precision([1, 0], [0.9, math.nan]).result())
    assert math.isnan(metrics.recall([1, 1], [0.9, math.nan]).result())
    assert math.isnan(metrics.accuracy([1.0, math.nan], [1, 0]).result())
    assert math.isnan(metrics.accuracy([1, 0], [1.0, math.nan]).result())


def test_equal_scores_do_no_better_than_chance():
    assert metrics.top_k_accuracy(CLASSES, np.zeros((ROWS, 5)), 2).result() == pytest.approx(2 / 5)
    assert metrics.top_k_accuracy([1, 0], [[3.0, 2, 2, 1]] * 2, 2).result() == (1 / 2 + 1) / 2


def clicks(center, spread, rows=100_000):
    random = np.random.default_rng(1)
    chances = 1 / (1 + np.exp(-random.normal(center, spread, rows)))
    return random.random(rows) < chances, chances


def in_batches(labels, chances, **options):
    pieces = np.array_split(np.arange(len(labels)), 70)
    parts = (metrics.auc(labels[i], chances[i], **options) for i in pieces)
    return functools.reduce(lambda total, part: total.merge(part), parts).result()


@pytest.mark.parametrize(("center", "spread"), [(-10, 1), (-7, 0.7), (0, 0.003), (0, 3), (9, 1)])
def test_logit_bins_are_within_a_thousandth_of_scikit_learn_at_any_rate(center, spread):
    rows = clicks(center, spread)
    for curve, theirs in ("ROC", sk.roc_auc_score), ("PR", sk.average_precision_score):
        assert in_batches(*rows, curve=curve, bins="logit") == pytest.approx(
            theirs(*rows), abs=1e-3
        )


def test_uniform_bins_warn_once_and_only_where_they_hide_the_scores(caplog):
    warn_once.cache_clear()
    labels, common = clicks(-1, 1, 20_000)
    for chances in common, np.full_like(common, 0.001):  # the second are real ties
        in_batches(labels, chances)
    assert not caplog.messages
    for curve in "ROC", "PR", "ROC":
        in_batches(labels, common / 1000, curve=curve)
    (message,) = caplog.messages
    assert 'auc_bins="logit"' in message


def test_predictions_of_nan_never_score():
    assert metrics.top_k_accuracy([0], [[math.nan, 1.0]], 1).result() == 0
    assert metrics.top_k_accuracy([0], [[0.0, math.nan]], 1).result() == 0
    with pytest.raises(te.ModelFnError, match="NaN"):
        metrics.auc([0, 1], [0.5, math.nan], num_thresholds=None)


def test_low_precision_values_are_summed_exactly():
    values = torch.cat([torch.ones(3000), torch.zeros(1)]).bfloat16().requires_grad_()
    assert metrics.mean(values).result() == 3000 / 3001
    assert metrics.auc([1, 0], values[-2:], num_thresholds=None).result() == 1


def test_python_floats_keep_their_precision():
    assert metrics.mean([0.1], [0.3]).result() == pytest.approx(0.1, rel=1e-15)


def test_accuracy_compares_text():
    assert metrics.accuracy(["a", "b", "c"], np.array(["a", "c", "c"], object)).result() == 2 / 3


def test_collect_hands_all_rows_to_any_function():
    f1 = part(sk.f1_score, average="macro")
    halves = [(torch.tensor(CLASSES[i]), SCORES[i].argmax(1)) for i in (slice(7), slice(7, None))]
    first, second = (metrics.collect(f1, *half) for half in halves)
    assert first.merge(second).result() == f1(CLASSES, SCORES.argmax(1))
    ragged = metrics.collect(list, torch.ones(1, 2)).merge(metrics.collect(list, torch.ones(2, 3)))
    assert [len(row) for row in ragged.result()] == [2, 3, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrics.accuracy(CLASSES, SCORES), "argmax"),
        (lambda: metrics.mean(SCORES, np.ones(5)), "one weight per row"),
        (lambda: metrics.precision(CLASSES, CHANCES), "labels of 0 and 1"),
        (lambda: metrics.auc(TRUTH, SCORES[:, 0]), "Apply a sigmoid"),
        (lambda: metrics.auc(TRUTH, CHANCES, curve="ROCK"), "Did you mean 'ROC'"),
        (lambda: metrics.top_k_accuracy(CLASSES + 1, SCORES), "label 5.* 0 to 4"),
        (lambda: metrics.top_k_accuracy(CLASSES / 2, SCORES), r"label \d\.5"),
        (lambda: metrics.collect(len, torch.tensor(1.0)), "list of rows"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(te.TorchestError, match=message):
        make()


def test_accuracy_says_when_no_prediction_can_match_a_label(caplog):
    warn_once.cache_clear()
    assert metrics.accuracy([1.0, 2.0], [1.0, 2.5]).result() == 0.5
    assert metrics.accuracy(["0", "1"], [0, 0]).result() == 0.5
    assert not caplog.messages
    metrics.accuracy(torch.tensor([0.0, 1.0]), torch.tensor([0.1, 0.9]))
    assert ["probabilities > 0.5" in text for text in caplog.messages] == [True]
    with pytest.raises(te.ModelFnError, match="names, such as 'cat'"):
        metrics.accuracy(["cat", "dog"], torch.tensor([0, 1]))


def test_accuracy_does_not_round_ids_to_the_type_of_the_predictions():
    labels = torch.tensor([256, 257])
    assert metrics.accuracy(labels, torch.full((2,), 256, dtype=torch.bfloat16)).result() == 0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrics.accuracy([0, 1, 0], [0, 1, 1], [1, 1, -1]), "negative weights"),
        (lambda: metrics.auc([0, 1, 0], [0.1, 0.5, 0.9], [1, 1, -0.9]), "negative weights"),
        (lambda: metrics.top_k_accuracy([0, 1], torch.zeros(2, 3)), "any model gets 1"),
    ],
)
def test_a_score_that_no_model_has_earned_draws_one_warning(caplog, make, message):
    warn_once.cache_clear()
    assert make().merge(make()).result() >= 1
    assert [message in text for text in caplog.messages] == [True]
