"""Entries as lines of JSON."""

import base64
import json
import math
import os
import time
from collections.abc import Sequence
from typing import Any

from torchest.core import files
from torchest.summary.entries import Histogram, Image, LogEntry
from torchest.summary.tracker import Ending, TrackedRun, Tracker

FORMAT_VERSION = 1


class JsonLinesTracker(Tracker):
    """Appends a line for each entry to `chief.jsonl`, or to `evaluator.jsonl` outside training.

    Args:
        folder: Where those files are. By default, in `<model_dir>/jsonl`. An object store cannot
            append, so there each write is a new file, with the time in its name.
    """

    def __init__(self, folder: files.PathLike | None = None) -> None:
        self.folder = None if folder is None else os.fspath(folder)

    def begin(self, run: TrackedRun) -> None:
        folder = self.folder or files.join(run.model_dir, "jsonl")
        self._stem = files.join(folder, "chief" if run.trains else "evaluator")
        files.make_folder(folder)
        self._append([{"event": "begin", "version": FORMAT_VERSION, **vars(run)}])

    def write(self, entries: Sequence[LogEntry]) -> None:
        self._append([_line(entry) for entry in entries])

    def end(self, ending: Ending) -> None:
        self._append([{"event": "end", "ending": ending}])

    def _append(self, lines: list[dict[str, Any]]) -> None:
        data = "".join(json.dumps(_strict(line)) + "\n" for line in lines).encode()
        if not files.is_local(self._stem):
            files.publish(f"{self._stem}-{time.time_ns()}.jsonl", data)
            return
        with open(files.locate(f"{self._stem}.jsonl")[1], "a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):  # a kill or a full disk has left half a line
                file.seek(0)
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            file.write(data)


def _line(entry: LogEntry) -> dict[str, Any]:
    if entry.is_start:
        return {"event": "start", "step": entry.step, "time": entry.time}
    fields = {"source": entry.source, "step": entry.step, "time": entry.time}
    return {"event": "values", **fields, "values": dict(entry.values)}


def _strict(value: Any) -> Any:
    """`value` in JSON's types, which have no NaN, infinity or bytes."""
    if isinstance(value, Histogram | Image):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
