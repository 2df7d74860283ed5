"""The errors that torchest raises. Each message names the cause and the fix."""

import difflib
import importlib
import importlib.util
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class TorchestError(Exception):
    """The base of every error that torchest raises on purpose."""


class ConfigError(TorchestError, ValueError):
    """A setting, an argument, a job file or the environment holds a value that cannot work."""


class ConfigTypeError(TorchestError, TypeError):
    """A setting or an argument is of the wrong kind."""


class ModelFnError(TorchestError, ValueError):
    """A `model_fn`, or one of the factories beside it, broke its contract."""


class InputError(TorchestError, ValueError):
    """The input cannot be read, split or resumed."""


class RecordError(InputError):
    """A record of a file is damaged, or does not fit its columns. `ignore_errors` skips it."""


class CheckpointError(TorchestError, ValueError):
    """A checkpoint is missing, cannot be written or does not fit the model."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were written."""


class ExportError(TorchestError, ValueError):
    """A model cannot be exported, or an export is missing or damaged."""


class NotFoundError(TorchestError, KeyError):
    """A checkpoint holds nothing by that name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show the message's repr


class NanLossDuringTrainingError(TorchestError, RuntimeError):
    """The loss or a weight was NaN or infinite. Nothing of that step was saved."""


class TableFullError(TorchestError, RuntimeError):
    """A dynamic table has outgrown its memory."""


class ClusterError(TorchestError, RuntimeError):
    """The tasks of a job could not work together."""


class PeerLostError(ClusterError):
    """Another task died, froze or never appeared. Running the job again may succeed."""

    exit_code = 200  # Kubeflow starts a task again only after a code of 128 or more
    ranks: tuple[int, ...] = ()  # the trainers that are gone, as far as that is known


class StalledError(PeerLostError):
    """A task made no progress for `step_timeout_secs`."""


class AbsentPeerError(PeerLostError):
    """A task did not appear within `startup_timeout_secs`."""


class StorageUnavailableError(AbsentPeerError):
    """Storage did not answer for `timeout_secs`. Running the job again may succeed."""


class MismatchError(ClusterError):
    """This task does not belong to the job that is running. That job is not disturbed."""

    @classmethod
    def check(
        cls, name: str, own: dict[str, Any], running: dict[str, Any], by: str = "the others"
    ) -> None:
        """Raises unless the task `name` describes its job as the `running` one is described."""
        if own != running:
            raise cls(
                f"{name} does not match the job that {by} are running: "
                f"{_difference(own, running)}. "
                "Give every task the same code, params, model_dir and cluster."
            )


def _difference(own: Any, theirs: Any) -> str:
    if isinstance(own, dict) and isinstance(theirs, dict):
        key = next(key for key in {**own, **theirs} if own.get(key) != theirs.get(key))
        return f"{key} differs ({_difference(own.get(key), theirs.get(key))})"
    return f"{own} here, {theirs} there"[:300]


class ReplicaError(ClusterError):
    """Another task raised an error. The message holds that task's name and its error."""


class MissingExtraError(TorchestError, ImportError):
    """A feature needs a package from one of torchest's extras."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which did not import ({error}). "
            f'In the torchest checkout, run: pip install ".[{extra}]"'
        ) from error


def require_extra(module: str, extra: str) -> None:
    """Raises as `import_extra` would for a missing package, without importing one that is there."""
    if importlib.util.find_spec(module) is None:
        import_extra(module, extra)


def suggest(name: object, choices: Iterable[str], limit: int = 12) -> str:
    """A sentence that names the choice nearest to a mistyped `name`, or else lists the choices."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(str(name), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {listing(choices, limit)}."


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    shown = [str(name) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more
