"""`FusedUpdate`: the clipping and the optimizers' update, as part of a compiled step."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchest.core.torch_internals import bare_step
from torchest.optim.update_rules import RULES, UpdateRule
from torchest.step.compiled.joint import Joint

# Every row of a table is visited, which up to this many values costs less than finding the few.
_LARGEST_TABLE = 2**18


class _Updated(NamedTuple):
    """A parameter that is updated: its gradient's number, its group's, and its slots' names."""

    gradient: int
    group: int
    rule: UpdateRule
    slots: tuple[str, ...]
    state: Any


class FusedUpdate:
    """Extends one `Joint`. Call `prepare` before each step, and trace `after` for each new key."""

    def __init__(self, optimizers: Sequence[Optimizer], max_norm: float | None) -> None:
        self._optimizers, self._max_norm = optimizers, max_norm
        steps = [bare_step(o) if type(o) in RULES else None for o in optimizers]
        self._are_unhooked = [step[1] if step else lambda: False for step in steps]
        self._layout: Any = None
        self._members: list[_Updated] | None = None
        self._settings: list[Any] = []
        self._numbers = torch.empty(0)
        self._key: Hashable = None

    def prepare(self, joint: Joint, inputs: Sequence[Tensor]) -> tuple[Hashable, list[Tensor]]:
        """A key for the code that this step needs, and its further inputs. None: it cannot."""
        if not all(is_unhooked() for is_unhooked in self._are_unhooked):
            return None, []
        groups = [(own, group) for own in self._optimizers for group in own.param_groups]
        settings = [RULES[type(own)].settings(group) for own, group in groups]
        layout = [[id(own.state), *map(id, group["params"])] for own, group in groups]
        if None in settings:
            return None, []
        weights = [inputs[gradient.place] for gradient in joint.gradients]
        if settings != self._settings or layout != self._layout:
            self._take(joint, weights, groups, settings, layout)
        if self._members is None:
            return None, []
        tensors = [self._numbers]
        for member in self._members:
            state = member.state[weight := weights[member.gradient]]
            if len(state) < len(member.slots):
                state.update(member.rule.first_state(groups[member.group][1], weight) | state)
            tensors += map(state.__getitem__, member.slots)
        return self._key, tensors

    def after(
        self, joint: Joint, inputs: Sequence[Tensor], results: list[Tensor], own: Sequence[Tensor]
    ) -> list[Tensor]:
        """Updates `inputs` and its `own` in place, unless the loss is not finite."""
        assert self._members is not None
        numbers, slots = iter(own[0]), iter(own[1:])
        settings = [
            {name: number if value or name == "lr" else None for (name, value), number in pairs}
            for pairs in (zip(group.items(), numbers, strict=False) for group in self._settings)
        ]
        parts, gradients, is_finite = (
            iter(range(joint.outputs, len(results))),
            [],
            results[0].isfinite(),
        )
        for place, is_sparse, padding in joint.gradients:
            at, weight = next(parts), inputs[place]
            dense, applies = results[at], is_finite
            if is_sparse:
                ids, at = results[at][0], next(parts)
                dense = torch.zeros_like(weight).index_add(0, ids, results[at])
                is_used = torch.zeros(len(weight), dtype=torch.bool)
                is_used[ids] = ids != (-1 if padding is None else padding)
                applies = is_used[:, None] & is_finite
            gradients.append((at, weight, dense, applies))
        updated = [gradients[member.gradient] for member in self._members]
        factor = self._clipping([dense for _, _, dense, _ in updated])
        for member, (at, weight, dense, applies) in zip(self._members, updated, strict=True):
            if factor is not None:
                dense, results[at] = dense * factor, results[at] * factor
            olds = [weight, *(next(slots) for _ in member.slots)]
            news = member.rule.apply(settings[member.group], dense, *olds)
            for old, new in zip(olds, news, strict=True):
                old.copy_(torch.where(applies, new, old))
        return results

    def _clipping(self, gradients: list[Tensor]) -> Tensor | None:
        if self._max_norm is None or not gradients:
            return None
        norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
        return (self._max_norm / (norm + 1e-6)).clamp(max=1.0)

    def _take(
        self, joint: Joint, weights: list[Tensor], groups: list[Any], settings: Any, layout: Any
    ) -> None:
        """Takes in new settings or new groups."""
        values = [value for group in settings for value in group.values()]
        zeros = tuple(not v and name != "lr" for group in settings for name, v in group.items())
        if layout != self._layout or self._key is None or zeros != self._key[0]:  # type: ignore[index]
            self._members = _members(joint, weights, groups)
            self._key = zeros, tuple(member[:4] for member in self._members or ())
        self._settings, self._layout = settings, layout
        self._numbers = torch.tensor(values, dtype=torch.float64)


def _members(joint: Joint, weights: list[Tensor], groups: list[Any]) -> list[_Updated] | None:
    numbers, found = {id(weight): number for number, weight in enumerate(weights)}, []
    for index, (optimizer, group) in enumerate(groups):
        rule = RULES[type(optimizer)]
        for weight in group["params"]:
            if (number := numbers.get(id(weight))) is None:
                continue
            is_sparse = joint.gradients[number].is_sparse
            if is_sparse and not (rule.takes_sparse and weight.numel() <= _LARGEST_TABLE):
                return None
            slots = tuple(rule.first_state(group, torch.empty(0)))
            found.append(_Updated(number, index, rule, slots, optimizer.state))
    is_plain = all(weight.dtype in (torch.float32, torch.float64) for weight in weights)
    return found if is_plain and len({m.gradient for m in found}) == len(found) else None
