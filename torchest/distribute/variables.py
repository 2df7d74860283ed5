"""Variables that each replica holds a copy of, such as counters and running statistics."""

import enum
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchest.core.errors import ConfigError
from torchest.distribute import context
from torchest.distribute.reduction import read_member
from torchest.distribute.replica import running_replica
from torchest.distribute.strategy import get_strategy, runtime_of
from torchest.nn.replica_variable import ReplicaVariable


class VariableSynchronization(str, enum.Enum):
    """When the copies of a variable are combined. AUTO is ON_WRITE."""

    AUTO = "AUTO"
    NONE = "NONE"
    ON_WRITE = "ON_WRITE"
    ON_READ = "ON_READ"


class VariableAggregation(str, enum.Enum):
    """How the copies of a variable, or the writes to them, are combined."""

    NONE = "NONE"
    SUM = "SUM"
    MEAN = "MEAN"
    ONLY_FIRST_REPLICA = "ONLY_FIRST_REPLICA"


def variable(
    value: Any,
    name: str | None = None,
    synchronization: VariableSynchronization | str = VariableSynchronization.AUTO,
    aggregation: VariableAggregation | str = VariableAggregation.NONE,
    dtype: torch.dtype | None = None,
) -> "Variable":
    """Makes a `Variable` through the strategy in scope. Every replica must make the same ones."""
    return get_strategy()._create_variable(  # noqa: SLF001  # the documented hook for subclasses
        Variable,
        value=value,
        name=name,
        synchronization=read_member(VariableSynchronization, synchronization, "synchronization"),
        aggregation=read_member(VariableAggregation, aggregation, "aggregation"),
        dtype=dtype,
    )


def _arithmetic(op: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Variable", other: Any) -> Any:
        other = other.read_value() if isinstance(other, Variable) else other
        return op(other, self.read_value()) if reflected else op(self.read_value(), other)

    return method


class Variable(ReplicaVariable):
    """A tensor that is not trained, with one copy per replica. Make one with `variable`.

    ON_WRITE combines what the replicas write, so the copies stay equal. ON_READ lets each replica
    write its own copy, and combines the copies when they are read outside `Strategy.run`. As an
    attribute of a module it moves with the module, and is checkpointed as `<attribute>.value`.
    """

    def __init__(
        self,
        value: Any,
        name: str | None,
        synchronization: VariableSynchronization,
        aggregation: VariableAggregation,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.name = name or "Variable"
        self.aggregation = aggregation
        self.on_read = synchronization is VariableSynchronization.ON_READ
        auto = synchronization is VariableSynchronization.AUTO
        self.synchronization = VariableSynchronization.ON_WRITE if auto else synchronization
        if synchronization is VariableSynchronization.NONE:
            raise ConfigError(f"{self.name} needs a synchronization: ON_WRITE or ON_READ.")
        initial = torch.as_tensor(value, dtype=dtype).detach().clone()
        if aggregation is VariableAggregation.MEAN and not initial.is_floating_point():
            raise ConfigError(
                f"{self.name} is {initial.dtype}, which cannot hold a MEAN. Make it a float."
            )
        self._strategy = get_strategy()
        runtime_of(self._strategy).collective_group().broadcast_([initial])
        # Not persistent, because a model's persistent buffers are overwritten with the chief's.
        self.register_buffer("local", initial, persistent=False)

    @property
    def combines_writes(self) -> bool:
        return not self.on_read and self.aggregation is not VariableAggregation.NONE

    def read_value(self) -> torch.Tensor:
        """This replica's copy in a replica context, and otherwise the combined value."""
        if self._in_replica() or self.combines_writes:
            return self.local.clone()
        self._require_aggregation("read")
        return self.combine(runtime_of(self._strategy).collective_group().all_gather(self.local))

    value = read_value

    def combine(self, copies: list[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack([copy.to(self.local.device) for copy in copies])
        if self.aggregation is VariableAggregation.SUM:
            return stacked.sum(0, dtype=stacked.dtype)
        return stacked.mean(0) if self.aggregation is VariableAggregation.MEAN else stacked[0]

    def restore_copy(self, copies: list[torch.Tensor], rank: int, size: int) -> None:
        if len(copies) == size:
            self.local.copy_(copies[rank])
        elif is_summed(self) and rank:
            self.local.zero_()  # the first replica carries the whole sum

    def assign(self, value: Any) -> "Variable":
        """Sets the variable."""
        operand = self._operand(value)
        if is_summed(self) and not self._in_replica():
            replica = runtime_of(self._strategy).current_replica()
            operand = _part_of_sum(operand, replica.group.rank, replica.group.size)
        self.local.copy_(operand)
        return self

    def assign_add(self, delta: Any) -> "Variable":
        """Adds to the variable."""
        if is_summed(self) and not self._in_replica():
            raise ConfigError(
                f"{self.name} is a sum over the replicas, so add to it inside Strategy.run."
            )
        self.local.add_(self._operand(delta))
        return self

    def assign_sub(self, delta: Any) -> "Variable":
        """Subtracts from the variable."""
        return self.assign_add(-self._like_local(delta))

    def _like_local(self, value: Any) -> torch.Tensor:
        value = value.read_value() if isinstance(value, Variable) else value
        local = self.local
        return torch.as_tensor(value, dtype=local.dtype).detach().to(local).expand_as(local)

    def _operand(self, value: Any) -> torch.Tensor:
        operand = self._like_local(value)
        if not self._in_replica():
            self._require_aggregation("written")
        elif self.combines_writes:
            return self.combine(runtime_of(self._strategy).collective_group().all_gather(operand))
        return operand

    def _in_replica(self) -> bool:
        frame = context.innermost()
        if frame is not None and frame.strategy is self._strategy:
            return frame.replica is not None
        return running_replica(self._strategy) is None  # after the job, there is one copy

    def _require_aggregation(self, verb: str) -> None:
        if self.on_read and self.aggregation is VariableAggregation.NONE:
            raise ConfigError(
                f"{self.name} is ON_READ with aggregation NONE, so it can be {verb} only inside "
                "Strategy.run. Give it an aggregation."
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "value"] = self.local

    def _load_from_state_dict(
        self, state: Any, prefix: str, _: Any, strict: bool, missing: list[str], *__: Any
    ) -> None:
        if prefix + "value" in state:
            self.local.copy_(state[prefix + "value"])
        else:
            missing.append(prefix + "value")

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.synchronization.name}, {self.aggregation.name}, {self.local}"

    def item(self) -> Any:
        """The value as a Python number."""
        return self.read_value().item()

    def numpy(self) -> Any:
        """The value as an array."""
        return self.read_value().cpu().numpy()

    def __float__(self) -> Any:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    @classmethod
    def __torch_function__(cls, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(item: Any) -> Any:
            if isinstance(item, (list, tuple)):
                return type(item)(map(read, item))
            return item.read_value() if isinstance(item, Variable) else item

        return fn(*read(args), **{key: read(item) for key, item in (kwargs or {}).items()})

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)


def is_summed(module: object) -> bool:
    """Whether `module` is a `Variable` whose value is the sum of the replicas' copies."""
    summed = VariableAggregation.SUM
    return isinstance(module, Variable) and module.on_read and module.aggregation is summed


def _part_of_sum(total: torch.Tensor, rank: int, size: int) -> torch.Tensor:
    if total.is_floating_point():
        return total / size
    return total // size + (total % size > rank)
