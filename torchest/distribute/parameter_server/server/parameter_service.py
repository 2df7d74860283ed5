"""The calls with which workers read and update what a server holds."""

import threading
from typing import Literal, TypeVar

import torch

from torchest.cluster.transport.rpc import RpcCall
from torchest.core.errors import PeerLostError
from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.server.parameter_shard import (
    InitialValues,
    Lookups,
    ParameterShard,
    Push,
    RowRequest,
    SavedShard,
    ShardValues,
)
from torchest.distribute.parameter_server.service_host import ServiceHost

R = TypeVar("R")
VariableOperation = Literal["create", "assign", "add", "read"]


class ParameterService:
    """This server's shard of each model, by the model's key, and its variables."""

    def __init__(self, host: ServiceHost) -> None:
        self._host = host
        self._shards: dict[str, ParameterShard] = {}
        self._templates: dict[str, bytes] = {}
        self._variables: dict[str, torch.Tensor] = {}
        self._variables_lock = threading.Lock()

    def load_shard(self, key: str, placement: Placement, server: int, first: InitialValues) -> None:
        """Builds this server's part of a model."""
        self._shards[key] = ParameterShard(placement, server, first)

    def status(self, key: str) -> tuple[bool, bool]:
        """Whether this server has that model, and whether it has been signalled to end."""
        return key in self._shards, self._host.signalled

    def pull(self, key: str, lookups: Lookups) -> ShardValues:
        """See `ParameterShard.pull`."""
        return self._shard(key).pull(lookups)

    def lookup(self, key: str, request: RowRequest) -> torch.Tensor:
        """See `ParameterShard.lookup`."""
        return self._shard(key).lookup(request)

    def push(
        self, key: str, push: Push, lookups: Lookups, piggyback: RpcCall[R] | None
    ) -> tuple[ShardValues, R | None]:
        """See `ParameterShard.push`. `piggyback` is answered afterwards."""
        values = self._shard(key).push(push, lookups)
        return values, None if piggyback is None else self._host.answer(piggyback)

    def fence(self, key: str, serial: int, attempt: int) -> set[int]:
        """See `ParameterShard.fence`."""
        return self._shard(key).fence(serial, attempt)

    def save(self, key: str, path: str) -> SavedShard:
        """See `ParameterShard.save`."""
        return self._shard(key).save(path)

    def set_template(self, key: str, model: bytes) -> None:
        """Stores a pickled model and its optimizers, for a coordinator's workers to copy."""
        self._templates[key] = model

    def template(self, key: str) -> bytes:
        """What `set_template` has stored."""
        return self._templates[key]

    def variable(
        self, key: str, operation: VariableOperation, operand: torch.Tensor | None
    ) -> torch.Tensor:
        """Applies `operation` to a variable, and returns its value."""
        with self._variables_lock:
            if operation == "create" and operand is not None:
                self._variables.setdefault(key, operand)
            if key not in self._variables:
                raise PeerLostError(f"{self._host.name} was restarted, and has lost its variables.")
            if operation in ("assign", "add") and operand is not None:
                self._variables[key] = operand + (self._variables[key] if operation == "add" else 0)
            return self._variables[key]

    def _shard(self, key: str) -> ParameterShard:
        if (shard := self._shards.get(key)) is None:
            raise self._host.job_lost_error()
        return shard
