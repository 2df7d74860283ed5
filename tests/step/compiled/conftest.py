import functools

import pytest
import torch

from torchest.step.compiled import program
from torchest.step.train_step import TrainStep


@pytest.fixture
def interpreted(monkeypatch):
    """Runs each traced graph as it is, which saves the seconds that generating code takes."""
    monkeypatch.setattr(program, "compile_graph", lambda graph, inputs: graph)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))


@pytest.fixture
def ways(monkeypatch):
    """For each step: "whole", "joint" if the update stayed outside, or "usual"."""
    found, take = [], TrainStep._take_shortcut

    def recording(self, *arguments):
        is_taken = take(self, *arguments)
        found.append("whole" if self._has_updated else "joint" if is_taken else "usual")
        return is_taken

    monkeypatch.setattr(TrainStep, "_take_shortcut", recording)
    return found
