"""Sketches stand in for gradients, so they must keep sums and distances."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchest.verification.sketch import sketch

shapes = st.tuples(st.integers(1, 900), st.integers(1, 40))


@given(shapes, st.integers(0, 99))
def test_the_distance_of_two_sketches_is_about_that_of_their_tensors(shape, seed):
    one, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    found = (sketch(one) - sketch(other)).norm()
    assert found == pytest.approx(float((one - other).norm()), rel=0.15)


@given(shapes, st.integers(0, 99))
def test_a_sparse_gradient_has_the_sketch_of_its_dense_form(shape, seed):
    torch.manual_seed(seed)
    table = torch.nn.Embedding(*shape, sparse=True)
    table(torch.randint(shape[0], (30,))).square().sum().backward()
    gradient = table.weight.grad
    torch.testing.assert_close(sketch(gradient), sketch(gradient.to_dense()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tensor", [torch.zeros(0, 3), torch.tensor(4), torch.tensor([True])])
def test_any_buffer_has_a_sketch(tensor):
    assert sketch(tensor).norm() == tensor.float().norm()
