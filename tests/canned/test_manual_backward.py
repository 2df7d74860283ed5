"""The hand-written backward pass of ready-made models, against autograd."""

import random

import pytest
import torch
from torch.nn.utils import prune

import torchest as te
from tests.support import toy
from torchest import feature_column as fc
from torchest.canned.manual_backward import ManualBackward

ROWS = 37


def columns(rng):
    word = fc.categorical_column_with_hash_bucket("word", rng.choice([7, 9000]))
    tags = fc.categorical_column_with_vocabulary_list("tags", list("abcd"))
    weighted = fc.weighted_categorical_column(tags, "strengths")
    rare = fc.categorical_column_with_identity("rare", 5)
    x = fc.numeric_column("x", shape=3)
    buckets = fc.bucketized_column(fc.numeric_column("age"), [-0.5, 0.5])

    def embedded(column, width):
        combiner, trainable = rng.choice(["sum", "mean", "sqrtn"]), rng.random() < 0.8
        return fc.embedding_column(column, width, combiner, trainable=trainable)

    def dense():
        every = [buckets, fc.indicator_column(weighted), fc.indicator_column(rare)]
        every += [embedded(word, 4), embedded(weighted, 4), embedded(rare, rng.choice([4, 900]))]
        return [x, *rng.sample(every, rng.randint(0, 6))]

    wide = [word, weighted, rare, fc.crossed_column([buckets, "word"], 11), *dense()]
    return rng.sample(wide, rng.randint(1, 4)), dense()


def data(rng, labels):
    tags = [rng.sample("abcdz", rng.randint(0, 3)) for _ in range(ROWS)]
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    features = {
        "word": [rng.choice(["", "u", "v", "w"]) for _ in tags],
        "tags": tags,
        "strengths": [[rng.uniform(0.1, 2) for _ in row] for row in tags],
        "rare": [[rng.randrange(5)] * (rng.random() < 0.1) for _ in tags],
        "x": torch.randn(ROWS, 3, generator=generator),
        "age": torch.randn(ROWS, generator=generator),
        "w": torch.rand(ROWS, generator=generator),
    }
    return te.data.Dataset.from_tensor_slices((features, labels(generator))).batch(9)


def generated_job(seed, folder, **settings):
    rng = random.Random(seed)
    options = {
        "weight_column": rng.choice([None, "w"]),
        "loss_reduction": rng.choice(["sum", "sum_over_batch_size"]),
    }
    head, labels = rng.choice(
        [
            (te.BinaryClassHead(**options), lambda g: torch.randint(2, (ROWS,), generator=g)),
            (te.BinaryClassHead(**options), lambda g: torch.rand(ROWS, 1, generator=g).double()),
            (te.MultiClassHead(3, **options), lambda g: torch.randint(3, (ROWS,), generator=g)),
            (te.RegressionHead(2, **options), lambda g: torch.randn(ROWS, 2, generator=g)),
        ]
    )
    wide, deep = columns(rng)
    ftrl = {"type": "Ftrl", "lr": 0.05, "l1_regularization_strength": rng.choice([0, 0.01])}
    ftrl |= rng.choice([{}, {"beta": 0.1, "l2_shrinkage_regularization_strength": 0.1}])
    estimator = te.DNNLinearCombinedEstimator(
        head,
        folder,
        wide,
        rng.choice([ftrl, "Adagrad", {"type": "SGD", "lr": 0.002}]),
        deep,
        rng.choice([{"type": "Adagrad", "lr": 0.05}, "SGD", {"type": "Adam", "epsilon": 1e-3}]),
        rng.choice([[], [6], [6, 5]]),
        dnn_dropout=rng.choice([None, 0.3]),
        config=te.RunConfig(random_seed=seed, clip_grad_norm=rng.choice([None, 0.5]), **settings),
        linear_sparse_combiner=rng.choice(["sum", "mean"]),
    )
    return estimator, data(rng, labels)


