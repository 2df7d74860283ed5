"""`TrainState` and `TrainStep` on their own: no Estimator, no strategy."""

import copy

import pytest
import torch
import torch.nn.functional as F

import torchest as te
from tests.support import toy
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.retention import Retention
from torchest.checkpoint.saver import Saver
from torchest.cluster.collectives.group import Group
from torchest.estimator.factories import ModelFactories
from torchest.state.call_state import CallState, TrainLimits
from torchest.state.hook_state import HookState
from torchest.step.local_batch import LocalBatch
from torchest.step.micro_batches import MicroBatcher
from torchest.step.reducer import Reducer, StepFlags
from torchest.step.split_checks import SplitChecks
from torchest.step.step_options import StepOptions
from torchest.step.train_step import TrainStep

BATCHES, ALONE = toy.plain_batches(), Group()


def frozen_body():
    model = toy.net()
    model[0].requires_grad_(False)
    return model


def head_adam(model):
    return torch.optim.Adam(model[3].parameters(), lr=0.05)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


class Unfreeze:
    """Adds the body to the optimizer before the third step."""

    def __init__(self):
        self.seen = []

    def __call__(self, model, optimizer):
        self.seen.append(len(self.seen))
        if len(self.seen) == 3:
            optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Trainer:
    def __init__(self, micro_batch_size=None):
        factories = ModelFactories(toy.model_fn, frozen_body, head_adam, halving, "step", {})
        config, self.hook = te.RunConfig(), Unfreeze()
        module = factories.wrap(factories.build_model(config, 0), config, torch.device("cpu"))
        call = CallState("id", 0, {}, 0.0, TrainLimits())
        self.state = factories.build_state(module, config, call, None, None)
        self.state.hooks = HookState([self.hook], [self.hook])
        batcher = MicroBatcher(micro_batch_size, SplitChecks(module.model, ALONE, set(), True))
        self.step = TrainStep(self.state, module, StepOptions(True), batcher, Reducer())

    def train_to(self, last_step):
        for batch in BATCHES[self.state.step : last_step]:
            self.hook(self.state.model, self.state.optimizers["optimizer"])
            totals = self.step.backward(LocalBatch(0, batch, len(batch[1]), len(batch[1])))
            self.step.reduce(totals, StepFlags())
            self.step.update(self.step.normalize(totals))
        return copy.deepcopy(self.state.tensors())


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_steps_match_a_hand_written_loop(micro_batch_size):
    torch.manual_seed(0)
    model, hook = frozen_body(), Unfreeze()
    scheduler = halving(optimizer := head_adam(model))
    for features, labels in BATCHES:
        hook(model, optimizer)
        optimizer.zero_grad()
        F.cross_entropy(model(features["x"]), labels).backward()
        optimizer.step()
        scheduler.step()
    trainer = Trainer(micro_batch_size)
    trainer.train_to(5)
    toy.assert_close(trainer.state.model.state_dict(), model.state_dict(), atol=1e-5)


@pytest.mark.parametrize("step", range(5))
def test_a_state_goes_back_to_any_step_from_memory_as_often_as_it_likes(step):
    trainer = Trainer()
    then = trainer.train_to(step)
    saved = copy.deepcopy(trainer.state.state_dict(ALONE))
    last = trainer.train_to(5)
    for _ in range(2):
        trainer.state.load_state_dict(saved, ALONE)
        assert trainer.state.model[0].weight.requires_grad == (step >= 3)
        toy.assert_same_bits(trainer.state.tensors(), then)
        toy.assert_same_bits(trainer.train_to(5), last)


@pytest.mark.parametrize("by_way_of", ["memory", "disk"])
@pytest.mark.parametrize("step", [0, 2, 4])
def test_a_new_state_takes_over_from_another(tmp_path, step, by_way_of):
    first, second = Trainer(), Trainer()
    first.train_to(step)
    saved = first.state.state_dict(ALONE)
    if by_way_of == "disk":
        saver = Saver(str(tmp_path), Retention(1, None, None), 0.0)
        saver.save(saved)
        saver.wait()
        saver.close()
        saved = Checkpoint(te.latest_checkpoint(tmp_path))
    second.state.load_state_dict(saved, ALONE)
    assert (second.state.step, second.state.call) == (step, first.state.call)
    toy.assert_same_bits(second.train_to(5), first.train_to(5))
