"""One task's failure, in a form that the other tasks can be told."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from torchest.core.errors import (
    MismatchError,
    PeerLostError,
    ReplicaError,
    StalledError,
    TorchestError,
)
from torchest.core.tracebacks import user_traceback

_MAX_TEXT = 20_000


@dataclass(frozen=True)
class Failure:
    """Why a job cannot continue as it is.

    Attributes:
        message: What happened, and to which task.
        lost: True if a task is gone, and False if one raised an error that ends the job.
        ranks: The trainers that are gone, as far as that is known.
        stalled: Whether it was a stall that ended them.
    """

    message: str
    lost: bool
    ranks: Sequence[int] = ()
    stalled: bool = False

    @classmethod
    def of(cls, error: BaseException, name: str, ranks: Sequence[int] = ()) -> "Failure":
        """The failure of the task `name`, which raised `error`. `ranks` has its rank, if any."""
        if isinstance(error, PeerLostError):
            return cls(str(error), True, error.ranks, isinstance(error, StalledError))
        if isinstance(error, ReplicaError):
            return cls(str(error), False)
        if isinstance(error, MismatchError):
            return cls(f"{name} was refused: {error}"[:_MAX_TEXT], True, ranks)
        if not isinstance(error, Exception):
            return cls(f"{name} was interrupted ({type(error).__name__}).", True, ranks)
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
        if not self.lost:
            return ReplicaError(self.message)
        error = (StalledError if self.stalled else PeerLostError)(self.message)
        error.ranks = tuple(self.ranks)
        return error
