"""Users' own optimizers on servers: they train as in one process, or torchest says why not."""

import functools
import types

import pytest
import torch

import torchest as te
from tests.support import toy
from torchest.core.logs import warn_once
from torchest.distribute import ParameterServerStrategy
from torchest.distribute.parameter_server.placement import place


@pytest.fixture(autouse=True)
def _no_earlier_warnings():
    warn_once.cache_clear()


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def clamp(optimizer, *_, bound=0.1):
    for weight in weights_of(optimizer):
        weight.data.clamp_(-bound, bound)


class Clamping(torch.optim.SGD):
    """Its argument is an attribute, and not among its defaults."""

    def __init__(self, params, lr=0.1, bound=9.0):
        super().__init__(params, lr)
        self.bound = bound

    def step(self):
        super().step()
        clamp(self, bound=self.bound)


class Renaming(torch.optim.SGD):
    def __init__(self, params, lr=0.1, extra=None):
        super().__init__(params, lr)
        self.kept = extra


class Counting(torch.optim.Optimizer):
    """It counts its steps in its groups, under a key that it starts with and one that it adds."""

    def __init__(self, params, lr=0.3):
        super().__init__(params, {"lr": lr, "k": 0})

    def step(self):
        for group in self.param_groups:
            group["k"], group["step"] = group["k"] + 1, group.get("step", 0) + 1
            for weight in group["params"]:
                weight.data.sub_(weight.grad, alpha=2 * group["lr"] / (group["k"] + group["step"]))


class CountingInState(torch.optim.SGD):
    """As MADGRAD does, it keeps one tensor for all its parameters."""

    def step(self):
        count = self.state.setdefault("k", torch.zeros(1)).add_(1)
        for weight in weights_of(self):
            weight.grad.div_(count)
        super().step()


class Assigning(torch.optim.SGD):
    """It gives each parameter new memory, and every third step is longer."""

    def step(self):
        for group in self.param_groups:
            group["phase"] = (group.get("phase", 0) + 1) % 3
            for weight in group["params"]:
                weight.data = weight.data - weight.grad * (0.1 if group["phase"] else 0.3)


class SelfContained(torch.optim.SGD):
    """Its constructor makes all that it has: a derived attribute, a function and a hook."""

    limit = None

    def __init__(self, params, decay=0.99, squash=torch.tanh, *args):
        super().__init__(params, 0.1)
        self.decay, self.squash, self.args, self.own = 1 - decay, squash, args, lambda: None
        self.register_step_post_hook(clamp)


