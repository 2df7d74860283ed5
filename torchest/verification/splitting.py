"""Comparing whole batches with the same batches in parts, and explaining a difference."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from torchest.step import split_checks
from torchest.verification.recorder import Step, Trace
from torchest.verification.report import Result

Sketches = Mapping[str, torch.Tensor]

# Float32 rounding stays near 1e-6. A ReLU whose input rounds to the other side of 0 moves a
# gradient by more, but only now and then, so a small difference must be seen twice.
_SMALL, _LARGE = 1e-3, 2e-2
_LOSS = 1e-4
_COARSE = 50  # how much more half precision may differ
_FLOOR = 1e-2  # near-zero gradients are compared against this fraction of the total norm


class _Gap(NamedTuple):
    size: float
    subject: str
    step: Step


def check_split(whole: Trace, split: Trace, how: str, halves: Trace | None = None) -> Result:
    """Compares two dry trials. `how` says how `split` ran, as in "on 2 replicas".

    If `split` ran on replicas, `halves` is the trial in micro-batches, which helps to explain.
    """
    if split.error is not None:
        if split.is_refused:
            return "skip", f"The job is refused {how}. {split.error}"
        step = whole.steps[0].number + len(split.steps)
        return "FAIL", f"The job fails {how}, at step {step}. {split.error}"
    gap, largest = _gap(whole, split)
    if gap is None:
        return "ok", (
            f"{how.capitalize()}, the losses and gradients are those of whole batches, to "
            f"{max(largest, 1e-7):.0e}."
        )
    found = f"{how.capitalize()}, step {gap.step.number} has {gap.subject}."
    if known := [text for source, text in split.warnings if source == split_checks.__name__]:
        return "FAIL", f"{found} {known[0]}"
    if any(step.draws for step in whole.steps):
        return "skip", (
            "model_fn draws random numbers other than torch's dropout and Gaussian noise, and each "
            "part of a batch gets its own. To have this checked, draw them for each row in the "
            "input."
        )
    if halves is None or halves.error is not None:
        return "FAIL", f"{found} {_cause(whole, gap)}"
    if (also := _gap(whole, halves)[0]) is not None:
        return "FAIL", f"{found} {_cause(whole, also)}"
    if [step.all_batches for step in split.steps] != [step.all_batches for step in halves.steps]:
        return "FAIL", (
            f"{found} Each replica collates and maps its own rows, and gets other values that way. "
            "Mask the padding in the model and in the loss if rows are padded. If the input uses "
            "statistics of the batch, compute them beforehand. If it draws random numbers, draw "
            "them for each row with torch.rand and its like, or accept that and skip this check."
        )
    return "FAIL", (
        f"{found} model_fn or a hook probably depends on which replica runs it, or on how many "
        "there are. torchest itself averages the loss and the gradients over the replicas."
    )


def _gap(whole: Trace, split: Trace) -> tuple[_Gap | None, float]:
    """The first difference that rounding does not explain, and the largest of all."""
    slack = _COARSE if whole.is_coarse else 1
    suspects, largest = [], 0.0
    for one, other in zip(whole.steps, split.steps, strict=False):
        scale = max(abs(one.loss), _FLOOR)
        if (size := abs(one.loss - other.loss) / scale) > _LOSS * slack:
            return _Gap(size, f"a loss of {other.loss:.6g} for {one.loss:.6g}", other), size
        gaps = [
            _farthest(one.gradients, other.gradients, "a gradient", other, _FLOOR),
            _farthest(one.state, other.state, "a value", other, 0.0),
        ]
        largest = max(largest, size, *(gap.size for gap in gaps))
        if found := next((gap for gap in gaps if gap.size > _SMALL * slack), None):
            suspects.append(found)
            if len(suspects) > 1 or found.size > min(_LARGE * slack, 0.25):
                return suspects[0], largest
    return None, largest


def _farthest(one: Sketches, other: Sketches, what: str, step: Step, floor: float) -> _Gap:
    least = max(floor * float(_joined(one, one).norm()), 1e-12)
    sizes = {}
    for name in {**one, **other}:
        ours, theirs = _joined(one, {name: one.get(name, other.get(name))}), other.get(name, 0)
        sizes[name] = float((ours - theirs).nan_to_num(0).norm()) / max(float(ours.norm()), least)
    name = max(sizes, key=sizes.__getitem__, default="")
    size = sizes.get(name, 0.0)
    amount = f"{size:.1%}" if size < 10 else "a large factor"
    return _Gap(size, f"{what} of {name!r} that is off by {amount}", step)


def _joined(sketches: Sketches, like: Mapping[str, torch.Tensor | None]) -> torch.Tensor:
    """`sketches` as one vector, with zeros for those in `like` that it lacks."""
    parts = [sketches.get(k, torch.zeros_like(v)) for k, v in like.items() if v is not None]
    return torch.cat([torch.zeros(0, dtype=torch.float64), *parts]).nan_to_num(0, 0, 0)


def _cause(whole: Trace, gap: _Gap) -> str:
    """Explains a difference: either the parts are weighted wrongly, or rows are coupled.

    If rows are independent, the gradient of the whole batch is some weighted sum of the gradients
    of its parts, however wrongly those were weighted.
    """
    step = gap.step
    wanted = next(own for own in whole.steps if own.number == step.number).gradients
    target, total = _joined(wanted, wanted), _joined(step.gradients, wanted)

    def is_made_of(*vectors: torch.Tensor) -> bool:
        basis = torch.stack(vectors, dim=1)
        weights = torch.linalg.lstsq(basis, target[:, None], driver="gelsd").solution
        return bool((basis @ weights - target[:, None]).norm() <= 0.1 * (total - target).norm())

    if gap.subject.startswith("a value"):
        return (
            "A layer or a hook changes it from the rows that it is given. Change it in a hook, "
            "from run.loss or from values that all_reduce has combined."
        )
    if torch.allclose(total * len(step.rows), target, 0, 0.2 * float(target.abs().max())):
        return (
            "The loss is probably a sum over the rows, but is combined as a mean. Return "
            'te.EstimatorSpec(..., loss_reduction="sum").'
        )
    if step.is_summed:
        return (
            "The loss is declared a sum over the rows, but probably has a term that is not, such "
            "as a penalty on the weights, which each part of the batch then adds again. Use the "
            "optimizer's weight_decay, or scale that term by the number of rows."
        )
    if is_made_of(total, *(_joined(partial, wanted) for partial in step.partial_sums)):
        if step.has_loss_weight:
            return (
                "loss_weight is probably not the count that the loss is a mean over. Correct it, "
                "or leave it out if the loss is a mean over the rows."
            )
        return (
            "The loss is probably a mean over something other than the rows, such as tokens or "
            "weights. Give their count or sum: te.EstimatorSpec(..., loss_weight=...)."
        )
    return (
        "The model or the loss probably couples the rows of a batch, as batch statistics and "
        "in-batch negatives do, or adds up means over different counts. On replicas, gather the "
        "rows with te.distribute.get_replica_context().all_gather. Micro-batches cannot serve."
    )
