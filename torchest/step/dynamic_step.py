"""`DynamicStep`: the part of a `TrainStep` that concerns the model's dynamic tables."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchest.core.errors import ConfigError, ModelFnError
from torchest.core.model_fn import refuse_gradient_hooks
from torchest.core.torch_internals import edit_marks
from torchest.nn.dynamic import own_loop
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.nn.dynamic.dynamic_table import IdGradients
from torchest.nn.dynamic.memory_guard import MemoryGuard
from torchest.state.train_state import TrainState

logger = logging.getLogger(__name__)


class DynamicStep:
    """Every replica holds whole tables, and applies the sum of all replicas' gradients to them.

    Attributes:
        gradients: Those of the current step, by table.
        trainers: The optimizer of each table that is not frozen.
        overflow: Why the job must stop, if its tables are outgrowing their memory.
    """

    def __init__(self, state: TrainState, max_table_bytes: int | None) -> None:
        self.gradients: dict[str, IdGradients] = {}
        self.overflow: str | None = None
        self._state, self._links = state, dynamic_tables(state.model)
        self._local = {name: link.table for name, link in self._links.items() if not link.is_remote}
        self._edit_marks: dict[str, list[int]] = {}  # of the parameters that are watched
        self._guard = MemoryGuard(self._local.values(), max_table_bytes)
        for name, link in self._links.items():
            link.table.name = f"the table {name!r}"
            link.table.start_at(state.step)
            own_loop.release(link.table)
        self.trainers = self._find_trainers()
        for name, trainer in self.trainers.items():
            self._links[name].table.traits(state.optimizers[trainer])
        if self.trainers and state.averages is not None:
            raise ConfigError(
                f"ema_decay cannot average the rows of {next(iter(self.trainers))!r}, which come "
                "and go. Remove it, or use tables of a fixed size."
            )

    def __bool__(self) -> bool:
        return bool(self._links)

    def warn_of_mistakes(self) -> None:
        """From now on, names what would work with a plain embedding, or go unnoticed."""
        is_new = self._state.step == 0
        for name, link in self._links.items():
            self._edit_marks[name] = [0] if is_new else edit_marks([link.table.weight])
            if is_new and link.table.weight.requires_grad and name not in self.trainers:
                logger.warning(
                    "No optimizer holds %s, so that dynamic table gains no rows, and each new id "
                    "reads as zeros. Give it to one, or freeze it with requires_grad_(False).",
                    name,
                )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Collects the `gradients` of the calls in the block."""
        self.trainers, self.gradients = self._find_trainers(), {}
        for name, link in self._links.items():
            refuse_gradient_hooks(link.table.weight, name, "a dynamic table")
            link.table.unstage()
            link.in_step, link.is_trained = True, name in self.trainers
        try:
            yield
            self._warn_of_vain_edits()
            for name, link in self._links.items():
                if link.table.weight.grad is not None:
                    raise ModelFnError(
                        f"The loss uses {name} directly, but a dynamic table's parameter holds no "
                        "rows then. Look rows up by calling the table, and leave it out of a "
                        "penalty on model.parameters()."
                    )
                if parts := [found for call in link.calls if (found := call.gradients())]:
                    self.gradients[name] = IdGradients.sum(parts)
        finally:
            for link in self._links.values():
                link.in_step, link.calls = False, []

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Discards the calls in the block, whose ids are not the batch's."""
        before = {link: list(link.calls) for link in self._links.values()}
        yield
        for link, calls in before.items():
            link.calls = calls

    def leaves(self) -> list[torch.Tensor]:
        """The rows that have been looked up so far."""
        return [call.rows for link in self._links.values() for call in link.calls]

    def reduce(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Sums the gradients over the replicas."""
        if self._local:
            everyone = all_gather(self.gradients)
            parts = {name: [own[name] for own in everyone if name in own] for name in self._local}
            self.gradients = {name: IdGradients.sum(own) for name, own in parts.items() if own}

    def stage(self) -> None:
        """Puts the gradients on the tables' parameters, where the rest of the step expects them."""
        for name in self._local.keys() & self.gradients.keys():
            self._local[name].stage(self.gradients[name])

    def remote_gradients(self, optimizers: Sequence[str] | None = None) -> dict[str, IdGradients]:
        """Those for the parameter servers: all, or those that `optimizers` apply."""
        return {
            name: found
            for name, found in self.gradients.items()
            if name not in self._local
            if optimizers is None or self.trainers[name] in optimizers
        }

    @contextlib.contextmanager
    def updating(self, optimizers: Sequence[str]) -> Iterator[None]:
        """Step `optimizers` in the block. The tables then keep the result, and age by one step."""
        state = self._state
        stepping = [
            (self._local[name], state.optimizers[trainer])
            for name, trainer in self.trainers.items()
            if trainer in optimizers
        ]
        for table, optimizer in stepping:
            table.before_update(optimizer)
        yield
        for table, optimizer in stepping:
            table.after_update(optimizer, state.step + 1)
        for name, table in self._local.items():
            table.end_step(state.step + 1, evicts=name in self.trainers)
        for name in self._edit_marks:
            self._edit_marks[name] = edit_marks([self._links[name].table.weight])
        self.overflow = self.overflow or self._guard.overflow()

    def _warn_of_vain_edits(self) -> None:
        for name, marks in list(self._edit_marks.items()):
            weight = self._links[name].table.weight
            if len(weight) or edit_marks([weight]) != marks:
                del self._edit_marks[name]
                logger.warning(
                    "%s has been changed in place or replaced, which has no effect: a dynamic "
                    "table's parameter holds rows only between backward and the update. For its "
                    "first values, use initializer or warm_start_from. To constrain its rows, "
                    "change it in the optimizer's step.",
                    name,
                )

    def _find_trainers(self) -> dict[str, str]:
        """Hooks may freeze a table, or give it to an optimizer, between any two steps."""
        weights = {id(link.table.weight): name for name, link in self._links.items()}
        found: dict[str, str] = {}
        for trainer, optimizer in self._state.optimizers.items():
            for weight in (p for group in optimizer.param_groups for p in group["params"]):
                name = weights.get(id(weight)) if weight.requires_grad else None
                if name is not None and found.setdefault(name, trainer) != trainer:
                    raise ConfigError(
                        f"The optimizers {found[name]!r} and {trainer!r} both hold {name}, but a "
                        "dynamic table keeps the state of only one. Leave it out of the other."
                    )
        return found
