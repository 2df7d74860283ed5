"""Saving and restoring optimizers and schedulers.

State is stored by parameter name, so that any process can load any part of it. Settings are stored
twice: as first built, and as they were at the save. If the factories now build a setting
differently, the user has changed it and the new value wins. All others resume from the checkpoint.
A changed schedule is replayed from the start up to the current step.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from torchest.checkpoint import codec
from torchest.checkpoint.layout import OPTIMIZER
from torchest.checkpoint.snapshot import SavedState
from torchest.core.errors import CheckpointError, ModelFnError
from torchest.core.logs import warn_once
from torchest.optim.lr_schedulers import LRSchedulers
from torchest.optim.modes import swapped_parameters
from torchest.state.model_state import read_like

Slots = dict[str, dict[str, Any]]  # parameter name -> slot name -> value
SHARED = "*"  # the pseudo-parameter for optimizer state that is stored under string keys
_TRAINING_VALUE = "(training value)"  # the slot for a parameter that is swapped to evaluate
_NEW_SCHEDULE = (
    "The checkpoint was trained without this %s, so its schedule starts at step %d. For one that "
    "counts from step 0, step it with each step and let the lr_scheduler factory take total_steps."
)
_RATES = ("base_lrs", "_last_lr")  # what a scheduler copies from its optimizer


def slot_key(optimizer: str, parameter: str, slot: str) -> str:
    """The name of one of an optimizer's tensors in a checkpoint."""
    return f"{optimizer}/{parameter}/{slot}"


def split_slots(name: str, slots: Slots) -> tuple[dict[str, torch.Tensor], Slots]:
    """The dense tensors among the optimizer `name`'s slots, by their keys, and the other values."""
    tensors: dict[str, torch.Tensor] = {}
    rest: Slots = {}
    for parameter, values in slots.items():
        for slot, value in values.items():
            if isinstance(value, torch.Tensor) and not value.is_sparse:
                tensors[slot_key(name, parameter, slot)] = value
            else:
                rest.setdefault(parameter, {})[slot] = value
    return tensors, rest


def tensors_in(slot: Any) -> Iterator[torch.Tensor]:
    """The tensors that an optimizer's `slot` is or holds, as in a list of preconditioners."""
    if isinstance(slot, torch.Tensor):
        yield slot
    elif isinstance(slot, dict | list | tuple | deque):
        for item in slot.values() if isinstance(slot, dict) else slot:
            yield from tensors_in(item)


def stored_slots(checkpoint: SavedState, name: str) -> dict[str, list[str]]:
    """The slots of each parameter that `checkpoint` holds as tensors, for the optimizer `name`."""
    found: dict[str, list[str]] = {}
    for key in checkpoint.entries(OPTIMIZER):
        if key.startswith(f"{name}/"):
            parameter, _, slot = key.removeprefix(f"{name}/").rpartition("/")
            found.setdefault(parameter, []).append(slot)
    return found


def load_slots(
    checkpoint: SavedState,
    name: str,
    others: Slots,
    parameter: str,
    stored: Any = None,
    like: Any = None,
) -> dict[str, Any]:
    """All slots of one parameter: its tensors, by the names in `stored`, and its `others`.

    If the parameter is given as `like` and is sharded, so are they.
    """
    names = (stored_slots(checkpoint, name) if stored is None else stored).get(parameter, ())
    tensors = {
        s: read_like(checkpoint, OPTIMIZER, slot_key(name, parameter, s), like) for s in names
    }
    return {**others.get(parameter, {}), **tensors}


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The settings of each parameter group."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


