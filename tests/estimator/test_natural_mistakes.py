"""Habits from TensorFlow and from plain torch that would otherwise fail obscurely, or silently."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te

BATCHES = [(torch.ones(2, 1), torch.ones(2, 1))]


def train(model_dir, optimizer):
    model_fn = te.supervised(F.mse_loss)
    te.Estimator(model_fn, model_dir, model=lambda: nn.Linear(1, 1), optimizer=optimizer).train(
        BATCHES
    )


def test_a_partial_optimizer_class_shows_the_factory_to_write(tmp_path):
    with pytest.raises(te.TorchestError, match=r"but is Adam\. Write optimizer=lambda model"):
        train(tmp_path, functools.partial(torch.optim.Adam, lr=0.1))


def test_params_taken_for_the_weights_are_explained(tmp_path):
    with pytest.raises(te.ModelFnError, match="hyperparameters, and not the weights"):
        train(tmp_path, lambda params: torch.optim.SGD(params, 0.1))


def test_a_hook_with_tensorflows_method_names_is_refused():
    with pytest.raises(te.TorchestError, match=r"Ported\.after_run .* after_step\(self, run\)"):

        class Ported(te.Hook):
            def after_run(self, run_context, run_values):
                pass


def test_accuracy_refuses_probabilities_but_takes_classes_as_floats():
    labels, probabilities = torch.tensor([0, 1]), torch.tensor([0.2, 0.9])
    with pytest.raises(te.ModelFnError, match="not whole numbers"):
        te.metrics.accuracy(labels, probabilities)
    assert te.metrics.accuracy(labels, probabilities.round()).result() == 1


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 9.0])), [0, 0, 0, 1]),
        (nn.CrossEntropyLoss(ignore_index=-1), [-1, -1, 0, 1]),
        (F.cross_entropy, [[0, -100], [1, -100], [0, 1], [1, 1]]),
    ],
    ids=["class weights", "ignored rows", "padded tokens"],
)
def test_supervised_cross_entropy_is_the_same_in_micro_batches(tmp_path, loss, labels):
    labels = torch.tensor(labels)
    x = torch.randn(4, 2, *labels.shape[1:], generator=torch.Generator().manual_seed(0))

    def net():
        return nn.Linear(2, 2)

    torch.manual_seed(0)
    model = net()
    loss(model(x), labels).backward()
    estimator = te.Estimator(
        te.supervised(loss),
        tmp_path,
        te.RunConfig(random_seed=0, micro_batch_size=2),
        model=net,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0),
    )
    trained = estimator.train([(x, labels)]).load_model()
    torch.testing.assert_close(trained.weight, model.weight - model.weight.grad)
