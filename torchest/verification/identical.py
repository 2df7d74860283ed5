"""Comparing two runs that must agree bit for bit. The first difference suggests the cause."""

from collections.abc import Mapping
from typing import Any

from torchest.core.errors import listing
from torchest.verification.recorder import Step, Trace
from torchest.verification.report import Result

_UNSEEDED = (
    "randomness that random_seed does not reach, such as np.random.default_rng() with no seed, "
    "the clock, or the order of a set"
)
_SAVE_IT = (
    "Keep it in a buffer of the model, give the hook state_dict and load_state_dict, or compute "
    "it from global_step."
)
_ON_GPU = " On a GPU it can also be a kernel: set RunConfig(deterministic=True)."


def check_repeat(first: Trace, second: Trace) -> Result:
    """Compares two runs of one job from its start."""
    if names := _differing(first.start, second.start):
        return "FAIL", (
            f"Two runs start from different weights ({names}). The model factory has {_UNSEEDED}. "
            "Seed it, or draw with torch."
        )
    for one, other in zip(first.steps, second.steps, strict=False):
        if (difference := _first_difference(one, other)) is None:
            continue
        stage, subject = difference
        if stage == "input":
            cause = f"The input is unseeded: it has {_UNSEEDED}. Seed or sort that."
        elif stage == "rates":
            cause = f"A scheduler or a hook sets them from {_UNSEEDED}. Use the global step."
        else:
            culprit = "The optimizer or a hook" if stage == "update" else "model_fn"
            cause = f"{culprit} has {_UNSEEDED}. Draw with torch.rand and its like."
            cause += _ON_GPU if first.on_gpu else ""
        return "FAIL", f"Two runs differ at step {one.number}, in {subject}. {cause}"
    if len(first.steps) != len(second.steps):
        return "FAIL", (
            f"One run ended after {len(first.steps)} steps, and another after "
            f"{len(second.steps)}. The input or a hook has {_UNSEEDED}. Seed that."
        )
    return "ok", f"Two runs of {len(first.steps)} steps are identical."


def check_resume(whole: Trace, resumed: Trace) -> Result:
    """Compares a run with one that resumed from its checkpoint, in another process."""
    steps = {step.number: step for step in whole.steps}
    pairs = [(steps[step.number], step) for step in resumed.steps if step.number in steps]
    if not pairs:
        return "FAIL", (
            "The resumed job took none of the steps that were left. Its input or a hook depends "
            f"on state that no checkpoint holds. {_SAVE_IT}"
        )
    saved = pairs[0][0].number - 1
    lost = _differing(pairs[0][0].attributes, pairs[0][1].attributes)
    for one, other in pairs:
        if (difference := _first_difference(one, other)) is None:
            continue
        stage, subject = difference
        if stage == "input":
            cause = (
                "The input keeps state of its own from batch to batch, such as a generator in "
                "a Dataset or a collate_fn. Draw with torch.rand and its like, which are seeded "
                "for each batch."
            )
        elif lost:
            cause = f"State outside the model is lost, as no checkpoint holds {lost}. {_SAVE_IT}"
        elif stage in ("rates", "update"):
            cause = (
                "An optimizer, a scheduler or a hook keeps state outside its state_dict. Add it "
                "there, and restore it in load_state_dict."
            )
        else:
            cause = (
                "model_fn depends on state outside the model, such as a counter, a running mean "
                f"or a random generator of its own. {_SAVE_IT}"
            )
        found = f"Resumed from step {saved}, the job differs at step {one.number}"
        return "FAIL", f"{found}, in {subject}. {cause}"
    last = pairs[-1][0].number
    if names := _differing(pairs[-1][0].hook_tensors, pairs[-1][1].hook_tensors):
        return "FAIL", (
            f"Resumed from step {saved}, the model is identical, but a hook holds another {names}. "
            "Return that from the hook's state_dict, and restore it in load_state_dict."
        )
    return "ok", f"Interrupted and resumed from step {saved}, the job is identical to step {last}."


def _first_difference(one: Step, other: Step) -> tuple[str, str] | None:
    """The stage of the step in which two runs first differ, and what differs there."""
    if (one.rows, one.batches) != (other.rows, other.batches):
        return "input", "the batch"
    if one.loss != other.loss:
        return "model", f"the loss ({one.loss:.9g} and {other.loss:.9g})"
    if names := _differing(one.gradients, other.gradients):
        return "model", f"the gradients of {names}"
    if one.rates != other.rates:
        return "rates", "the learning rates or other settings of the optimizer"
    if names := _differing(one.state, other.state):
        stage = "update" if one.gradients.keys() & _keys(one.state, other.state) else "model"
        return stage, f"the new value of {names}"
    return None


def _keys(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [name for name in {**one, **other} if one.get(name) != other.get(name)]


def _differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    return listing(map(repr, _keys(one, other)), 2)
