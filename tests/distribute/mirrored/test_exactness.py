"""The cluster does not change the answer: each case against a plain loop over whole batches."""

import itertools
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchest as te
from tests.support import toy

pytestmark = pytest.mark.processes


class Zoo(nn.Module):
    """Dense, sparse, tied, sometimes used and never used parameters."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.twin = nn.Linear(4, 4)
        self.twin.weight = self.body.weight
        self.table = nn.Embedding(30, 4, sparse=True)
        self.rare, self.never = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def forward(self, features):
        ids = features["id"]
        hidden = self.twin(self.body(features["x"]).tanh()) + self.table(ids % 7) + self.table(ids)
        logits = self.head(hidden)
        return logits + (ids == 3)[:, None] * self.rare if 3 in ids else logits


def dense_and_sparse(model):
    """Weight decay moves a parameter whose gradient is zero, but not one whose gradient is None."""
    dense = [p for name, p in model.named_parameters() if name != "table.weight"]
    return {
        "dense": torch.optim.SGD(dense, lr=0.1, momentum=0.5, weight_decay=0.1),
        "sparse": torch.optim.SGD([model.table.weight], lr=0.1),
    }


def mean_loss(model, features, labels, step):
    return {"loss": F.cross_entropy(model(features), labels)}


def token_loss(model, features, labels, step):
    tokens = (
        features["id"] % 4 * (features["id"] // 2 != 1)
    )  # some rows, and some slices, have none
    losses = F.cross_entropy(model(features), labels, reduction="none")
    return {"loss": (losses * tokens).sum() / tokens.sum(), "loss_weight": tokens.sum()}


def summed_loss(model, features, labels, step):
    loss = F.cross_entropy(model(features), labels, reduction="sum") / 5
    return {"loss": loss, "loss_reduction": "sum"}


def alternating(model, features, labels, step):
    return {**mean_loss(model, features, labels, step), "optimize": ("dense", "sparse")[step % 2]}


@dataclass
class Case:
    loss: object = mean_loss
    batch_size: int = 5
    settings: dict = field(default_factory=dict)


CASES = {
    "uneven last batch": Case(),
    "fewer rows than replicas": Case(batch_size=2),
    "loss_weight": Case(token_loss),
    "summed": Case(summed_loss, batch_size=11),
    "clipped": Case(settings={"clip_grad_norm": 0.3}),
    "alternating": Case(alternating, batch_size=11),
}


def by_hand(case):
    torch.manual_seed(0)
    model = Zoo()
    optimizers = dense_and_sparse(model)
    for step, (features, labels) in enumerate(toy.plain_batches(case.batch_size) * 2):
        model.zero_grad()
        spec = case.loss(model, features, labels, step)
        spec["loss"].backward()
        if limit := case.settings.get("clip_grad_norm"):
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            norm = torch.cat([g.to_dense().flatten() for g in gradients]).norm()
            assert norm > limit
            for gradient in gradients:
                gradient.mul_(limit / (norm + 1e-6))
        for name in [spec["optimize"]] if "optimize" in spec else optimizers:
            optimizers[name].step()
    return model


# Without fast paths DDP sums the gradients, as it does between machines and on GPUs.
SPLITS = [*itertools.product((1, 2, 3), (None, 2), [True]), (3, None, False), (3, 2, False)]
each_sum = pytest.mark.parametrize("fast_paths", [True, False], ids=["shared memory", "gloo"])


@pytest.mark.parametrize(("replicas", "micro", "fast_paths"), SPLITS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_split_reaches_the_weights_and_metrics_of_whole_batches(
    tmp_path, case, replicas, micro, fast_paths
):
    def model_fn(features, labels, mode, model, global_step):
        assert 0 < len(labels) <= (micro or len(labels))
        metrics = {}
        if mode == te.ModeKeys.EVAL:
            metrics["accuracy"] = te.metrics.accuracy(labels, model(features).argmax(1))
        arguments = case.loss(model, features, labels, global_step)
        return te.EstimatorSpec(mode, eval_metric_ops=metrics, **arguments)

    settings = {"micro_batch_size": micro, "fast_paths": fast_paths, **case.settings}
    estimator = toy.estimator(tmp_path, replicas, model_fn, Zoo, dense_and_sparse, **settings)
    batches = toy.rows().batch(case.batch_size)
    result, _ = te.train_and_evaluate(
        estimator, te.TrainSpec(batches, epochs=2), te.EvalSpec(batches)
    )

    expected = by_hand(case)
    toy.assert_close(toy.weights(estimator), expected.state_dict())
    assert torch.equal(expected.never, torch.ones(3))
    ((features, labels),) = toy.plain_batches(toy.ROWS)
    whole = case.loss(expected, features, labels, 0)
    loss = whole["loss"].item() / (toy.ROWS if "loss_reduction" in whole else 1)
    assert result["loss"] == pytest.approx(loss, rel=1e-5)
    assert result["accuracy"] == (expected(features).argmax(1) == labels).double().mean().item()


@each_sum
def test_two_replicas_have_the_weights_of_raw_ddp(tmp_path, fast_paths):
    def raw_ddp():
        torch.manual_seed(0)
        model = toy.net()
        wrapped, optimizer = DistributedDataParallel(model), toy.sgd(model)
        for features, labels in toy.plain_batches(4)[:5] * 3:
            own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
            optimizer.zero_grad()
            F.cross_entropy(wrapped(features["x"][own]), labels[own]).backward()
            optimizer.step()
        return model.state_dict()

    estimator = toy.estimator(tmp_path, 2, fast_paths=fast_paths)
    estimator.train(toy.rows().batch(4, True), epochs=3)
    toy.assert_same_bits(toy.weights(estimator), toy.mirrored(2).launch(raw_ddp)[0])


@pytest.mark.parametrize(("replicas", "micro"), [(2, None), (1, 9)])
def test_batches_of_one_and_nine_rows_give_the_gradient_of_ten(tmp_path, replicas, micro):
    def shards(input_context):
        rows = [slice(0, 1), slice(1, 10)][input_context.input_pipeline_id]
        return [({"x": toy.X[rows]}, toy.Y[rows])]

    ten = toy.plain_batches(10)[:1]
    split = toy.estimator(tmp_path / "a", replicas, micro_batch_size=micro)
    split.train(shards if replicas == 2 else ten)
    toy.assert_close(toy.weights(split), toy.weights(toy.estimator(tmp_path / "b").train(ten)))


@pytest.mark.parametrize("lengths", [(0, 3, 7), (7, 3, 0)])
def test_uneven_shards_end_use_each_row_once_and_agree(tmp_path, lengths):
    seen, final = toy.Notes(tmp_path / "seen"), toy.Notes(tmp_path / "final")

    def input_fn(input_context):
        shard = input_context.input_pipeline_id
        return toy.rows().repeat(1).skip(2 * sum(lengths[:shard])).batch(2).take(lengths[shard])

    def model_fn(features, labels, mode, model):
        seen.add(features["id"].tolist())
        return toy.model_fn(features, labels, mode, model)

    class Final(te.Hook):
        steps = 0

        def before_step(self, run):
            self.steps += 1

        def end(self, run):
            final.add([self.steps, [value.tolist() for value in run.model.state_dict().values()]])

    def model():
        return nn.Sequential(nn.BatchNorm1d(4), toy.net())

    estimator = toy.estimator(tmp_path / "run", 3, model_fn, model, save_checkpoints_steps=2)
    estimator.train(input_fn, [Final()])
    assert sorted(itertools.chain(*seen.read())) == list(range(20))
    first, *others = final.read()
    assert others == [first, first]
    assert first[0] == estimator.get_variable_value("0.num_batches_tracked") == 7


@pytest.mark.parametrize("replicas", [1, 2, 3, 8])
def test_evaluation_counts_each_row_once(tmp_path, replicas):
    def model_fn(features, labels, mode, model):
        spec = toy.model_fn(features, labels, mode, model)
        scores = model(features["x"]).softmax(1)[:, 0]
        spec.eval_metric_ops = {
            "ids": te.metrics.collect(list, features["id"]),
            "auc": te.metrics.auc(labels == 0, scores, num_thresholds=None),
        }
        return spec

    estimator = toy.estimator(tmp_path, None, model_fn, eval_distribute=toy.mirrored(replicas))
    result = estimator.train(toy.batches, steps=1).evaluate(toy.rows().take(7).batch(4))
    scores = estimator.load_model()(toy.X[:7]).softmax(1)[:, 0].detach()
    assert result["ids"] == list(range(7))
    assert result["auc"] == pytest.approx(roc_auc_score(toy.Y[:7] == 0, scores))


def test_the_rate_at_each_step_depends_on_neither_replicas_nor_a_resume(tmp_path):
    def rates(name, replicas, crash_at=None):
        seen = {}

        class Rates(te.Hook):
            def before_update(self, run):
                seen[run.global_step] = run.optimizers["optimizer"].param_groups[0]["lr"]

        def scheduler(optimizer, total_steps):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps)

        estimator = toy.estimator(
            tmp_path / name, replicas, lr_scheduler=scheduler, save_checkpoints_steps=3
        )
        if crash_at:
            with pytest.raises(toy.Crash):
                estimator.train(toy.batches, [Rates(), toy.At(crash_at, toy.crash, 0)], epochs=2)
        estimator.train(toy.batches, [Rates()], epochs=2)
        return seen

    alone = rates("a", 1)
    assert len(set(alone.values())) == 10
    assert rates("b", 2) == rates("c", 2, crash_at=7) == alone


@each_sum
def test_parameters_may_be_frozen_and_unfrozen_while_training(tmp_path, fast_paths):
    def swap(run):
        run.model[0].requires_grad_(True)
        run.model[3].requires_grad_(False)

    def train(replicas):
        def model():
            net = toy.net()
            net[0].requires_grad_(False)
            return net

        estimator = toy.estimator(
            tmp_path / str(replicas), replicas, model=model, fast_paths=fast_paths
        )
        return toy.weights(estimator.train(toy.batches, [toy.At(2, swap)]))

    toy.assert_close(train(2), train(1))


@each_sum
def test_weights_of_several_types_and_layouts_are_summed(tmp_path, fast_paths):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.image = nn.Conv2d(2, 3, (2, 1)).to(memory_format=torch.channels_last)
            self.wide = nn.Linear(3, 3).double()
            self.phase = nn.Parameter(torch.randn(3, dtype=torch.cfloat))

        def forward(self, x):
            values = self.wide(self.image(x.view(-1, 2, 2, 1)).flatten(1).double()).float()
            return (values * self.phase).abs()

    def train(replicas):
        settings = {"model": Mixed, "fast_paths": fast_paths}
        estimator = toy.estimator(tmp_path / str(replicas), replicas, **settings)
        return toy.weights(estimator.train(toy.rows().batch(11), epochs=2))

    toy.assert_close(train(2), train(1))


def test_agreeing_on_stop_save_and_the_end_of_data_adds_no_collective(tmp_path):
    class Count(te.Hook):
        def __init__(self):
            self.totals = []

        def after_step(self, run):
            self.totals.append(dist.group.WORLD._get_sequence_number_for_group())

    def input_fn(input_context):
        return toy.endless().take(10 + 10 * input_context.input_pipeline_id)

    count = Count()
    toy.estimator(tmp_path, 2, fast_paths=False).train(input_fn, [count])  # all through gloo
    # After the first two steps, the replicas also compare their weights.
    assert [b - a for a, b in itertools.pairwise(count.totals)] == [2, 2] + [1] * 17
