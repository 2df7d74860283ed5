"""Changes in training that a checkpoint cannot bring back draw a warning, and others do not."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.distribute.parameter_server.test_optimizer_config import Counting, Forgetful
from tests.support import toy
from torchest.core.logs import warn_once


class Remembering(Forgetful):
    def state_dict(self):
        return {**super().state_dict(), "count": self.count}


class Transposing(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["bases"] = [torch.ones(2, 3).t()]


def new_head(run):
    run.model[3] = nn.Linear(16, 3)


def reset_head(run):
    run.model[3].reset_parameters()


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        (torch.optim.Adam, new_head, "replaced '3.weight'"),
        (torch.optim.Adam, lambda run: prune.identity(run.model[3], "bias"), "'3.bias_orig'"),
        (torch.optim.Adam, lambda run: run.model.register_buffer("mean", toy.X), "'mean'"),
        (Forgetful, reset_head, "attribute 'count' of the optimizer"),
        (Transposing, reset_head, "keeps its 'bases' in a memory layout"),
        (Remembering, reset_head, None),
        (Counting, reset_head, None),
    ],
)
def test_it_warns_once(tmp_path, caplog, kind, edit, message):
    warn_once.cache_clear()
    job = toy.estimator(tmp_path, optimizer=lambda model: kind(model.parameters()))
    job.train(toy.batches, [toy.At(4, edit)], epochs=2)
    assert [message in said for said in caplog.messages] == [True] * bool(message)
