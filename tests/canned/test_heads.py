import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from torchest import canned
from torchest import feature_column as fc
from torchest.core.errors import ConfigError, InputError, ModelFnError
from torchest.core.estimator_spec import ModeKeys
from torchest.core.logs import warn_once

LOGITS = torch.tensor([[1.0, 0.0, -1.0], [0.2, -0.2, 0.1], [-2.0, 3.0, 0.5], [0.0, 1.0, 5.0]])
HOT = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 0, 0]])


def results(head, labels, logits, features=None):
    return {name: m.result() for name, m in head.metrics(labels, logits, features).items()}


@pytest.mark.parametrize(
    ("labels", "vocabulary"),
    [(HOT.numpy(), None), ([[2, 0], [], [1], [0]], None), ([["a", "c"], [], ["b"], ["a"]], "abc")],
)
def test_several_labels_may_be_multi_hot_ids_or_names(labels, vocabulary):
    head = canned.MultiLabelHead(3, label_vocabulary=vocabulary and list(vocabulary))
    expected = F.binary_cross_entropy_with_logits(LOGITS, HOT.float())
    torch.testing.assert_close(head.loss(labels, LOGITS), expected)


def test_chosen_classes_get_metrics_of_their_own():
    head = canned.MultiLabelHead(
        3, label_vocabulary=list("abc"), classes_for_class_based_metrics=["a", 2]
    )
    found = results(head, HOT, LOGITS)
    assert found["auc/a"] == pytest.approx(roc_auc_score(HOT[:, 0], LOGITS[:, 0]))
    assert found["probability_mean/c"] == pytest.approx(LOGITS[:, 2].sigmoid().mean().item())


def test_a_multi_head_is_the_weighted_sum_of_its_heads():
    heads = [canned.RegressionHead(name="price"), canned.MultiClassHead(2, name="kind")]
    head = canned.MultiHead(heads, [2.0, 0.5])
    labels = {"price": torch.ones(4), "kind": torch.tensor([0, 1, 1, 0])}
    price = F.mse_loss(LOGITS[:, 0], labels["price"])
    kind = F.cross_entropy(LOGITS[:, 1:], labels["kind"])
    for logits in LOGITS, {"price": LOGITS[:, :1], "kind": LOGITS[:, 1:]}:
        torch.testing.assert_close(head.loss(labels, logits), 2 * price + 0.5 * kind)
        found = results(head, labels, logits)
        assert (found["loss/kind"], found["accuracy/kind"]) == pytest.approx((kind.item(), 0.5))
        assert head.predictions(logits)["kind", "class_ids"].tolist() == [[0], [1], [0], [1]]


def test_a_loss_fn_replaces_the_loss_and_is_weighted_by_a_normalized_column():
    weight = fc.numeric_column("w", normalizer_fn=lambda w: w / 2)
    head = canned.RegressionHead(3, weight, "sum", lambda labels, logits: (labels - logits).abs())
    loss = head.loss(torch.zeros(4, 3), LOGITS, {"w": [2, 0, 0, 4]})
    assert loss.item() == pytest.approx(2 + 2 * 6)


def test_each_step_of_a_sequence_can_have_a_label_and_a_weight():
    logits, labels = LOGITS.reshape(2, 2, 3), np.array([["a", "c"], ["b", "a"]])
    head = canned.MultiClassHead(3, "mask", list("abc"), "sum")
    loss = head.loss(labels, logits, {"mask": torch.tensor([[1, 1], [1, 0]])})
    expected = F.cross_entropy(LOGITS[:3], torch.tensor([0, 2, 1]), reduction="sum")
    torch.testing.assert_close(loss, expected)
    assert head.predictions(logits)["all_classes"].shape == (2, 2, 3)


def test_regularization_is_added_to_a_mean_but_not_to_a_sum():
    arguments = {}, ModeKeys.TRAIN, torch.ones(2, 1), torch.zeros(2)
    penalty = {"regularization_losses": [torch.tensor(0.25)]}
    assert canned.RegressionHead().create_estimator_spec(*arguments, **penalty).loss == 1.25
    with pytest.raises(ModelFnError, match="each replica would add"):
        canned.RegressionHead(loss_reduction="sum").create_estimator_spec(*arguments, **penalty)


def test_class_names_leave_an_exported_program_as_ids_and_a_vocabulary():
    head, vocabularies = canned.MultiClassHead(3, label_vocabulary=list("abc")), []

    class Classes(torch.nn.Module):
        def forward(self, logits):
            undecoded = head.predictions(logits)["classes"]
            vocabularies.append(undecoded.vocabulary)
            return undecoded.ids

    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(Classes(), (LOGITS[:2].clone(),), dynamic_shapes=shapes)
    assert vocabularies[0][program.module()(LOGITS)].tolist() == [["a"], ["a"], ["b"], ["c"]]


