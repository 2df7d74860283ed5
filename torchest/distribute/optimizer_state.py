"""Optimizers and schedulers into and out of a checkpoint.

State is stored by parameter name, so that any process can load any part of it. Settings are stored
twice, as they were built and as they had become. One that the factories now build differently was
changed by the user and takes effect; every other continues from the checkpoint.
"""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch.optim import Optimizer

from torchest.checkpoint import codec
from torchest.checkpoint.layout import OPTIMIZER
from torchest.checkpoint.reading import Checkpoint
from torchest.core.errors import CheckpointError
from torchest.distribute.learner import Learner

Slots = dict[str, dict[str, Any]]  # parameter name -> slot name -> value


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


def stored_slots(checkpoint: Checkpoint, name: str) -> dict[str, list[str]]:
    """The slots of each parameter that `checkpoint` holds as tensors, for the optimizer `name`."""
    found: dict[str, list[str]] = {}
    for key in checkpoint.entries(OPTIMIZER):
        if key.startswith(f"{name}/"):
            parameter, _, slot = key.removeprefix(f"{name}/").rpartition("/")
            found.setdefault(parameter, []).append(slot)
    return found


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The settings of each parameter group."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


class OptimizerState:
    """Saves and restores the optimizers of a `learner` that has just been built."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._names = {id(p): name for name, p in learner.model.named_parameters()}
        self._built = {name: copy.deepcopy(self._settings(name)) for name in learner.optimizers}

    def members(self, name: str) -> list[list[str]]:
        """The names of the parameters in each group of an optimizer."""
        groups = self._learner.optimizers[name].param_groups
        return [[self._names[id(p)] for p in group["params"]] for group in groups]

    def capture(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The optimizers' live tensors, and the rest of their state."""
        learner, tensors, optimizers = self._learner, {}, {}
        for name, optimizer in learner.optimizers.items():
            members = self.members(name)
            order = [parameter for group in members for parameter in group]
            slots = {order[i]: values for i, values in optimizer.state_dict()["state"].items()}
            own, rest = split_slots(name, slots)
            tensors.update(own)
            optimizers[name] = {
                "type": type(optimizer).__name__,
                "members": members,
                "built": self._built[name],
                "settings": self._settings(name),
                "slots": rest,
            }
        scaler = learner.scaler.state_dict() if learner.scaler else None
        schedules = learner.schedules.state_dict()
        return tensors, {"optimizers": optimizers, "scaler": scaler, "schedules": schedules}

    def restore(self, saved: dict[str, Any], path: str, checkpoint: Checkpoint | None) -> None:
        """Loads what `capture` returned. Without `checkpoint`, it loads the settings alone."""
        learner = self._learner
        self._check_fit(saved["optimizers"], path)
        for name, optimizer in learner.optimizers.items():
            own, built = saved["optimizers"][name], self._built[name]
            state = optimizer.state_dict()
            both = zip(
                own["settings"]["groups"], own["built"]["groups"], built["groups"], strict=True
            )
            for group, versions in zip(state["param_groups"], both, strict=True):
                group.update(_merge_group(*versions))
            if checkpoint is not None:
                stored = stored_slots(checkpoint, name)
                order = [parameter for group in self.members(name) for parameter in group]
                for number, parameter in enumerate(order):
                    slots = dict(own["slots"].get(parameter, {}))
                    for slot in stored.get(parameter, ()):
                        slots[slot] = checkpoint.tensor(OPTIMIZER, slot_key(name, parameter, slot))
                    if slots:
                        state["state"][number] = slots
            optimizer.load_state_dict(state)
            self._restore_scheduler(name, own)
        if learner.scaler and saved["scaler"]:
            learner.scaler.load_state_dict(saved["scaler"])
        learner.schedules.load_state_dict(saved["schedules"])

    def _settings(self, name: str) -> dict[str, Any]:
        scheduler = self._learner.schedules.schedulers.get(name)
        return {
            "groups": hyperparameters(self._learner.optimizers[name]),
            "scheduler_type": None if scheduler is None else type(scheduler).__name__,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
        }

    def _restore_scheduler(self, name: str, saved: dict[str, Any]) -> None:
        then, now = saved["built"], self._built[name]
        scheduler = self._learner.schedules.schedulers.get(name)
        if then["scheduler_type"] != now["scheduler_type"]:  # it starts afresh, or is gone
            groups = self._learner.optimizers[name].param_groups
            for group, built in zip(groups, now["groups"], strict=True):
                group.update(copy.deepcopy(built))
        elif scheduler is not None:
            versions = saved["settings"]["scheduler"], then["scheduler"], now["scheduler"]
            scheduler.load_state_dict(copy.deepcopy(_merge(*versions)))

    def _check_fit(self, saved: dict[str, Any], path: str) -> None:
        optimizers = self._learner.optimizers
        then = {name: own["type"] for name, own in saved.items()}
        now = {name: type(optimizer).__name__ for name, optimizer in optimizers.items()}
        regrouped = [
            name
            for name in then.keys() & now.keys()
            if _as_sets(saved[name]["members"]) != _as_sets(self.members(name))
        ]
        if then != now or regrouped:
            what = f"it has {then}, not {now}" if then != now else "its parameter groups differ"
            raise CheckpointError(
                f"The checkpoint {path} does not fit the optimizer: {what}. Build the optimizer as "
                "it was, or use a new model_dir and pass this one as warm_start_from."
            )


def _as_sets(groups: Collection[Collection[str]]) -> list[set[str]]:
    return [set(group) for group in groups]


def _merge(saved: Any, then: Any, now: Any) -> Any:
    """`saved`, but for the parts that are built differently `now` than they were `then`."""
    if codec.encode(then) == codec.encode(now):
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
        merged = {**merged, "lr": saved["lr"] * (new / old)}  # as far down its schedule as it was
    return merged
