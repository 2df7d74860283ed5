"""Guessing a step's lookups from its batch."""

import numpy as np
import torch

from torchest.distribute.parameter_server.worker.lookahead import Lookahead


def taught():
    lookahead = Lookahead(10)
    lookahead.learn(np.array([1, 2]), [["a", "b"], torch.tensor([1.0, 2.0]), torch.tensor([1, 2])])
    return lookahead


def batch(*ids):
    return [None, None, torch.tensor(ids)]


def test_only_the_very_ids_that_were_expected_get_the_rows_and_only_once():
    lookahead = taught()
    (lookup,) = lookahead.expect(batch(7, 3, 7))
    assert lookup.ids.tolist() == [3, 7]
    assert lookahead.take(np.array([3, 7, 7])) is None
    assert lookahead.take(np.array([7, 3, 7])) is lookup
    assert lookahead.take(np.array([7, 3, 7])) is None


def test_a_leaf_whose_rows_travelled_in_vain_is_given_up_unless_they_were_dropped():
    lookahead = taught()
    assert lookahead.expect(batch(1))
    lookahead.drop()
    assert lookahead.take(np.array([1])) is None
    assert lookahead.expect(batch(2))
    assert not lookahead.expect(batch(3))


def test_ids_out_of_range_are_left_for_their_own_step_to_refuse():
    assert not taught().expect(batch(3, 10))
    assert not taught().expect(batch(-1))
