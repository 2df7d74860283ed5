"""Each private call of torch, and the public fallback that stands in for it."""

import pytest
import torch
from torch import nn

from tests.support import toy
from torchest.core import torch_internals
from torchest.optim.adagrad import Adagrad


@pytest.fixture(params=["private", "public"])
def internals(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(torch_internals, "probe", lambda owner, name: None)
    return torch_internals


def test_this_torch_has_every_private_call(tmp_path, monkeypatch):
    missing, probe = [], torch_internals.probe

    def recording(owner, name):
        if (found := probe(owner, name)) is None:
            missing.append(name)
        return found

    monkeypatch.setattr(torch_internals, "probe", recording)
    for number, optimizer in enumerate([torch.optim.Adam, torch.optim.AdamW, Adagrad]):
        toy.estimator(
            tmp_path / str(number),
            optimizer=lambda model, optimizer=optimizer: optimizer(model.parameters()),
            clip_grad_norm=0.1,
        ).train(toy.batches)
    assert missing == []


def test_foreach_takes_lists_numbers_and_keywords(internals):
    tensors = [torch.ones(2), torch.full((3,), 2.0)]
    internals.foreach("mul_", tensors, 3)
    internals.foreach("addcmul_", tensors, [torch.ones(2), torch.ones(3)], tensors, value=-0.5)
    assert [tensor.tolist() for tensor in tensors] == [[1.5] * 2, [3.0] * 3]


def test_sparse_parts_rebuild_the_tensor(internals):
    tensor = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0], (3,), check_invariants=True)
    indices, values = internals.sparse_parts(tensor)
    assert torch.zeros(3).index_add(0, indices[0], values).tolist() == [2, 0, 5]


def test_only_an_edited_tensor_gets_a_new_mark(internals):
    tensors = [nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2))]
    before = internals.edit_marks(tensors)
    with torch.no_grad():
        tensors[1].add_(1)
    after = internals.edit_marks(tensors)
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False]


def test_a_false_condition_raises(internals):
    internals.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="out of range"):
        internals.assert_on_device(torch.tensor(False), "out of range")


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, Adagrad])
def test_a_job_learns_the_same_without_any_private_call(tmp_path, monkeypatch, optimizer):
    def trained(name):
        estimator = toy.estimator(
            tmp_path / name,
            optimizer=lambda model: optimizer(model.parameters(), lr=0.01),
            clip_grad_norm=0.5,
            micro_batch_size=2,
        )
        return toy.weights(estimator.train(toy.batches).train(toy.batches))

    private = trained("private")
    monkeypatch.setattr(torch_internals, "probe", lambda owner, name: None)
    toy.assert_close(trained("public"), private)
