"""One task's failure, in a form that the other tasks can be told."""

import json
from dataclasses import asdict, dataclass

from torchest.core.errors import PeerLostError, ReplicaError, TorchestError
from torchest.core.tracebacks import user_traceback

_MAX_TEXT = 20_000


@dataclass(frozen=True)
class Failure:
    """Why a job cannot go on. `lost` is true if a task vanished, and false if one raised."""

    message: str
    lost: bool

    @classmethod
    def of(cls, error: BaseException, name: str) -> "Failure":
        """The failure of the task `name`, which raised `error`."""
        if isinstance(error, (PeerLostError, ReplicaError)):
            return cls(str(error), isinstance(error, PeerLostError))
        if not isinstance(error, Exception):
            return cls(f"{name} was interrupted ({type(error).__name__}).", lost=True)
        message = f"{name} failed with {type(error).__name__}: {error}"[:_MAX_TEXT]
        if not isinstance(error, TorchestError):
            message += "\n\n" + user_traceback(error)[-_MAX_TEXT:]
        return cls(message, lost=False)

    @classmethod
    def loads(cls, text: str) -> "Failure":
        """The reverse of `dumps`."""
        return cls(**json.loads(text))

    def dumps(self) -> str:
        """This failure as text."""
        return json.dumps(asdict(self))

    def error(self) -> TorchestError:
        """What the other tasks raise."""
        return PeerLostError(self.message) if self.lost else ReplicaError(self.message)
