"""Saving and restoring a model, under its own `state_dict` keys."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchest.checkpoint.casting import check_cast
from torchest.checkpoint.codec import dtype_name
from torchest.checkpoint.layout import AVERAGE, MODEL
from torchest.checkpoint.snapshot import SavedState
from torchest.cluster.collectives.group import Group
from torchest.core.errors import CheckpointError, listing
from torchest.core.logs import warn_once
from torchest.core.shards import is_sharded, local, own_rows, sharded_like
from torchest.core.torch_internals import module_versions, set_module_versions, watch_for_writes
from torchest.nn import descriptions
from torchest.nn.dynamic.dynamic_embedding import fixed_state, skipping_dynamic_tables
from torchest.nn.embedding import Table
from torchest.nn.replica_variable import variables_of
from torchest.state.saved_tables import SavedTables, misfits

_WORTH_SHARING_BYTES = 2**18


def capture_model(model: nn.Module, group: Group) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The model's live tensors, and the rest of its state. All of `group` call this together."""
    state = fixed_state(model)
    for key in [key for key, value in state.items() if is_lazy(value)]:
        del state[key]  # it has no values until the first batch
    tensors = {k: v for k, v in state.items() if torch.is_tensor(v) and v.layout is torch.strided}
    variables = {k: v for k, v in variables_of(model).items() if not v.combines_writes}
    copies: dict[str, list[torch.Tensor]] = {}
    if variables:
        everyone = group.all_gather({key: variable.local for key, variable in variables.items()})
        copies = {key: [own[key] for own in everyone] for key in variables}
        tensors.update({key: variables[key].combine(copies[key]) for key in variables})
    extra = {key: value for key, value in state.items() if key not in tensors}
    parts = descriptions.described_in(model)
    for part in parts.values():
        for types in group.all_gather(part.input_types()):  # a replica may have seen no value yet
            part.adopt_input_types(types)
    return tensors, {
        "extra": extra,
        "metadata": module_versions(state),
        "copies": copies,
        "descriptions": {path: part.describe() for path, part in parts.items()},
        "input_types": {path: part.input_types() for path, part in parts.items()},
    }


def restore_model(
    model: nn.Module,
    checkpoint: SavedState,
    group: Group | None = None,
    elsewhere: Mapping[str, Sequence[int]] | None = None,
    *,
    averaged: bool = False,
    tables: SavedTables | None = None,
) -> None:
    """Loads `checkpoint` into `model`, except for the remote tensors named in `elsewhere`.

    If `averaged`, a weight of which the checkpoint has a moving average gets that. If the model's
    dynamic `tables` are given, they get their optimizer's state too.
    """
    averages = checkpoint.entries(AVERAGE) if averaged else {}
    elsewhere = elsewhere or {}
    check_fit(model, checkpoint, elsewhere)
    saved, live = checkpoint.state("model"), fixed_state(model)
    state: Any = OrderedDict({**{k: v for k, v in live.items() if is_lazy(v)}, **saved["extra"]})
    set_module_versions(state, saved["metadata"])
    for key in checkpoint.entries(MODEL):
        section = AVERAGE if key in averages else MODEL
        state[key] = (
            live[key] if key in elsewhere else read_like(checkpoint, section, key, live[key])
        )
        if torch.is_tensor(live[key]) and not key.endswith("_extra_state"):
            check_cast(local(state[key]), live[key].dtype, f"{key!r} in {checkpoint.path}")
    with skipping_dynamic_tables():
        model.load_state_dict(state)
    if tables is None:
        SavedTables.of(model).restore(checkpoint, slots=False)
    else:
        tables.restore(checkpoint, slots=True)
    for path, part in descriptions.described_in(model).items():
        part.adopt_input_types(saved.get("input_types", {}).get(path, {}))
    if group is None:
        return
    for key, variable in variables_of(model).items():
        variable.restore_copy(saved["copies"].get(key, []), group.rank, group.size)


def read_like(saved: SavedState, section: str, key: str, like: Any) -> torch.Tensor:
    """A stored tensor. If it has the shape of a sharded `like`, only this replica's rows of it."""
    if not is_sharded(like) or saved.entries(section)[key]["shape"] != list(like.shape):
        return saved.tensor(section, key)
    rows = own_rows(like)
    return sharded_like(like, saved.tensor(section, key, rows.start, rows.stop))


