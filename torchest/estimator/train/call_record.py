"""What each call of `train` was run with, for people to compare. Training never reads it."""

import contextlib
import platform
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.checkpoint import codec
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.writing import naming_write_errors
from torchest.cluster.topology.cluster_spec import PS
from torchest.cluster.topology.task import Task
from torchest.core import files
from torchest.core.errors import CorruptCheckpointError
from torchest.distribute.engine import EngineSetup
from torchest.estimator.tracking.run_params import flattened, run_params
from torchest.estimator.train.training_job import TrainingJob
from torchest.nn.descriptions import described_in
from torchest.version import __version__

FORMAT_VERSION = 1
HIDDEN = "(hidden)"
_SECRET = re.compile(r"secret|passw|credential|(api|access|private).?key|(^|[._-])token$", re.I)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
_MOST_LAYERS = 500


def record_call(job: TrainingJob, setup: EngineSetup, strategy: object, task: Task) -> None:
    """Writes the record of the call that begins. A value that looks like a secret is hidden."""
    state, sizes = setup.state, setup.inputs.source.fingerprint()
    optimizers = {
        name: {"type": type(own).__name__, **setup.signature["the optimizers' settings"][name]}
        for name, own in state.optimizers.items()
    }
    schedulers = {k: type(own).__name__ for k, own in state.lr_schedulers.schedulers.items()}
    sections = {
        "run": {"random_seed": state.call.seed},
        "train": vars(job.limits),
        "strategy": {
            "type": type(strategy).__name__,
            "trainers": task.world_size,
            "servers": task.count(PS),
        },
        "optimizer": optimizers,
        "lr_scheduler": schedulers,
        "model": dict(_layers(state.model)),
        "data": {
            "identity": state.call.data,
            **(sizes if isinstance(sizes, dict) else {"size": sizes}),
        },
        "version": {
            "torchest": __version__,
            "torch": torch.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
    own = run_params(job.factories.params, job.config)
    values = {k if k.startswith("run.") else f"params.{k}": v for k, v in own.items()}
    values = {k: _shown(k, v) for k, v in (values | flattened(sections)).items()}
    with naming_write_errors(path := _path(job.model_dir, state.call.id)):
        write_document(path, "call", FORMAT_VERSION, {"parameters": codec.encode(values)})


def read_call(model_dir: str, call_id: str | None) -> dict[str, Any]:
    """The parameters of a call by their dotted names, or nothing if they were not recorded."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, CorruptCheckpointError):
        saved = read_document(_path(model_dir, call_id or ""), "call", FORMAT_VERSION)
        return codec.decode(saved["parameters"])
    return {}


def _path(model_dir: str, call_id: str) -> str:
    return files.join(model_dir, "state", "calls", f"{call_id}.json")


def _shown(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return HIDDEN if _SECRET.search(name) else _LOGIN.sub(f"{HIDDEN}@", value)


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    yield "type", type(model).__name__
    leaves = [
        (path, own) for path, own in model.named_modules() if next(own.children(), None) is None
    ]
    for path, layer in leaves[:_MOST_LAYERS]:
        yield path or "type", f"{type(layer).__name__}({layer.extra_repr()})"
    for path, part in described_in(model).items():
        for name, settings in list(part.describe().items())[:_MOST_LAYERS]:
            yield f"{path}/{name}".strip("/"), settings
