"""Entries as TensorBoard's event files."""

import json
import os
from collections.abc import Sequence

from torchest.core import files
from torchest.summary.entries import TRAIN, LogEntry
from torchest.summary.event_values import event_value
from torchest.summary.tracker import Ending, TrackedRun, Tracker
from torchest.summary.writer import clear_writers, get_writer


class TensorBoardTracker(Tracker):
    """Writes event files into `logdir`, laid out as those that `model_dir` always gets."""

    def __init__(self, logdir: files.PathLike) -> None:
        self.logdir = os.fspath(logdir)

    def begin(self, run: TrackedRun) -> None:
        if run.trains:
            text = f"```\n{json.dumps(run.params, indent=1)}\n```"
            get_writer(self.logdir).add_values(0, [event_value("params", text)])

    def write(self, entries: Sequence[LogEntry]) -> None:
        for entry in entries:
            is_training = entry.source == TRAIN
            writer = get_writer(
                self.logdir if is_training else files.join(self.logdir, entry.source)
            )
            if entry.is_start:
                writer.mark_restart(entry.step + 1)
            values = [event_value(tag, value) for tag, value in entry.values.items()]
            writer.add_values(entry.step, values, entry.time)
            if not is_training:  # early stopping may be waiting to read it
                writer.flush()

    def end(self, ending: Ending) -> None:
        clear_writers()