class OptimizerState:
    """Saves and restores optimizers and their schedulers. Make it right after they are built."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: dict[str, Optimizer],
        schedules: LRSchedulers,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self._schedules, self._scaler = schedules, scaler
        self._names = {id(p): name for name, p in model.named_parameters()}
        self._built = {name: copy.deepcopy(self._settings(name)) for name in optimizers}
        self._built_slots = {name: {*o.state_dict()["state"]} for name, o in optimizers.items()}

    def members(self, name: str) -> list[list[str]]:
        """The names of the parameters in each group of an optimizer."""
        groups = self._optimizers[name].param_groups
        if any(id(p) not in self._names for group in groups for p in group["params"]):
            raise ModelFnError(
                f"The optimizer {name!r} was given parameters that the model factory did not "
                "build, so they cannot be saved. Build them there, frozen, and unfreeze them later."
            )
        return [[self._names[id(p)] for p in group["params"]] for group in groups]

    def capture(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The optimizers' live tensors, and the rest of their state."""
        tensors, optimizers = {}, {}
        for name, optimizer in self._optimizers.items():
            members, state = self.members(name), optimizer.state_dict()
            order = [parameter for group in members for parameter in group]
            slots: Slots = {}
            for key, value in state["state"].items():
                if isinstance(key, int):
                    slots[order[key]] = dict(value)
                else:
                    slots.setdefault(SHARED, {})[key] = value
            for parameter in swapped_parameters([optimizer]):
                own_slots = slots.setdefault(self._names[id(parameter)], {})
                own_slots[_TRAINING_VALUE] = parameter.detach()
            own, rest = split_slots(name, slots)
            tensors.update(own)
            optimizers[name] = {
                "type": type(optimizer).__name__,
                "members": members,
                "built": self._built[name],
                "settings": self._settings(name),
                "slots": rest,
                "extra": {k: v for k, v in state.items() if k not in ("state", "param_groups")},
                "scheduled": self._schedules.counts.get(name),
            }
        scaler = self._scaler.state_dict() if self._scaler else None
        schedules = self._schedules.state_dict()
        return tensors, {"optimizers": optimizers, "scaler": scaler, "schedules": schedules}

    def restore(self, checkpoint: SavedState, *, slots: bool = True) -> None:
        """Loads what `capture` returned. If not `slots`, it loads only the settings."""
        saved, schedules = checkpoint.state("training"), self._schedules
        for name, optimizer in self._optimizers.items():  # groups that hooks have added since
            del optimizer.param_groups[len(self._built[name]["groups"]) :]
        self._check_fit(saved["optimizers"], checkpoint.path)
        is_stretched = saved["schedules"].get("total_steps") not in (None, schedules.total_steps)
        for name, optimizer in self._optimizers.items():
            own, built = saved["optimizers"][name], self._built[name]
            replayed = self._replay_schedule(name, own, is_stretched, checkpoint.step)
            self._add_groups(name, own)
            _drop_orphaned_slots(optimizer)
            state = {**optimizer.state_dict(), **own.get("extra", {})}
            both = zip(own["built"]["groups"], built["groups"], strict=False)
            saved_groups = own["settings"]["groups"]
            for group, settings in zip(state["param_groups"], saved_groups, strict=True):
                versions = next(both, None)  # None for a group that a hook added
                group.update(settings if versions is None else _merge_group(settings, *versions))
            self._load(name, state, own["slots"], checkpoint if slots else None)
            for group, scheduled in zip(optimizer.param_groups, replayed or (), strict=False):
                group.update(scheduled)
            if replayed is None:
                self._restore_scheduler(name, own)
        if self._scaler and saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        schedules.load_state_dict(saved["schedules"])

    def _add_groups(self, name: str, saved: dict[str, Any]) -> None:
        """Adds the parameter groups that were added during training."""
        optimizer, model = self._optimizers[name], self._model
        groups = list(zip(saved["members"], saved["settings"]["groups"], strict=True))
        for members, settings in groups[len(optimizer.param_groups) :]:
            parameters = [model.get_parameter(member) for member in members]
            is_named = "param_names" in optimizer.param_groups[0]
            given = list(zip(members, parameters, strict=True)) if is_named else parameters
            optimizer.add_param_group({**settings, "params": given})

    def _load(
        self, name: str, state: dict[str, Any], others: Slots, checkpoint: SavedState | None
    ) -> None:
        optimizer = self._optimizers[name]
        if checkpoint is None:
            optimizer.load_state_dict(state)
            return
        state["state"] = {k: v for k, v in state["state"].items() if k in self._built_slots[name]}
        stored, loaded = stored_slots(checkpoint, name), {}
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for number, parameter in enumerate(parameters):
            slots = load_slots(
                checkpoint, name, others, self._names[id(parameter)], stored, parameter
            )
            if _TRAINING_VALUE in slots:
                parameter.detach().copy_(slots.pop(_TRAINING_VALUE))
            if slots:
                state["state"][number] = loaded[parameter] = slots
        state["state"].update(load_slots(checkpoint, name, others, SHARED, stored))
        optimizer.load_state_dict(state)
        for parameter, slots in loaded.items():
            _undo_casts(parameter, slots, optimizer.state.get(parameter, {}))

    def _replay_schedule(
        self, name: str, saved: dict[str, Any], is_stretched: bool, step: int
    ) -> list[dict[str, Any]] | None:
        """Steps a changed scheduler to where the old one was. Returns the settings that it made."""
        schedules, then, now = self._schedules, saved["built"], self._built[name]
        scheduler = schedules.schedulers.get(name)
        if scheduler is None:
            return None
        if then["scheduler_type"] != now["scheduler_type"]:
            if schedules.follows_global_step and not isinstance(scheduler, ReduceLROnPlateau):
                return self._fast_forward(name, step)
            if step:
                warn_once(__name__, _NEW_SCHEDULE % (now["scheduler_type"], step))
            return None
        reached = saved["settings"]["scheduler"]
        count = saved.get("scheduled") or max(0, reached.get("last_epoch", 0))
        schedules.counts[name] = count
        before, after = _without_rates(then["scheduler"]), _without_rates(now["scheduler"])
        is_changed = is_stretched or before != after
        if isinstance(scheduler, LambdaLR) and not is_changed:  # its functions are not saved
            epoch, bases, lasts = reached["last_epoch"], reached["base_lrs"], reached["_last_lr"]
            rates = zip(bases, scheduler.lr_lambdas, lasts, strict=False)
            is_changed = any(base * factor(epoch) != last for base, factor, last in rates)
        if not is_changed or isinstance(scheduler, ReduceLROnPlateau):
            return None
        return self._fast_forward(name, count)

    def _fast_forward(self, name: str, count: int) -> list[dict[str, Any]]:
        schedules, now = self._schedules, self._built[name]
        schedules.counts[name] = count
        for _ in range(count):
            schedules.schedulers[name].step()
        groups = hyperparameters(self._optimizers[name])
        return [
            {k: v for k, v in group.items() if k == "lr" or _differ(v, built.get(k))}
            for group, built in zip(groups, now["groups"], strict=False)
        ]

    def _settings(self, name: str) -> dict[str, Any]:
        scheduler = self._schedules.schedulers.get(name)
        return {
            "groups": hyperparameters(self._optimizers[name]),
            "scheduler_type": None if scheduler is None else type(scheduler).__name__,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
        }

    def _restore_scheduler(self, name: str, saved: dict[str, Any]) -> None:
        then, now = saved["built"], self._built[name]
        scheduler = self._schedules.schedulers.get(name)
        if then["scheduler_type"] != now["scheduler_type"]:  # it starts afresh, or is gone
            groups = self._optimizers[name].param_groups
            for group, built in zip(groups, now["groups"], strict=False):
                group.update(copy.deepcopy(built))
        elif scheduler is not None:
            versions = saved["settings"]["scheduler"], then["scheduler"], now["scheduler"]
            scheduler.load_state_dict(copy.deepcopy(_merge(*versions)))

    def _check_fit(self, saved: dict[str, Any], path: str) -> None:
        then = {name: own["type"] for name, own in saved.items()}
        now = {name: type(optimizer).__name__ for name, optimizer in self._optimizers.items()}
        if then != now or not all(_begins_with(saved[name], self.members(name)) for name in now):
            what = f"it has {then}, not {now}" if then != now else "its parameter groups differ"
            raise CheckpointError(
                f"The checkpoint {path} does not fit the optimizer: {what}. Build the optimizer as "
                "it was, or use a new model_dir and pass this one as warm_start_from."
            )


