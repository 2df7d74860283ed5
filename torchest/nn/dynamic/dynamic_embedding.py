"""`DynamicEmbedding`: the module in front of a `DynamicTable`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchest.core.checks import check_int
from torchest.core.errors import ConfigTypeError, InputError, ModelFnError
from torchest.core.keyed.keyed_rows import VALUES
from torchest.core.model_fn import FETCHED
from torchest.core.torch_internals import uncompiled
from torchest.nn.dynamic import own_loop, table_state
from torchest.nn.dynamic.dynamic_table import DynamicTable, IdGradients, TableSpec, distinct_ids
from torchest.nn.dynamic.first_values import FirstValues
from torchest.nn.embedding import RowlessWeight, is_allocation_deferred

_ID_TYPES = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint32,
    torch.uint16,
    torch.uint8,
)
_skips_state = contextvars.ContextVar("skips_state", default=False)


class FoundRows(NamedTuple):
    """The distinct ids of a call, where each of its ids is among them, and their rows.

    Attributes:
        waiting: Those that are only counted so far, if their gradients would go to a server.
    """

    ids: np.ndarray
    places: np.ndarray
    rows: torch.Tensor
    waiting: torch.Tensor | None = None


class TableCall(NamedTuple):
    """One call in training: its distinct ids, how often it has each, and their rows as a leaf."""

    ids: np.ndarray
    uses: np.ndarray
    rows: torch.Tensor

    def gradients(self) -> IdGradients | None:
        """Those of the ids that are not masked, if backward has reached the call."""
        if self.rows.grad is None:
            return None
        return IdGradients(self.ids, self.uses, self.rows.grad.cpu()).where(self.uses > 0)


class DynamicEmbedding(nn.Module):
    """An embedding table that is keyed by any int64. It has no size, and no two ids share a row.

    An id without a row reads as zeros, and only training makes rows. The gradients are sparse, so
    train it with SGD, Adagrad, SparseAdam or Ftrl. Parameter servers shard it by id.

    Args:
        embedding_dim: The width of a row.
        min_count: An id gets its row when it has been trained on this many times.
        steps_to_live: A row is dropped when this many steps in a row have not used it.
        max_rows: Past this number, the least recently used rows are dropped. This and
            `steps_to_live` also bound the counts of the ids that have no row yet.
        initializer: Fills a block of rows in place, as `nn.init.normal_` (the default) does. It
            must draw each value independently. A new row depends only on the seed and its id.

    Attributes:
        weight: What to give the optimizer. It holds rows only between backward and the update.
    """

    sparse = True

    def __init__(
        self,
        embedding_dim: int,
        min_count: int = 1,
        steps_to_live: int | None = None,
        max_rows: int | None = None,
        initializer: Callable[[torch.Tensor], Any] | None = None,
    ) -> None:
        super().__init__()
        check_int("embedding_dim", embedding_dim)
        check_policy(min_count, steps_to_live, max_rows)
        if not (initializer is None or callable(initializer)):
            raise ConfigTypeError(
                "The initializer of a dynamic table must be a function such as "
                f"torch.nn.init.normal_, but is a {type(initializer).__name__}. To start from "
                "given rows, use warm_start_from."
            )
        self.embedding_dim = embedding_dim
        self.weight = RowlessWeight(torch.empty(0, embedding_dim, device="cpu"))
        seed = int(torch.randint(2**62, (), device="cpu"))
        first_values = FirstValues(embedding_dim, initializer or nn.init.normal_, seed)
        spec = TableSpec(first_values, min_count, steps_to_live, max_rows)
        self.link = TableLink(DynamicTable(spec, self.weight), is_allocation_deferred())

    @property
    def num_rows(self) -> int:
        """How many ids have a row."""
        return len(self.link.local_table().rows)

    def ids(self) -> torch.Tensor:
        """The ids that have a row, in order."""
        return torch.from_numpy(np.sort(self.link.local_table().rows.ids))

    def forward(self, input: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The row of each id in `input`.

        Where `mask`, which has the shape of `input`, is False, there is no id: the result is
        zeros, and nothing is counted. Use that for padding.
        """
        if isinstance(input, torch.Tensor) and input.dtype == torch.uint64:
            raise InputError(
                "The ids of a dynamic table are signed, but these are uint64. Give it "
                "ids.view(torch.int64), which keeps them all apart."
            )
        if not isinstance(input, torch.Tensor) or input.dtype not in _ID_TYPES:
            found = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
            raise InputError(
                f"The ids of a dynamic table must be a tensor of integers, but are {found}. Read "
                "them as int64 from the start, since floats round large ids."
            )
        if mask is not None and (mask.dtype != torch.bool or mask.shape != input.shape):
            raise InputError(
                f"The mask of a dynamic table must be a bool tensor of shape {list(input.shape)}, "
                f"as the ids are, but is {mask.dtype} of shape {list(mask.shape)}."
            )
        if torch.compiler.is_exporting():
            rows = _search(*self.link.sorted_rows(), input)
        else:
            rows = uncompiled(self._look_up)(input, mask)
        return rows if mask is None else rows.masked_fill(~mask.unsqueeze(-1), 0)

    def extra_repr(self) -> str:
        spec = self.link.table.spec
        limits = f"steps_to_live={spec.steps_to_live}, max_rows={spec.max_rows}"
        return f"{self.embedding_dim}, min_count={spec.min_count}, {limits}"

    def _look_up(self, input: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        link, records = self.link, torch.is_grad_enabled() and self.weight.requires_grad
        trains = link.is_trained if link.in_step else records and self.training
        given = input.numpy(force=True).ravel().astype(np.int64, copy=False)
        ids, places, rows, waiting = link.read(given, trains)
        rows = rows.to(self.weight.device)
        if records:
            counted = places if mask is None else places[mask.numpy(force=True).ravel()]
            uses = np.bincount(counted, minlength=len(ids))
            setattr(rows.requires_grad_(), FETCHED, True)
            if not link.in_step:
                rows.register_post_accumulate_grad_hook(functools.partial(self._take, ids, uses))
            elif trains:
                link.calls.append(TableCall(ids, uses, rows))
        if waiting is not None:  # or their gradients would count toward the norm for clipping
            rows = rows.masked_fill(waiting.to(rows.device), 0)
        index = torch.from_numpy(places).to(rows.device)
        return rows.index_select(0, index).view(*input.shape, self.embedding_dim)

    def _take(self, ids: np.ndarray, uses: np.ndarray, rows: torch.Tensor) -> None:
        gradients, rows.grad = TableCall(ids, uses, rows).gradients(), None
        assert gradients is not None
        own_loop.accumulate(self.link.local_table(), gradients)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        table = self.link.table
        table.unstage()
        super()._apply(fn, recurse)
        table.weight, old = self.weight, table.rows.columns[VALUES]
        if old.dtype != self.weight.dtype:
            table.rows.set_column(VALUES, self.weight).tensor().copy_(old.tensor())
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not (_skips_state.get() or self.link.is_remote):
            state = table_state.state_of(self.link.table)
            destination.update({prefix + key: value for key, value in state.items()})

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        if _skips_state.get() or (self.link.is_remote and not own):
            return
        _, _, missing_keys, *_ = rest
        if missing := [prefix + key for key in table_state.KEYS if key not in own]:
            missing_keys += missing
        else:
            table_state.load(self.link.local_table(), own)


class TableLink:
    """What torchest's other parts use of a `DynamicEmbedding`.

    Attributes:
        table: The rows. It is empty if parameter servers hold them.
        is_remote: Whether they do.
        fetch: How the rows are read in that case.
        in_step: Whether an Estimator's step is under way.
        is_trained: Whether that step trains the table.
        calls: The calls in that step that can have a gradient.
        traced: What stands for the sorted ids and their rows while an export is traced.
    """

    def __init__(self, table: DynamicTable, is_remote: bool) -> None:
        self.table, self.is_remote = table, is_remote
        self.fetch: Callable[[np.ndarray, bool], FoundRows] | None = None
        self.in_step = self.is_trained = False
        self.calls: list[TableCall] = []
        self.traced: tuple[torch.Tensor, torch.Tensor] | None = None

    def local_table(self) -> DynamicTable:
        """`table`, if its rows are here."""
        if self.is_remote:
            raise ModelFnError(
                f"The rows of {self.table.name} are on the parameter servers, where only the "
                "Estimator changes them. To set them, use warm_start_from, and to see them all, "
                "use estimator.load_model()."
            )
        return self.table

    def read(self, given: np.ndarray, trains: bool) -> FoundRows:
        """The rows of the flat ids `given`. See `DynamicTable.read`."""
        if self.fetch is not None:
            return self.fetch(given, trains)
        ids, places = distinct_ids(given)
        return FoundRows(ids, places, self.table.read(ids, trains))

    def sorted_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids in order and their rows, as an export searches them. There is at least one."""
        if self.traced is not None:
            return self.traced
        store = self.table.rows
        if not len(store):
            like = self.table.weight
            return torch.zeros(1, dtype=torch.int64), like.new_zeros(1, like.shape[1])
        if (store.ids[1:] > store.ids[:-1]).all():  # as it is when it was just loaded
            return torch.from_numpy(store.ids), store.columns[VALUES].tensor()
        order = store.ids.argsort()
        return torch.from_numpy(store.ids[order]), store.columns[VALUES].take(order)


def _search(ids: torch.Tensor, rows: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    given = given.long().contiguous()
    places = torch.searchsorted(ids, given).clamp(max=ids.shape[0] - 1)
    return rows[places].masked_fill((ids[places] != given).unsqueeze(-1), 0)


def check_policy(min_count: int, steps_to_live: int | None, max_rows: int | None) -> None:
    """Refuses settings of admission and eviction that mean nothing."""
    check_int("min_count", min_count)
    check_int("steps_to_live", steps_to_live, optional=True)
    check_int("max_rows", max_rows, optional=True)


def dynamic_tables(model: nn.Module) -> dict[str, TableLink]:
    """The dynamic tables in `model`, by the names of their parameters."""
    return {
        f"{path}.weight".removeprefix("."): module.link
        for path, module in model.named_modules()
        if isinstance(module, DynamicEmbedding)
    }


@contextlib.contextmanager
def skipping_dynamic_tables() -> Iterator[None]:
    """In the block, a `state_dict` neither has nor needs them. Checkpoints store them apart."""
    token = _skips_state.set(True)
    try:
        yield
    finally:
        _skips_state.reset(token)


def fixed_state(model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    """`model.state_dict()` without the dynamic tables, which that would copy."""
    with skipping_dynamic_tables():
        return model.state_dict(keep_vars=keep_vars)