@pytest.mark.parametrize(
    ("head", "labels", "message"),
    [
        (canned.BinaryClassHead(label_vocabulary=["no", "yes"]), ["yes."], "Did you mean 'yes'"),
        (canned.BinaryClassHead(), ["yes"], "Give label_vocabulary"),
        (canned.BinaryClassHead(), [-1], "from 0 to 1, but one is -1"),
        (canned.BinaryClassHead(), torch.tensor([torch.nan]), "but one is nan"),
        (canned.BinaryClassHead(), [1, 0], r"shape \[1, 1\], but have \[2\]"),
        (canned.BinaryClassHead(), None, r"must give \(features, labels\)"),
        (canned.BinaryClassHead("w"), [1], "needs the feature 'w'"),
        (canned.BinaryClassHead("pair"), [1], "one weight for each row"),
        (canned.MultiLabelHead(3), [[1, 0, 0]], "If they are multi-hot"),
        (canned.MultiLabelHead(3), [[3]], "from 0 to 2"),
        (canned.PoissonRegressionHead(), [-1.0], "0 or more"),
        (canned.LogisticRegressionHead(), [1.5], "from 0 to 1"),
        (canned.MultiHead([canned.RegressionHead(name="a")]), {"b": [1]}, "the keys 'a'"),
    ],
)
def test_bad_labels_and_weights_are_named(head, labels, message):
    logits = torch.zeros(1, head.logits_dimension)
    with pytest.raises(InputError, match=message):
        head.create_estimator_spec({"pair": [[1, 2]]}, ModeKeys.TRAIN, logits, labels)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: canned.MultiClassHead(3, label_vocabulary=["a", "b"]), "must hold 3 strings"),
        (lambda: canned.BinaryClassHead(thresholds=[1.0]), "between 0 and 1"),
        (lambda: canned.BinaryClassHead(loss_reduction="none"), "loss_reduction cannot be"),
        (lambda: canned.MultiHead([canned.RegressionHead()]), "distinct names"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize("bins", ["logit", "exact"])
@pytest.mark.parametrize("center", [-8, 20])
def test_a_head_ranks_rare_and_near_certain_events_as_scikit_learn_does(bins, center):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5000, 2, generator=generator)
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    for head in canned.BinaryClassHead(auc_bins=bins), canned.MultiLabelHead(2, auc_bins=bins):
        own = labels[:, : head.logits_dimension], logits[:, : head.logits_dimension]
        expected = roc_auc_score(own[0].ravel(), own[1].ravel())
        assert results(head, own[0], own[1] + center)["auc"] == pytest.approx(expected, abs=1e-3)


def test_logits_of_nan_choose_no_class():
    logits = torch.full((2, 3), torch.nan)
    assert np.isnan(results(canned.MultiClassHead(3), [0, 0], logits)["accuracy"])
    with pytest.raises(ModelFnError, match="NaN"):
        results(canned.BinaryClassHead(), [0, 0], logits[:, :1])


def test_a_task_with_no_weight_has_no_loss():
    head = canned.MultiHead([canned.RegressionHead(weight_column=key, name=key) for key in "ab"])
    weights = {"a": [0.0, 0.0], "b": [0.0, 1.0]}
    found = results(head, {"a": [1, 1], "b": [2, 2]}, torch.zeros(2, 2), weights)
    assert np.isnan([found["loss/a"], found["average_loss/a"]]).all()
    assert (found["loss/b"], found["average_loss/b"]) == (2, 4)


def test_a_gap_in_the_labels_or_the_weights_is_named():
    head, logits = canned.RegressionHead(weight_column="w"), torch.zeros(2, 1)
    with pytest.raises(InputError, match="The labels hold NaN"):
        head.loss([1, np.nan], logits, {"w": [1, 1]})
    with pytest.raises(InputError, match="The weights in 'w' hold NaN"):
        head.loss([1, 1], logits, {"w": [1, np.nan]})


@pytest.mark.parametrize("head", [canned.BinaryClassHead(), canned.MultiLabelHead(3)])
def test_soft_labels_draw_a_warning_only_where_they_are_scored_as_classes(head, caplog):
    warn_once.cache_clear()
    logits, hard = LOGITS[:, : head.logits_dimension], HOT[:, : head.logits_dimension]
    soft = hard * 0.8 + 0.1
    expected = F.binary_cross_entropy_with_logits(logits, soft)
    torch.testing.assert_close(head.loss(soft, logits), expected)
    head.metrics(hard, logits)
    assert not caplog.messages
    head.metrics(soft, logits)
    assert ["between 0 and 1" in text for text in caplog.messages] == [True]