@pytest.fixture
def taken(monkeypatch):
    """For each step, whether it was taken by hand."""
    found, run = [], ManualBackward.run

    def recording(*arguments):
        found.append((spec := run(*arguments)) is not None)
        return spec

    monkeypatch.setattr(ManualBackward, "run", recording)
    return found


class Steps(te.Hook):
    def __init__(self):
        self.seen = []

    def before_update(self, run):
        gradients = {name: p.grad for name, p in run.model.named_parameters() if p.grad is not None}
        dense = {name: gradient.to_dense().clone() for name, gradient in gradients.items()}
        self.seen.append((run.loss, dense, [g.is_sparse for g in gradients.values()]))


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_model_has_the_losses_gradients_and_weights_of_autograd(tmp_path, taken, seed):
    def trained(fast):
        estimator, batches = generated_job(seed, tmp_path / str(fast), fast_paths=fast)
        return toy.weights(estimator.train(batches, [steps := Steps()])), steps.seen

    torch.testing.assert_close(trained(True), trained(False), rtol=1e-4, atol=1e-5)
    assert taken == [True] * 5


def test_a_resume_is_exact(tmp_path, taken):
    estimator, batches = generated_job(3, tmp_path / "a", save_checkpoints_steps=2)
    with pytest.raises(toy.Crash):
        estimator.train(batches, [toy.At(7, toy.crash)], epochs=3)
    whole = generated_job(3, tmp_path / "b")[0].train(batches, epochs=3)
    toy.assert_same_bits(toy.weights(estimator.train(batches, epochs=3)), toy.weights(whole))
    assert all(taken)


class NoDropout(te.Hook):
    def begin(self, run):
        run.model["dnn"].dropout = None


@pytest.mark.processes
@pytest.mark.parametrize("seed", [0, 5])
def test_uneven_replicas_learn_what_autograd_does_in_one_process(tmp_path, seed):
    def trained(name, **settings):
        estimator, batches = generated_job(seed, tmp_path / name, **settings)
        return toy.weights(estimator.train(batches, [NoDropout()]))

    together = trained("a", train_distribute=toy.mirrored(2))
    toy.assert_close(together, trained("b", fast_paths=False), 1e-5)


def doubling(layer):
    layer.forward = lambda values: 2 * torch.nn.Linear.forward(layer, values)


CHANGES = {
    "forward hook": lambda dnn: dnn.logits.register_forward_hook(lambda _, __, out: 2 * out),
    "gradient hook": lambda dnn: dnn.logits.bias.register_hook(torch.neg),
    "pruning": lambda dnn: prune.l1_unstructured(dnn.logits, "weight", 0.5),
    "freezing": lambda dnn: dnn.logits.requires_grad_(False),
    "eval mode": lambda dnn: dnn.eval(),
    "activation": lambda dnn: setattr(dnn, "activation", torch.tanh),
    "another layer": lambda dnn: dnn.hidden.append(torch.nn.Identity()),
    "patched forward": lambda dnn: doubling(dnn.logits),
    "new memory": lambda dnn: setattr(dnn.logits.bias, "data", torch.ones(3)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_hook_does_to_the_model_takes_effect(tmp_path, taken, name):
    def trained(fast):
        config = te.RunConfig(random_seed=0, fast_paths=fast, save_checkpoints_secs=None)
        columns = [fc.numeric_column("x", shape=4)]
        estimator = te.DNNClassifier(
            [8], columns, tmp_path / str(fast), 3, dropout=0.2, config=config
        )
        change = toy.At(2, lambda run: CHANGES[name](run.model["dnn"]))
        estimator.train(toy.batches, [change, steps := Steps()])
        return steps.seen

    torch.testing.assert_close(trained(True), trained(False))
    assert taken == [True] * 2 + [name == "new memory"] * 3


@pytest.mark.parametrize("label", [2, -1, float("nan")])
def test_a_label_out_of_range_is_still_refused(tmp_path, label):
    estimator = te.LinearClassifier([fc.numeric_column("x")], tmp_path)
    with pytest.raises(te.InputError, match="labels must be from 0 to 1"):
        estimator.train([({"x": torch.ones(2)}, torch.tensor([0, label]))])
