"""Training a dynamic table in a loop of the user's, where only `optimizer.step()` marks a step."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from torchest.core.errors import ConfigError
from torchest.nn.dynamic.dynamic_table import DynamicTable, IdGradients

_hooks: weakref.WeakKeyDictionary[DynamicTable, weakref.finalize] = weakref.WeakKeyDictionary()


def accumulate(table: DynamicTable, gradients: IdGradients) -> None:
    """Adds to the gradient of `table`. From now on, any optimizer that holds it updates it."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise ConfigError(
            "A custom loop on several replicas cannot train a DynamicEmbedding, since each "
            "replica's gradient has other rows. Train it with an Estimator."
        )
    earlier = table.staged()
    table.stage(gradients if earlier is None else IdGradients.sum([earlier, gradients]))
    if table not in _hooks:
        own = weakref.ref(table)
        before_step = functools.partial(_call, DynamicTable.before_update, own)
        before = register_optimizer_step_pre_hook(before_step)
        after = register_optimizer_step_post_hook(functools.partial(_call, _after_step, own))
        _hooks[table] = weakref.finalize(table, _remove, before, after)


def release(table: DynamicTable) -> None:
    """Leaves the updates of `table` to the caller."""
    if (remove := _hooks.pop(table, None)) is not None:
        remove()


def _remove(*handles: RemovableHandle) -> None:
    for handle in handles:
        handle.remove()


def _call(
    hook: Callable[[DynamicTable, Optimizer], None],
    own: weakref.ref[DynamicTable],
    optimizer: Optimizer,
    *_: Any,
) -> None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if (table := own()) is not None and any(p is table.weight for p in parameters):
        hook(table, optimizer)


def _after_step(table: DynamicTable, optimizer: Optimizer) -> None:
    table.after_update(optimizer, step := table.step + 1)
    table.end_step(step)
