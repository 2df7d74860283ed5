"""Variables under parameter servers: there is one copy, and the first server has it."""

import contextlib
import uuid
import weakref
from typing import Any

import torch

from torchest.cluster.transport.rpc import Peer
from torchest.core.errors import TorchestError
from torchest.distribute.parameter_server.server.parameter_service import (
    ParameterService,
    VariableOperation,
)
from torchest.distribute.variables import Variable

_first_server: list[Peer] = []
_variables: "weakref.WeakSet[ServerVariable]" = weakref.WeakSet()


def use_server(server: Peer | None) -> None:
    """Says which server holds the variables. With None, they fetch their values and turn local."""
    for variable in list(_variables) if server is None else ():
        with contextlib.suppress(TorchestError):
            variable.read_value()
        variable._shared = False  # noqa: SLF001
    _first_server[:] = [server] if server else []


class ServerVariable(Variable):
    """A variable that all workers read and write directly, whatever its aggregation.

    Until there is a server, and after it has gone, the variable is local.

    Attributes:
        key: Its name on the server.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.key = uuid.uuid4().hex
        self._shared = False

    @property
    def combines_writes(self) -> bool:
        return False

    def share(self, key: str | None = None) -> None:
        """Moves the variable to the server, unless another process has put it there under `key`."""
        self.key, self._shared = key or self.key, True
        self._run("create", self.local)
        _variables.add(self)

    def __getstate__(self) -> dict[str, Any]:
        if _first_server and not self._shared:  # it is on its way to a worker
            self.share()
        return vars(self)

    def read_value(self) -> torch.Tensor:
        return self._run("read", None).clone()

    value = read_value

    def assign(self, value: Any) -> "Variable":
        self._run("assign", value)
        return self

    def assign_add(self, delta: Any) -> "Variable":
        self._run("add", delta)
        return self

    def _run(self, operation: VariableOperation, operand: Any) -> torch.Tensor:
        if operand is not None:
            operand = torch.as_tensor(operand).detach().to(self.local).expand_as(self.local)
        if self._shared and _first_server:
            sent = None if operand is None else operand.cpu().clone()
            value = _first_server[0].call(ParameterService.variable, self.key, operation, sent)
            return self.local.copy_(value)
        if operation in ("assign", "add"):
            self.local.copy_(operand + (self.local if operation == "add" else 0))
        return self.local
