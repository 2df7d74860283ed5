"""Deciding whose state a job continues from, when its replicas meet again after a fault.

Survivors can be one step apart, because an all-reduce may complete on some of them only. The one
that is furthest ahead has applied gradients that all replicas contributed to, so its step counts,
and every replica that is behind takes its state. No replica ever undoes an update.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchest.checkpoint import codec
from torchest.checkpoint.snapshot import Snapshot
from torchest.cluster.collectives.group import Group

_SCRATCH_BYTES = 2**26  # what a replica that only passes a state on holds of it at a time


class Position(NamedTuple):
    """How far a replica has come in a call. A later one compares as greater."""

    step: int
    epoch: int
    last_evaluated: int
    phase: int


@dataclass(frozen=True)
class Survivor:
    """What a replica that holds a state reports.

    Attributes:
        call_id: The call that the state belongs to.
        position: How far it has come.
        is_mid_step: Whether its hooks' `before_step` has run for the next step.
        is_saving: Whether it has yet to save or evaluate its last step.
        slot: Its rank in its last group, and that group's size.
        checksums: Of the parts of its state that replicas can hold differently, by name.
        differs: A part of the state that was seen to differ between replicas.
        chief_only: A part that only the chief has, and that changes between checkpoints.
        start_up: Why no replica can start up while the others do not.
    """

    call_id: str
    position: Position
    is_mid_step: bool = False
    is_saving: bool = False
    slot: tuple[int, int] = (0, 1)
    checksums: dict[str, int] | None = None
    differs: str | None = None
    chief_only: str | None = None
    start_up: str | None = None


@dataclass(frozen=True)
class Handover:
    """The decision, which every replica reaches alike.

    Attributes:
        source: The rank whose state counts, or None if all must go back to the last checkpoint.
        receivers: The ranks that take that state.
        keeps_input: Whether the others read on with the same slices of each batch.
        is_saving: Whether the last step is still to be saved or evaluated.
        remark: Why all go back although some have a state, or what the receivers lose.
    """

    source: int | None = None
    receivers: tuple[int, ...] = ()
    keeps_input: bool = False
    is_saving: bool = False
    remark: str | None = None


def plan_handover(reports: Sequence[Survivor | None], is_exact: bool) -> Handover:
    """Decides from each rank's report, which is None if it has no state.

    If `is_exact`, it goes back to the checkpoint rather than lose anything that a replica held.
    """
    survivors = {rank: report for rank, report in enumerate(reports) if report is not None}
    if not survivors:
        return Handover()
    if (chief := reports[0]) is not None:  # a frozen task may come back from an earlier call
        survivors = {rank: own for rank, own in survivors.items() if own.call_id == chief.call_id}
    furthest = max(own.position for own in survivors.values())
    current = {rank: own for rank, own in survivors.items() if own.position == furthest}
    source = min(current, key=lambda rank: current[rank].is_mid_step)
    receivers = tuple(rank for rank in range(len(reports)) if rank not in current)
    plan = Handover(
        source,
        receivers,
        keeps_input=all(own.slot == (rank, len(reports)) for rank, own in current.items()),
        is_saving=all(own.is_saving for own in current.values()),
    )
    if not receivers:
        return plan
    for own in survivors.values():
        if own.start_up and len(survivors) < len(reports):
            return Handover(remark=own.start_up)
        if own.chief_only and 0 in receivers:
            return Handover(remark=f"only the chief holds {own.chief_only}")
    if (part := _differing_part(list(current.values()))) is None:
        return plan
    remark = f"each replica holds its own version of {part}"
    return Handover(remark=remark) if is_exact or 0 in receivers else replace(plan, remark=remark)


def _differing_part(survivors: list[Survivor]) -> str | None:
    if seen := next((own.differs for own in survivors if own.differs), None):
        return seen
    comparable = [own for own in survivors if own.is_mid_step == survivors[0].is_mid_step]
    return first_difference([own.checksums or {} for own in comparable])


def first_difference(checksums: Sequence[dict[str, int]]) -> str | None:
    """The first part for which two replicas have different checksums."""
    pairs = (item for other in checksums[1:] for item in other.items())
    return next((part for part, value in pairs if checksums[0].get(part, value) != value), None)


def send_state(snapshot: Snapshot | None, group: Group, plan: Handover) -> Snapshot | None:
    """Sends the source's `snapshot`. All ranks call it, and the receivers get a copy."""
    assert plan.source is not None
    outline = None
    if snapshot is not None:
        entries = {section: snapshot.entries(section) for section in snapshot.sections}
        outline = snapshot.step, snapshot.values, entries
    step, values, entries = group.broadcast(outline, plan.source)  # type: ignore[misc]
    sections: dict[str, dict[str, torch.Tensor]] = {section: {} for section in entries}
    batch: list[torch.Tensor] = []
    held = 0
    for section, tensors in entries.items():
        for name, entry in tensors.items():
            if snapshot is None:
                tensor = torch.empty(entry["shape"], dtype=codec.dtype_of(entry["dtype"]))
            else:
                tensor = snapshot.sections[section][name].detach().cpu()
            if group.rank in plan.receivers:
                sections[section][name] = tensor
            batch.append(tensor)
            if (held := held + tensor.nbytes) > _SCRATCH_BYTES:
                group.broadcast_(batch, plan.source)
                batch, held = [], 0
    group.broadcast_(batch, plan.source)
    is_receiver = group.rank in plan.receivers
    return Snapshot(step, sections, values, path="of the running job") if is_receiver else None