class Forgetful(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.count = 0

    def step(self):
        self.count += 1
        super().step()


class Clipping(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(weights_of(self), 1.0)
        super().step()


class Noisy(torch.optim.SGD):
    def step(self):
        for weight in weights_of(self):
            weight.data.add_(torch.randn_like(weight))


def decaying(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)


def hooked(params, when):
    optimizer = torch.optim.SGD(params)
    getattr(optimizer, f"register_step_{when}_hook")(clamp)
    return optimizer


def replaced(params, scheduled=False):
    optimizer = torch.optim.SGD(params)
    optimizer.step = types.MethodType(clamp, optimizer)
    if scheduled:
        decaying(optimizer)
    return optimizer


def limited(params):
    optimizer = SelfContained(params)
    optimizer.limit = 0.5
    return optimizer


def preloaded(params):
    optimizer = torch.optim.Adagrad(params)
    optimizer.state[weights_of(optimizer)[-1]]["sum"].fill_(5)
    return optimizer


def placed(build, servers=2):
    model = toy.net()
    return place(model, {"own": build(model.parameters())}, servers)


@pytest.mark.processes
@pytest.mark.parametrize(
    "kind", [functools.partial(Clamping, bound=0.1), Counting, CountingInState, Assigning]
)
def test_it_trains_and_resumes_as_by_hand_also_between_strategies(tmp_path, kind):
    given = {"optimizer": lambda model: kind(model.parameters()), "lr_scheduler": decaying}
    for strategy in (ParameterServerStrategy(1, 2), None, ParameterServerStrategy(1, 2)):
        estimator = toy.estimator(tmp_path, train_distribute=strategy, **given).train(toy.batches)

    model = estimator.load_model(tmp_path / "model.ckpt-0")
    scheduler = decaying(optimizer := kind(model.parameters()))
    for features, labels in toy.plain_batches() * 3:
        optimizer.zero_grad()
        toy.model_fn(features, labels, te.ModeKeys.TRAIN, model).loss.backward()
        optimizer.step()
        scheduler.step()
    toy.assert_close(toy.weights(estimator), model.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (functools.partial(hooked, when="pre"), "has a step hook"),
        (functools.partial(hooked, when="post"), "has a step hook"),
        (replaced, "replaced step"),
        (functools.partial(replaced, scheduled=True), "replaced step"),
        (limited, "'limit' would be None, not 0.5"),
        (functools.partial(SelfContained, squash=torch.sign), "'squash' would be"),
        (functools.partial(Renaming, extra={"a": 1}), "'kept' would be None"),
        (functools.partial(Renaming, extra=0.5), "'kept' would be None, not 0.5"),
        (functools.partial(Renaming, extra=clamp), "'kept' would be None, not <function clamp"),
    ],
)
def test_what_a_server_would_drop_is_refused(build, message):
    with pytest.raises(te.ConfigError, match=message):
        placed(build)


@pytest.mark.parametrize(
    ("build", "servers", "message"),
    [
        (preloaded, 1, "factory gives the optimizer 'own' (Adagrad) a state"),
        (Forgetful, 1, "attribute 'count' of the optimizer"),
        (Clipping, 2, "computes something over all its parameters"),
        (Clipping, 1, None),
        (Noisy, 2, None),
        (SelfContained, 2, None),
        (torch.optim.Adagrad, 2, None),
        (lambda params: decaying(torch.optim.AdamW(params)).optimizer, 2, None),
    ],
)
def test_only_a_difference_from_one_process_draws_a_warning(caplog, build, servers, message):
    placed(build, servers)
    assert [message in said for said in caplog.messages] == [True] * bool(message)


def test_a_norm_over_a_table_draws_a_warning_and_a_lazy_layer_is_refused(caplog):
    class Normalizing(torch.optim.SGD):
        def step(self):
            for weight in weights_of(self):
                weight.grad = weight.grad / weight.grad.to_dense().norm()
            super().step()

    table = torch.nn.Embedding(5, 2, sparse=True)
    place(table, {"own": Normalizing(table.parameters())}, 2)
    assert "or a whole table" in caplog.text
    with pytest.raises(te.ConfigError, match="weight belongs to a lazy layer"):
        place(torch.nn.LazyLinear(2), {}, 1)


def on_servers(folder, hook, **settings):
    strategy = ParameterServerStrategy(1, 1)
    return toy.estimator(folder, train_distribute=strategy, **settings).train(toy.batches, [hook])


@pytest.mark.processes
def test_a_step_hook_that_comes_later_is_refused_too(tmp_path):
    def add(run):
        for optimizer in run.optimizers.values():
            optimizer.register_step_post_hook(clamp)

    with pytest.raises(te.ConfigError, match="has a step hook"):
        on_servers(tmp_path, toy.At(2, add))


@pytest.mark.processes
@pytest.mark.parametrize("saves", [None, 1], ids=["before a step", "before a checkpoint"])
def test_an_edit_through_data_is_refused(tmp_path, saves):
    edit = toy.At(1, lambda run: run.model[0].weight.data.clamp_(-0.1, 0.1))
    with pytest.raises(te.ModelFnError, match="changed a parameter in place"):
        on_servers(tmp_path, edit, save_checkpoints_steps=saves)


USES_OF_STATE = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "items": lambda optimizer: list(optimizer.state.items()),
    "replace": lambda optimizer: setattr(optimizer, "state", {}),
    "none": lambda optimizer: optimizer.zero_grad(),
}


@pytest.mark.processes
@pytest.mark.parametrize("use", USES_OF_STATE)
def test_a_hook_that_uses_the_state_is_warned(tmp_path, capfd, caplog, use):
    on_servers(tmp_path, toy.At(2, lambda run: USES_OF_STATE[use](*run.optimizers.values())))
    is_warned = "A hook uses an optimizer's state" in capfd.readouterr().err + caplog.text
    assert is_warned == (use != "none")
