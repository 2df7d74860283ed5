"""Models that are built on the meta device."""

import pytest
import torch
from torch import nn

import torchest as te
from torchest.core.logs import warn_once
from torchest.nn.meta_init import Blueprint


def built(make, seed=0):
    def build():
        with torch.device("meta"):
            return make()

    return Blueprint(build, seed)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))
        self.norm, self.last = nn.BatchNorm1d(8), nn.Linear(8, 8).requires_grad_(False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.last.bias, 3)


def test_each_layer_is_reset_and_then_the_modules_around_it(caplog):
    warn_once.cache_clear()
    model = built(Scaled).whole()
    first, second = (layer.self_attn for layer in model.layers)
    assert (model.last.bias.tolist(), model.last.bias.requires_grad) == ([3] * 8, False)
    assert (first.out_proj.bias.tolist(), model.norm.running_var.tolist()) == ([0] * 8, [1] * 8)
    assert 0 < first.in_proj_weight.std() != second.in_proj_weight.std()
    assert not caplog.text


def test_values_depend_on_the_seed_and_not_on_the_order_of_filling():
    backwards = built(Scaled)
    backwards.fill(reversed([*backwards.model.parameters()]))
    expected = built(Scaled).whole().state_dict()
    torch.testing.assert_close(backwards.whole().state_dict(), expected, rtol=0, atol=0)
    assert not torch.equal(built(Scaled, 1).whole().last.weight, expected["last.weight"])


def test_a_tensor_that_nothing_resets_is_refused():
    with pytest.raises(te.ModelFnError, match=r"'0' was built on the meta device"):
        built(lambda: nn.ParameterList([torch.zeros(2)])).whole()


@pytest.mark.parametrize("edit", [nn.init.trunc_normal_, lambda weight: weight.data.mul_(2)])
def test_values_that_a_constructor_sets_are_known_to_be_lost(caplog, edit):
    def make():
        edit((layer := nn.Linear(2, 2)).weight)
        return layer

    warn_once.cache_clear()
    built(make)
    assert f"{__file__}:" in caplog.text
