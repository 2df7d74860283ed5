"""The older ways in, from `tf.contrib.learn`. New code should use `te.train_and_evaluate`."""

from torchest.learn import learn_runner
from torchest.learn.actions import evaluate, infer, run_feeds, run_feeds_iter, run_n, train
from torchest.learn.experiment import Experiment
from torchest.learn.monitors import (
    BaseMonitor,
    EveryN,
    ValidationMonitor,
    replace_monitors_with_hooks,
)
from torchest.summary.writer import clear_writers as clear_summary_writers
from torchest.summary.writer import get_writer as get_summary_writer

__all__ = [
    "BaseMonitor",
    "EveryN",
    "Experiment",
    "ValidationMonitor",
    "clear_summary_writers",
    "evaluate",
    "get_summary_writer",
    "infer",
    "learn_runner",
    "replace_monitors_with_hooks",
    "run_feeds",
    "run_feeds_iter",
    "run_n",
    "train",
]
