"""Entries in an MLflow run."""

import contextlib
import fcntl
import hashlib
import io
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import PIL.Image

from torchest.core import files
from torchest.core.errors import import_extra, require_extra
from torchest.summary.entries import Histogram, Image, LogEntry
from torchest.summary.tracker import Ending, TrackedRun, Tracker

_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_SQLITE = "sqlite:///"
_LONGEST_KEY = 240  # MLflow takes 250 characters, and a changed parameter gets a suffix


class MLflowTracker(Tracker):
    """Reports to one MLflow run, which the chief and an evaluator share and a restart resumes.

    Args:
        experiment: The experiment's name. It is created if it is missing.
        tracking_uri: The server or the database. By default it is MLflow's own choice, which
            follows `MLFLOW_TRACKING_URI`.
        run_name: By default, the name of `model_dir`.
        tags: Tags for a new run.
    """

    def __init__(
        self,
        experiment: str = "Default",
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        require_extra("mlflow", "mlflow")
        self.experiment, self.tracking_uri = experiment, tracking_uri
        self.run_name, self.tags = run_name, dict(tags or {})

    def begin(self, run: TrackedRun) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        with _opening_alone(self.tracking_uri or self._mlflow.get_tracking_uri()):
            self._client = self._mlflow.MlflowClient(self.tracking_uri)
        self._trains = run.trains
        self._id = self._run_id(run)
        if run.trains:
            self._client.update_run(self._id, "RUNNING")
            self._log_params(run.params)

    def write(self, entries: Sequence[LogEntry]) -> None:
        metrics, others = [], []
        for entry in entries:
            for name, value in entry.values.items():
                if isinstance(value, str | Image):
                    others.append((_key(f"{entry.source}/{name}"), value, entry.step))
                    continue
                for suffix, number in _numbers(value).items():
                    key, millis = _key(f"{entry.source}/{name}{suffix}"), int(entry.time * 1000)
                    metrics.append(self._mlflow.entities.Metric(key, number, millis, entry.step))
        self._client.log_batch(self._id, metrics=metrics)
        for key, value, step in others:  # last, since these need the artifact store too
            if isinstance(value, str):
                self._client.log_text(self._id, value, f"{key}/{step}.txt")
            else:
                picture = PIL.Image.open(io.BytesIO(value.png))
                self._client.log_image(self._id, picture, f"{key}/{step}.png")

    def end(self, ending: Ending) -> None:
        if self._trains:
            self._client.set_terminated(self._id, _STATUSES[ending])

    def _run_id(self, run: TrackedRun) -> str:
        """MLflow chooses a run's id, so it is kept in `model_dir`. The first task to ask wins."""
        client, experiment = self._client, self._experiment()
        place = f"{run.id} {experiment.experiment_id} {experiment.creation_time}"
        name = hashlib.sha256(place.encode()).hexdigest()[:16]
        path = files.join(run.model_dir, "state", "mlflow", name)
        if files.exists(path) and not self._is_active(files.read(path).decode()):
            files.remove(path)
        if not files.exists(path):
            title = self.run_name or files.split(run.model_dir)[1]
            made = client.create_run(experiment.experiment_id, tags=self.tags, run_name=title)
            if not self._trains:  # only training says that a run is running
                client.set_terminated(made.info.run_id)
            if not files.create(path, made.info.run_id.encode()):
                client.delete_run(made.info.run_id)
        return files.read(path).decode()

    def _experiment(self) -> Any:
        if self._client.get_experiment_by_name(self.experiment) is None:
            try:
                self._client.create_experiment(self.experiment)
            except self._mlflow.MlflowException:
                if self._client.get_experiment_by_name(self.experiment) is None:
                    raise  # or else another task has just created it
        return self._client.get_experiment_by_name(self.experiment)

    def _is_active(self, run_id: str) -> bool:
        try:
            return bool(run_id) and self._client.get_run(run_id).info.lifecycle_stage == "active"
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _log_params(self, params: Mapping[str, Any]) -> None:
        """MLflow refuses to change a parameter, so a new value of `lr` is `lr v2`, and so on."""
        stored, new = self._client.get_run(self._id).data.params, []
        for name, value in params.items():
            last, key = None, _key(name)
            for version in itertools.count(2):
                if key not in stored:
                    break
                last, key = stored[key], f"{_key(name)} v{version}"
            if last != str(value):
                new.append(self._mlflow.entities.Param(key, str(value)))
        self._client.log_batch(self._id, params=new)


@contextlib.contextmanager
def _opening_alone(uri: str) -> Iterator[None]:
    """Two tasks that open a new SQLite database at once would both create its tables, and fail."""
    with contextlib.ExitStack() as stack:
        if uri.startswith(_SQLITE):
            files.make_folder(folder := files.split(uri.removeprefix(_SQLITE))[0])
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _numbers(value: float | Histogram) -> dict[str, float]:
    """The numbers that stand for `value`, by the suffix of their name. MLflow has no histograms."""
    if not isinstance(value, Histogram):
        return {"": value}
    if not value.counts:
        return {}
    return {"/min": value.edges[0], "/mean": value.sum / sum(value.counts), "/max": value.edges[-1]}


def _key(name: str) -> str:
    """`name` in the characters that MLflow takes, spelled so that two names stay apart."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith((".", "/"))
    refused = r"[^\w\- :./]" if is_plain_path else r"[^\w\- :]"
    key = re.sub(refused, lambda found: f"_x{ord(found[0]):x}_", name.replace("@", "_at_"))
    if len(key) > _LONGEST_KEY:
        return key[: _LONGEST_KEY - 8] + hashlib.sha256(key.encode()).hexdigest()[:8]
    return key