@contextlib.contextmanager
def skipping_known_groups(optimizers: Collection[Optimizer]) -> Iterator[None]:
    """Makes `add_param_group` ignore restored groups, which a hook's `begin` may add again."""

    def skipping(optimizer: Optimizer, add: Any) -> Any:
        known = [{id(p) for p in group["params"]} for group in optimizer.param_groups]

        def add_param_group(group: dict[str, Any]) -> None:
            given = group["params"]
            given = [given] if isinstance(given, torch.Tensor) else list(given)
            if {id(p[1] if isinstance(p, tuple) else p) for p in given} not in known:
                add({**group, "params": given})

        return add_param_group

    for optimizer in optimizers:
        vars(optimizer)["add_param_group"] = skipping(optimizer, optimizer.add_param_group)
    try:
        yield
    finally:
        for optimizer in optimizers:
            del vars(optimizer)["add_param_group"]


def _drop_orphaned_slots(optimizer: Optimizer) -> None:
    members = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for key in [k for k in optimizer.state if torch.is_tensor(k) and id(k) not in members]:
        del optimizer.state[key]


def _begins_with(saved: dict[str, Any], members: list[list[str]]) -> bool:
    """Whether `members` are the saved groups, apart from any that were added during training."""
    first = saved["members"][: max(len(members), len(saved["built"]["groups"]))]
    return [set(group) for group in first] == [set(group) for group in members]


def _undo_casts(parameter: torch.Tensor, saved: dict[str, Any], live: dict[str, Any]) -> None:
    """Restores each slot's dtype, which torch casts on load, and matches the parameter's layout."""
    for slot, value in saved.items():
        cast = live.get(slot)
        if not (isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor)):
            continue
        if value.shape == parameter.shape and not (value.is_sparse or parameter.is_contiguous()):
            # Fused kernels need the same memory layout as the parameter.
            live[slot] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        elif cast.dtype != value.dtype and slot != "step":
            live[slot] = value.to(cast.device)


def _without_rates(scheduler: dict[str, Any]) -> Any:
    return codec.encode({key: value for key, value in scheduler.items() if key not in _RATES})


def _differ(first: Any, second: Any) -> bool:
    return bool(codec.encode(first) != codec.encode(second))


def _merge(saved: Any, then: Any, now: Any) -> Any:
    """A three-way merge: `saved`, except where `now` differs from `then`."""
    if not _differ(then, now):
        return saved
    if all(type(version) is dict for version in (saved, then, now)):
        kept = {k: _merge(saved[k], then[k], now[k]) for k in saved if k in then and k in now}
        return {**saved, **now, **kept}
    if all(type(v) is list and len(v) == len(now) for v in (saved, then, now)):
        return [_merge(*versions) for versions in zip(saved, then, now, strict=True)]
    return now


def _merge_group(saved: dict[str, Any], then: dict[str, Any], now: dict[str, Any]) -> Any:
    merged = _merge(saved, then, now)
    old, new = (group.get("initial_lr", group.get("lr")) for group in (then, now))
    if old and new is not None and saved.get("lr") != then.get("lr"):
        merged = {**merged, "lr": saved["lr"] * (new / old)}  # keep the schedule's decay factor
    return merged
