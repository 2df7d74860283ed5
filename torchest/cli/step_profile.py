"""`torchest run --profile`: a trace of a few steps and a checkpoint, and each part's share."""

import collections
import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files
from torchest.core.phases import named_in_trace, watch_phases
from torchest.estimator.hooks import Hook, Run

logger = logging.getLogger(__name__)

WARM_STEPS, TRACED_STEPS = 10, 10
TRACE_FILE = "profile/trace.json"
_PHASES = ("input", "forward", "backward", "reduction", "update", "hooks", "saving")


class StepProfile(Hook):
    """Watches the job as it is. It asks for no checkpoint, since that would add an evaluation."""

    run_on_all_workers = False

    def __init__(self) -> None:
        self._profile: torch.profiler.profile | None = None

    def begin(self, run: Run) -> None:
        self._close()
        self._path = files.join(run.config.model_dir or "", TRACE_FILE)
        left = WARM_STEPS * 2 if run.last_step is None else run.last_step - run.global_step
        self._to_skip, self._steps = min(WARM_STEPS, left // 2), 0
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._trace: dict[str, Any] | None = None
        watch_phases(self._watch)

    def after_step(self, run: Run) -> None:
        if self._profile is not None:
            self._steps += 1
        self._to_skip -= 1

    def end(self, run: Run) -> None:
        if self._profile is not None and self._steps:
            self._finish_steps()
        if self._trace is None:
            logger.warning("The job ended before a step was profiled. Train for more steps.")

    def _close(self) -> None:
        watch_phases(None)
        if self._profile is not None:
            self._profile.stop()
        self._profile = None

    def _watch(self, name: str) -> AbstractContextManager[Any]:
        if self._trace is not None:
            return self._tracing_save() if name == "saving" else contextlib.nullcontext()
        if name == "input" and self._steps >= TRACED_STEPS:
            self._finish_steps()
        elif name == "input" and self._to_skip <= 0 and self._profile is None:
            self._start()
        return self._timing(name) if self._profile is not None else contextlib.nullcontext()

    def _start(self) -> None:
        self._profile = torch.profiler.profile(acc_events=True)
        self._profile.start()
        self._began = _now()

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        began, inner = _now(), sum(self._seconds.values())
        with named_in_trace(name):
            yield
            self._seconds[name] += _now() - began - (sum(self._seconds.values()) - inner)

    def _finish_steps(self) -> None:
        total, is_complete = _now() - self._began, "saving" in self._seconds
        self._write()
        seconds = dict.fromkeys(_PHASES, 0.0) | self._seconds
        seconds["other"] = total - sum(seconds.values())
        rows = [
            f"  {name:16}{1000 * own / self._steps:10.3f} ms{own / total:8.1%}"
            for name, own in seconds.items()
        ]
        title = f"The mean of {self._steps} steps, which are traced in {self._path}:"
        logger.info("%s", "\n".join([title, *rows]))
        if is_complete:
            watch_phases(None)

    @contextlib.contextmanager
    def _tracing_save(self) -> Iterator[None]:
        watch_phases(None)
        self._start()
        with named_in_trace("saving"):
            yield
        seconds = _now() - self._began
        self._write()
        logger.info("Saving held training up for %.1f ms. It is in the trace too.", 1000 * seconds)

    def _write(self) -> None:
        """Stops the profiler, and adds what it has seen to the trace."""
        profile, self._profile = self._profile, None
        assert profile is not None
        profile.stop()
        with naming_write_errors(self._path), tempfile.TemporaryDirectory() as scratch:
            profile.export_chrome_trace(str(local := Path(scratch, "trace.json")))
            trace = json.loads(local.read_bytes())
            trace["traceEvents"] += self._trace["traceEvents"] if self._trace else []
            files.publish(self._path, json.dumps(trace).encode())
        self._trace = trace


def _now() -> float:
    """The time, once a GPU has done its work. Otherwise that would count for a later phase."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
