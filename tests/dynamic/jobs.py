"""A job with a dynamic table, and the same job by hand, on a plain `nn.Embedding` and dicts."""

import collections
import functools

import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.support import toy

_generator = torch.Generator().manual_seed(3)
KNOWN = torch.tensor([-(2**63), -1, 0, 2**63 - 1, *(7919**4 * n + 1 for n in range(1, 37))])
PLACES = (torch.rand(61, 3, generator=_generator) ** 2 * len(KNOWN)).long()
MASKS = torch.rand(61, 3, generator=_generator) < 0.85
LABELS = torch.randn(61, generator=_generator)
POLICY = {"min_count": 2, "steps_to_live": 4, "max_rows": 17}


class Decaying(torch.optim.Optimizer):
    """A user's own optimizer, which moves every row on every step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                trace = self.state[weight].setdefault("trace", torch.zeros_like(weight))
                weight.sub_(trace.mul_(0.5).add_(weight.grad), alpha=group["lr"])


OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.8),
    "nesterov": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.8, nesterov=True),
    "Adagrad": functools.partial(
        torch.optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.2
    ),
    "SparseAdam": functools.partial(torch.optim.SparseAdam, lr=0.1, eps=1e-3),
    "Ftrl": functools.partial(te.optim.Ftrl, lr=0.3, l1_regularization_strength=0.01),
    "own": functools.partial(Decaying, lr=0.1),
}
_INITIAL_SLOTS = {"sum": 0.2, "accumulator": 0.1}


class Net(nn.Module):
    def __init__(self, **policy):
        super().__init__()
        self.table, self.out = te.distribute.DynamicEmbedding(3, **policy), nn.Linear(3, 1)

    def forward(self, features):
        ids, mask = features["ids"], features["mask"]
        rows = self.table(ids[:, :2], mask[:, :2]).sum(1) + self.table(ids[:, 2], mask[:, 2])
        return self.out(rows.tanh())[:, 0]


def model_fn(features, labels, mode, model):
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"y": model(features)})
    return te.EstimatorSpec(mode, loss=F.mse_loss(model(features), labels))


def optimizers(model, kind):
    dense = torch.optim.SGD(model.out.parameters(), lr=0.1)
    return {"table": OPTIMIZERS[kind](model.table.parameters()), "dense": dense}


def batches():
    """The last batch has one row, so all replicas but one have none."""
    features = {"ids": KNOWN[PLACES], "mask": MASKS}
    return te.data.Dataset.from_tensor_slices((features, LABELS)).batch(5)


def estimator(folder, kind="Adagrad", policy=POLICY, **settings):
    settings = {"model_fn": model_fn, "model": functools.partial(Net, **policy), **settings}
    return toy.estimator(folder, optimizer=functools.partial(optimizers, kind=kind), **settings)


def on_servers(servers, workers=1, **more):
    strategy = te.distribute.ParameterServerStrategy(workers, servers, **more)
    return {"train_distribute": strategy}


def by_hand(kind, policy=POLICY, epochs=2, clip=None):
    """What `estimator(...).train(batches, epochs=epochs)` must arrive at."""
    torch.manual_seed(0)
    model = Net()
    first = model.table(KNOWN).detach()
    model.table = table = nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True)
    stepping, min_count = optimizers(model, kind), policy.get("min_count", 1)
    used, counted, counts = {}, {}, collections.Counter()
    data = list(zip(PLACES.split(5), MASKS.split(5), LABELS.split(5), strict=True))
    for step, (places, mask, labels) in enumerate(data * epochs, 1):
        has_row = torch.tensor([n in used or counts[n] + 1 >= min_count for n in range(len(KNOWN))])
        reads = mask & has_row[places]
        rows = torch.zeros(*places.shape, 3).index_put((reads,), table(places[reads]))
        model.zero_grad()
        F.mse_loss(model.out(rows.sum(1).tanh())[:, 0], labels).backward()
        table.weight.grad = table.weight.grad.coalesce()
        norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
        for parameter in model.parameters() if clip else ():
            parameter.grad *= min(1, clip / (norm + 1e-6))
        for optimizer in stepping.values():
            optimizer.step()
        counts.update(n for n in places[mask].tolist() if n not in used)
        for n in places[mask].tolist():
            if n in used or counts[n] >= min_count:
                used[n] = step
                counted.pop(n, None)
                counts.pop(n, None)
            else:
                counted[n] = step
        for n in _evicted(counted, step, policy):
            del counted[n], counts[n]
        for n in _evicted(used, step, policy):
            del used[n]
            table.weight.data[n] = first[n]
            _reset_slots(stepping["table"].state.get(table.weight, {}), n)
    kept, waiting = (sorted(own, key=lambda n: KNOWN[n].item()) for own in (used, counted))
    longs = functools.partial(torch.tensor, dtype=torch.int64)
    return {
        "table.ids": KNOWN[kept],
        "table.weight": table.weight.detach()[kept],
        "table.last_used": longs([used[n] for n in kept]),
        "table.counted_ids": KNOWN[waiting],
        "table.counts": longs([counts[n] for n in waiting]),
        "table.last_counted": longs([counted[n] for n in waiting]),
        "table.step": longs(step),
        **model.out.state_dict(prefix="out."),
    }


def _evicted(last_used, step, policy):
    newest_first = sorted(last_used, key=lambda n: (last_used[n], KNOWN[n].item()), reverse=True)
    alive = [n for n in newest_first if step - last_used[n] < policy.get("steps_to_live", 1e9)]
    return set(last_used) - set(alive[: policy.get("max_rows")])


def _reset_slots(state, row):
    for name, slot in state.items():
        if getattr(slot, "ndim", 0):
            dense = slot.to_dense()
            dense[row] = _INITIAL_SLOTS.get(name, 0)
            state[name] = dense.to_sparse(1) if slot.is_sparse else dense
