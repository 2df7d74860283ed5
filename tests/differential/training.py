"""Losses, optimizers, schedules and hooks for generated jobs."""

import torch
import torch.nn.functional as F
from torch import optim
from torch.optim import lr_scheduler as schedules

import torchest as te


def _masked(c):
    return c.y.masked_fill(c.number % 3 == 1, -100)


def _class_weights(logits):
    return logits.new_tensor([0.2, 1.0, 3.0])


def _row_weighted(logits, c, model, gather):
    weights = (c.number % 4).to(logits.dtype)  # some rows have none
    losses = F.cross_entropy(logits, c.y, reduction="none")
    return (losses * weights).sum() / weights.sum(), {"loss_weight": weights.sum()}


def _penalized(logits, c, model, gather):
    (slope,) = torch.autograd.grad(logits[:, 0].sum(), c.x, create_graph=True)
    return F.cross_entropy(logits, c.y) + 0.1 * slope.square().sum(1).mean(), {}


def _contrastive(logits, c, model, gather):
    return torch.logsumexp(logits @ gather(logits.tanh()).T, 1).mean(), {}


# Each takes the logits, the columns, the model and an all_gather. It gives the loss, and what else
# the EstimatorSpec is told.
LOSSES = {
    "cross_entropy": lambda z, c, *_: (F.cross_entropy(z, c.y, label_smoothing=0.1), {}),
    "regularized": lambda z, c, model, _: (
        F.mse_loss(z, c.x[:, :3]) + 0.01 * model.head.weight.square().sum(),
        {},
    ),
    "sum": lambda z, c, *_: (F.cross_entropy(z, c.y, reduction="sum"), {"loss_reduction": "sum"}),
    "ignored_labels": lambda z, c, *_: (
        F.cross_entropy(z, _masked(c)),
        {"loss_weight": (_masked(c) != -100).sum()},
    ),
    "class_weights": lambda z, c, *_: (
        F.cross_entropy(z, c.y, _class_weights(z)),
        {"loss_weight": _class_weights(z)[c.y].sum()},
    ),
    "row_weights": _row_weighted,
    "gradient_penalty": _penalized,
    "contrastive": _contrastive,
    "undeclared_sum": lambda z, c, *_: (F.cross_entropy(z, c.y, reduction="sum"), {}),
    "undeclared_ignored": lambda z, c, *_: (F.cross_entropy(z, _masked(c)), {}),
    "undeclared_weights": lambda z, c, *_: (F.cross_entropy(z, c.y, _class_weights(z)), {}),
}


class Averaging(optim.SGD):
    """Like a schedule-free optimizer, it has other weights to evaluate with, and a text key."""

    def step(self):
        super().step()
        self.state["count"] = count = self.state.get("count", 0) + 1
        for parameter in (p for group in self.param_groups for p in group["params"]):
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            mean.lerp_(parameter.detach(), 1 / count)

    def _swap(self, evaluates):
        group = self.param_groups[0]
        if group.get("evaluates", False) != evaluates:
            group["evaluates"] = evaluates
            for parameter, state in self.state.items():
                if isinstance(parameter, torch.Tensor):
                    mean, state["mean"] = state["mean"], parameter.detach().clone()
                    parameter.detach().copy_(mean)

    def train(self):
        self._swap(False)

    def eval(self):
        self._swap(True)


def _grouped(parameters):
    groups = [[p for p in parameters if (p.ndim > 1) == decays] for decays in (True, False)]
    decayed = [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0, "lr": 0.02}]
    return optim.AdamW(decayed, 0.01, eps=_EPS, weight_decay=0.1)


_EPS = 1e-3  # a tiny one would blow the rounding of a gradient of 0 up to a whole step
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.03),
    "nesterov": lambda p: optim.SGD(p, 0.02, 0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.01, eps=_EPS),
    "amsgrad": lambda p: optim.Adam(p, 0.01, eps=_EPS, weight_decay=0.01, amsgrad=True),
    "adamw_groups": _grouped,
    "adagrad": lambda p: optim.Adagrad(p, 0.03, lr_decay=0.1, eps=_EPS),
    "rmsprop": lambda p: optim.RMSprop(p, 0.002, eps=_EPS, momentum=0.5, centered=True),
    "adadelta": lambda p: optim.Adadelta(p, eps=_EPS),
    "nadam": lambda p: optim.NAdam(p, 0.01, eps=_EPS),
    "radam": lambda p: optim.RAdam(p, 0.01, eps=_EPS),
    "asgd": lambda p: optim.ASGD(p, 0.03, t0=2),
    "averaging": lambda p: Averaging(p, 0.03),
}
SPARSE_OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "adagrad": lambda p: optim.Adagrad(p, 0.05, eps=_EPS),
    "sparse_adam": lambda p: optim.SparseAdam(p, 0.02, eps=_EPS),
}


def _warm_then_cosine(optimizer, steps):
    parts = [schedules.LinearLR(optimizer, 0.2, 1, 2), schedules.CosineAnnealingLR(optimizer, 9)]
    return schedules.SequentialLR(optimizer, parts, [2])


# Each takes an optimizer and the number of steps, and is stepped by step or by epoch.
SCHEDULES = {
    "none": (lambda o, steps: None, "step"),
    "step": (lambda o, steps: schedules.StepLR(o, 2, 0.7), "step"),
    "cosine": (lambda o, steps: schedules.CosineAnnealingLR(o, steps), "step"),
    "lambda": (lambda o, steps: schedules.LambdaLR(o, lambda n: 1 - n / (steps + 1)), "step"),
    "one_cycle": (lambda o, n: schedules.OneCycleLR(o, 0.03, n + 5, cycle_momentum=False), "step"),
    "restarts": (lambda o, steps: schedules.CosineAnnealingWarmRestarts(o, 2, 2), "step"),
    "sequential": (_warm_then_cosine, "step"),
    "by_epoch": (lambda o, steps: schedules.ExponentialLR(o, 0.5), "epoch"),
    "plateau": (lambda o, n: schedules.ReduceLROnPlateau(o, patience=0, threshold=0.1), "epoch"),
}


class Thaw(te.Hook):
    """Unfreezes `late`, and gives it to the optimizer if that does not have it."""

    def after_step(self, run):
        if run.global_step == 2:
            late, optimizer = run.model.late.requires_grad_(True), run.optimizers["dense"]
            if all(p is not late.bias for group in optimizer.param_groups for p in group["params"]):
                optimizer.add_param_group({"params": list(late.parameters())})


class Freeze(te.Hook):
    def before_step(self, run):
        if run.global_step == 2:
            run.model.layers.requires_grad_(False).eval()


class Clamp(te.Hook):
    def after_step(self, run):
        run.model.head.weight.detach().clamp_(-0.4, 0.4)


class ScaleGradients(te.Hook):
    def before_update(self, run):
        if (gradient := run.model.head.weight.grad) is not None:
            gradient /= 1 + gradient.norm()


class SlowDown(te.Hook):
    def after_step(self, run):
        if run.global_step == 1:
            run.optimizers["dense"].param_groups[0]["lr"] *= 0.5


class Lookahead(te.Hook):
    slow = None

    def after_step(self, run):
        fast = run.model.stem.weight.detach()
        self.slow = fast.clone() if self.slow is None else self.slow.lerp(fast, 0.5)
        fast.copy_(self.slow)

    def state_dict(self):
        return {"slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state["slow"]


HOOKS = {hook.__name__: hook for hook in (Thaw, Freeze, Clamp, ScaleGradients, SlowDown, Lookahead)}