def frozen_keys(model: nn.Module, optimizers: Collection[Optimizer]) -> set[str]:
    """The keys of the weights that nothing trains, and of large buffers, unless they are few."""
    trained = {
        id(weight)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
        if weight.requires_grad
    }
    sizes = {
        key: value.nbytes
        for key, value in fixed_state(model, keep_vars=True).items()
        if torch.is_tensor(value) and value.layout is torch.strided and not is_lazy(value)
        if id(value) not in trained
        and (isinstance(value, nn.Parameter) or value.nbytes >= _WORTH_SHARING_BYTES)
    }
    return set(sizes) if sum(sizes.values()) >= _WORTH_SHARING_BYTES else set()


def watch_frozen(
    model: nn.Module, optimizers: Collection[Optimizer], sharded: bool = False
) -> None:
    """Lets checkpoints skip the frozen parameters for as long as nothing writes to them.

    It takes either those that are `sharded` or the others. Buffers are left out, since some grow
    in place, and torch cannot resize watched memory.
    """
    frozen = frozen_keys(model, optimizers)
    for key, parameter in model.named_parameters():
        if key in frozen and is_sharded(parameter) == sharded:
            watch_for_writes(local(parameter).detach())


def warn_of_casts(model: nn.Module, checkpoint: SavedState) -> None:
    """Says so if training is to go on in other types than those that it was saved in."""
    entries = checkpoint.entries(MODEL)
    for key, value in (*model.named_parameters(), *model.named_buffers()):
        if key in entries and (saved := entries[key]["dtype"]) != dtype_name(value.dtype):
            warn_once(
                __name__,
                f"{key!r} was saved as {saved}, but training goes on in {dtype_name(value.dtype)}, "
                "as the model is built. If a hook had cast it, have it do so in begin too.",
            )
            return


def check_fit(
    model: nn.Module, checkpoint: SavedState, elsewhere: Mapping[str, Sequence[int]] | None = None
) -> None:
    """Raises `CheckpointError` unless `checkpoint` belongs to `model`. It reads no weights.

    `elsewhere` gives the shapes of tensors that the model does not hold itself. Tables that were
    built under `defer_table_allocation` need not be listed.
    """
    saved = checkpoint.state("model")
    _check_columns(model, checkpoint, saved.get("descriptions", {}))
    entries, extra, live = checkpoint.entries(MODEL), saved["extra"], fixed_state(model)
    elsewhere = {
        f"{path}.weight".removeprefix("."): (table.num_embeddings, table.embedding_dim)
        for path, table in model.named_modules(remove_duplicate=False)
        if isinstance(table, Table) and not len(table.weight)
    } | dict(elsewhere or {})
    shapes = {
        key: list(elsewhere.get(key, value.shape))
        for key, value in live.items()
        if key in entries and not key.endswith("_extra_state") and not is_lazy(value)
    }
    problems = {
        "it lacks": [k for k in live if not (k in entries or k in extra or is_lazy(live[k]))],
        "the model lacks": [key for key in (*entries, *extra) if key not in live],
        "shapes differ:": [
            f"{key} is {entries[key]['shape']} there and {shape} in the model"
            for key, shape in shapes.items()
            if shape != entries[key]["shape"]
        ],
        "tables differ:": misfits(model, checkpoint),
    }
    if found := [f"{what} {listing(keys, 3)}" for what, keys in problems.items() if keys]:
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} does not fit the model: {'; '.join(found)}. Build "
            "the model as it was, or use a new model_dir, with warm_start_from for what still fits."
        )


def _check_columns(
    model: nn.Module, checkpoint: SavedState, saved: Mapping[str, descriptions.Description]
) -> None:
    found = descriptions.summary(list(descriptions.changes(model, saved)))
    if not found and (stored := checkpoint.state(descriptions.COLUMNS)):
        # Without stored descriptions, only the columns' row ranges can be compared.
        live = descriptions.column_rows(model)
        moved = [name for name in stored | live if stored.get(name) != live.get(name)]
        found = listing(
            f"the column {name!r} has {_rows(stored.get(name))} in the checkpoint and "
            f"{_rows(live.get(name))} in the model"
            for name in moved
        )
    if found:
        raise CheckpointError(
            f"The checkpoint {checkpoint.path} does not fit the model: {found}. Its weights would "
            "be read for other values than they were trained on. Undo the change, or use a new "
            "model_dir and warm start from this one with warm_start_from; a te.VocabInfo carries "
            "weights over to a changed vocabulary."
        )


def _rows(rows: descriptions.RowRange | None) -> str:
    return "no weights" if rows is None else f"rows {rows[1]} to {rows[2] - 1} of {rows[0]}"
