import logging

import pytest

from tests.support import toy
from torchest.estimator.train.input_wait import InputWait


class Steps:
    def __init__(self):
        self.now = self.waited = 0.0
        self.wait = InputWait(lambda: self.waited, lambda: self.now)

    def take(self, count, share):
        for _ in range(count):
            self.now, self.waited = self.now + 1, self.waited + share
            self.wait.end_step()


def test_the_share_is_of_the_steps_since_the_last_summary_without_the_pauses():
    steps = Steps()
    steps.take(4, 0.5)
    assert steps.wait.take_share() == 0.5
    steps.take(1, 0.1)
    steps.now += 1000
    steps.wait.resume()
    steps.take(1, 0.3)
    assert steps.wait.take_share() == pytest.approx(0.2)


def test_advice_comes_once_and_only_if_the_share_stays_high(caplog):
    steps = Steps()
    with caplog.at_level(logging.INFO, "torchest"):
        for share in (1, 1, 0.3, 1, 1, 0.3):
            steps.take(5, share)
        assert not caplog.messages
        steps.take(100, 0.4)
    (advice,) = caplog.messages
    assert "40% of each step waiting for input" in advice


def test_training_writes_the_share_with_its_summaries(tmp_path):
    toy.estimator(tmp_path, save_summary_steps=2).train(toy.batches, steps=4)
    shares = dict(toy.curves(tmp_path)["input_wait"])
    assert list(shares) == [1, 3]
    assert all(0 < share < 1 for share in shares.values())
