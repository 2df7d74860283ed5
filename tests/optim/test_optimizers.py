import copy
import json
from pathlib import Path

import pytest
import torch

from torchest.optim import Ftrl

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/optimizers.json").read_text())


def cases(name):
    found = [case for case in REFERENCE["cases"] if name in case["optimizer"]]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["id"])


def gradients(kind):
    for given in REFERENCE["gradients"][kind]:
        if kind == "dense":
            yield torch.tensor(given)
        else:
            yield torch.sparse_coo_tensor(
                [given["indices"]], given["values"], (4, 2), check_invariants=True
            )


def first_weight():
    return torch.nn.Parameter(torch.tensor(REFERENCE["initial_weights"]))


def check_against_tensorflow(make, case, weight):
    options = {"lr" if name == "learning_rate" else name: v for name, v in case["kwargs"].items()}
    if "error" in case:
        with pytest.raises(ValueError, match=next(iter(options))):
            make([weight], **options)
        return
    optimizer = make([weight], **options)
    steps = zip(gradients(case["gradients"]), case["expect"]["weights"], strict=True)
    for weight.grad, expected in steps:
        optimizer.step()
        torch.testing.assert_close(weight.data, torch.tensor(expected), atol=1e-6, rtol=1e-5)
    for name, expected in case["expect"]["final_slots"].items():
        slot = optimizer.state[weight]["accumulator" if name == "accum" else name]
        torch.testing.assert_close(slot, torch.tensor(expected), atol=1e-5, rtol=1e-5)


@cases("Ftrl")
def test_ftrl_takes_tensorflows_steps(case):
    check_against_tensorflow(Ftrl, case, first_weight())


def test_row_shards_rebuilt_from_the_defaults_take_the_same_steps():
    whole = first_weight()
    optimizer = Ftrl([whole], 0.2, -0.7, l1_regularization_strength=0.1, beta=0.5)
    shards = [torch.nn.Parameter(part.clone()) for part in whole.data.split(2)]
    sharded = Ftrl([{"params": shards}], **optimizer.defaults)
    for whole.grad in gradients("sparse"):
        for number, shard in enumerate(shards):
            shard.grad = whole.grad.narrow_copy(0, 2 * number, 2)
        optimizer.step()
        sharded.step()
    torch.testing.assert_close(torch.cat(shards), whole.data)


def test_a_restored_optimizer_goes_on_with_the_same_bits():
    weight, resumed = first_weight(), first_weight()
    optimizer, restored = Ftrl([weight], 0.2), Ftrl([resumed])
    first, second, *_ = gradients("dense")
    weight.grad = first
    optimizer.step()
    resumed.data.copy_(weight.data)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    weight.grad = resumed.grad = second
    optimizer.step()
    restored.step()
    assert torch.equal(weight, resumed)


def test_a_warm_up_that_starts_at_rate_zero_changes_nothing_yet():
    weight = first_weight()
    weight.grad = next(gradients("dense"))
    Ftrl([weight], lr=0).step()
    assert torch.equal(weight, first_weight())
