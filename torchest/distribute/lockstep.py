"""Keeping the replicas' calls of `model_fn` in step, for a `model_fn` that calls collectives."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchest.core import nest
from torchest.core.shards import is_sharded
from torchest.distribute.context import ReplicaContext
from torchest.distribute.replica import Replica
from torchest.nn.batch_statistics import SYNCHRONIZED, uses_batch_statistics
from torchest.nn.replica_variable import variables_of
from torchest.step.local_batch import LocalBatch
from torchest.step.micro_batches import MicroBatch, MicroBatcher
from torchest.step.split_checks import SplitChecks


class LockstepBatcher(MicroBatcher):
    """Cuts the batches of one of several replicas, and runs `model_fn` in its `ReplicaContext`.

    A replica without rows normally does not call `model_fn`. But a `model_fn` that calls a
    collective (it all-reduces, or writes an aggregated variable) must run equally often on all
    replicas. Once that is known, those with fewer micro-batches get extra ones of no rows.

    Sharded weights and synchronized BatchNorm need that too, of models that may not work on no
    rows. There the extra ones are stand-ins: copies of another replica's rows, which do not count.

    Attributes:
        uses_collectives: Whether `model_fn` is known to call one.
    """

    def __init__(self, replica: Replica, model: nn.Module, size: int | None) -> None:
        logs = replica.task.rank == 0 or not replica.task.is_trainer
        super().__init__(size, SplitChecks(model, replica.group, replica.warned, logs))
        self._replica = replica
        self._context = ReplicaContext(replica.strategy, replica.group.rank)
        self._first, self._collective_calls = True, replica.collective_calls
        self._fillers: list[MicroBatch] = []
        ours = [layer for layer in model.modules() if SYNCHRONIZED in vars(layer)]
        syncs = any(isinstance(m, nn.SyncBatchNorm) and m not in ours for m in model.modules())
        variables, is_split = variables_of(model).values(), any(map(is_sharded, model.parameters()))
        combines = any(variable.combines_writes for variable in variables)
        self.backward_has_collectives = syncs or is_split
        self.uses_collectives = (syncs or combines) and replica.group.size > 1
        self._synchronized = ours if replica.group.size > 1 else []
        self._is_sharded, self._has_variables = is_split, bool(variables)

    @property
    def keeps_in_step(self) -> bool:
        """Whether a replica without rows must run `model_fn` too."""
        return self.uses_collectives or self._has_own_collectives

    @property
    def reduces_after_backward(self) -> bool:
        return self.has_combined or self._has_own_collectives

    @property
    def synchronizes_layers(self) -> bool:
        return any(map(uses_batch_statistics, self._synchronized))

    @property
    def _has_own_collectives(self) -> bool:
        return self._is_sharded or self.synchronizes_layers

    @property
    def has_combined(self) -> bool:
        return self._replica.has_combined

    def micro_batches(self, batch: LocalBatch | None, template: Any) -> list[MicroBatch] | None:
        """It returns None if no replica has a batch left, where that is known."""
        replica, own = self._replica, super().micro_batches(batch, template) or []
        size = replica.group.size
        if size == 1:
            return own
        if self.keeps_in_step or self._first:
            counts = replica.group.all_gather(None if batch is None else len(own))
        elif batch is not None and (rows := batch.whole_rows) is not None:
            counts = [self._count(-(-rows // size)), self._count(rows // size)]
        else:
            counts = [len(own)]
        most = max(count or 0 for count in counts)
        is_uneven = any((count or 0) != most for count in counts)
        # A stand-in would be counted by the user's own collectives and variables.
        self.uses_collectives |= self._has_own_collectives and (
            self._has_variables or self.has_combined
        )
        replica.ranks_diverged = is_uneven and not self.uses_collectives
        replica.may_rejoin = (
            replica.ranks_diverged and self._first and not self._has_own_collectives
        )
        if replica.ranks_diverged and self._has_own_collectives:
            sent = replica.group.broadcast(own[-1][:2] if own else None, counts.index(most))
            features, labels = nest.to_tensors(sent, replica.device)
            own += [MicroBatch(features, labels, 0)] * (most - len(own))
        elif self.uses_collectives or replica.may_rejoin:
            fillers = [MicroBatch(*nest.features_and_labels(template), 0)] * (most - len(own))
            own, self._fillers = (own + fillers, []) if self.uses_collectives else (own, fillers)
        self._first, self._collective_calls = False, replica.collective_calls
        return None if all(count is None for count in counts) else own

    def run(self, micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Yields `micro_batches`, and then any empty ones that turn out to be needed.

        In the first step it is not yet known whether `model_fn` calls a collective. If the counts
        are uneven, each replica says once whether it does: at its first collective, or here.
        """
        replica, fillers, self._fillers = self._replica, self._fillers, []
        for micro_batch in micro_batches:
            replica.is_standing_in = not micro_batch.rows
            yield micro_batch
        if replica.may_rejoin:
            replica.rejoin(wanted=False)
        if fillers and not replica.ranks_diverged:
            yield from fillers

    def take_collectives(self) -> list[torch.Tensor]:
        handles, self._replica.collectives = self._replica.collectives, []
        return handles or []

    def __enter__(self) -> None:
        self._context.__enter__()
        self._replica.collectives = []

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._context.__exit__()
        replica = self._replica
        replica.collectives, replica.is_standing_in = None, False
        if replica.group.size > 1:
            replica.ranks_diverged = replica.may_rejoin = False
            self.uses_collectives |= replica.collective_calls != self._collective_calls
            if isinstance(error, RuntimeError):  # it may be a lost connection, and keeps its type
                return
        super().__exit__(kind, error, traceback)
