"""Guessing a step's lookups from its batch."""

import numpy as np
import pytest
import torch

from torchest.distribute.parameter_server.worker.lookahead import Lookahead, Lookup


def taught():
    lookahead = Lookahead(lambda ids: Lookup.within(10, ids))
    lookahead.begin_step([["a", "b"], torch.tensor([1.0, 2.0]), torch.tensor([1, 2])], {})
    lookahead.learn(np.array([1, 2]))
    return lookahead


def batch(*ids):
    return [None, None, torch.tensor(ids)]


def begin(lookahead, leaves):
    """Starts a step, and returns the distinct ids of each lookup that is expected in it."""
    lookahead.begin_step(leaves, expected := lookahead.expect(leaves))
    return [lookup.ids.tolist() for lookup in expected.values()]


def test_only_the_very_ids_that_were_expected_get_the_rows_and_only_once():
    lookahead = taught()
    assert begin(lookahead, batch(7, 3, 7)) == [[3, 7]]
    assert lookahead.take(np.array([3, 7, 7])) is None
    assert lookahead.take(np.array([7, 3, 7], np.int32)).ids.tolist() == [3, 7]
    assert lookahead.take(np.array([7, 3, 7])) is None


def test_a_leaf_whose_rows_travelled_in_vain_is_given_up_unless_they_were_dropped():
    lookahead = taught()
    assert lookahead.expect(batch(1))
    lookahead.begin_step(batch(1), {})
    assert lookahead.take(np.array([1])) is None
    assert begin(lookahead, batch(2))
    lookahead.begin_step(batch(3), {})
    lookahead.learn(np.array([3]))
    assert not lookahead.expect(batch(3))


def test_ids_out_of_range_are_left_for_their_own_step_to_refuse():
    assert not taught().expect(batch(3, 10))
    assert not taught().expect(batch(-1))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 2)])
def test_a_column_of_a_leaf_is_found_even_if_another_looked_like_it_at_first(shape):
    lookahead, alike = (
        Lookahead(lambda ids: Lookup.within(20, ids)),
        torch.zeros(shape, dtype=torch.int64),
    )
    distinct = torch.arange(alike.numel()).view(shape)
    found = []
    for ids in (alike, distinct, distinct, distinct):
        begin(lookahead, [ids])
        given = ids[:, 2].numpy().ravel()
        found.append(lookahead.take(given) is not None)
        if not found[-1]:
            lookahead.learn(given)
    assert found == [False, False, True, True]
    assert not lookahead.expect([distinct[:, :2]])
