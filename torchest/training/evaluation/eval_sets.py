"""All the evaluation sets of a job, taken together."""

from collections.abc import Iterator
from typing import Any

from torchest.estimator.estimator import Estimator
from torchest.estimator.evaluation import EvalTarget
from torchest.training.eval_results import EvalRecord
from torchest.training.evaluation.checkpoint_evaluator import CheckpointEvaluator
from torchest.training.specs import EvalSpec, EvalSpecs, leading_spec, listed_specs


class EvalSets:
    """A `CheckpointEvaluator` for each spec.

    Attributes:
        leading: The one whose results go to the training hooks and to the schedulers.
    """

    def __init__(self, estimator: Estimator, given: EvalSpecs) -> None:
        specs = listed_specs(given)
        self._sets = [CheckpointEvaluator(estimator, spec) for spec in specs]
        self._is_single = isinstance(given, EvalSpec)
        self.leading = self._sets[specs.index(leading_spec(specs))]

    def __iter__(self) -> Iterator[CheckpointEvaluator]:
        return iter(self._sets)

    def process(
        self, target: EvalTarget, final: bool, names: list[str | None], stores: bool = True
    ) -> bool:
        """Evaluates `target` on the sets with those `names`. False if that was abandoned."""
        chosen = (own for own in self if own.spec.name in names)
        return all(own.process(target, final, stores) is not None for own in chosen)

    def names(self) -> list[str | None]:
        """The names of all sets."""
        return [own.spec.name for own in self]

    def is_complete(self) -> bool:
        """Whether each set has a complete, final record of the newest checkpoint."""
        return all(own.is_complete() for own in self)

    def result(self) -> Any:
        """What `train_and_evaluate` returns: one result, or one for each name."""
        if self._is_single:
            return self.leading.result()
        results = {own.spec.name: own.result() for own in self}
        return results if all(results.values()) else None

    def stored_result(self, step: int) -> Any:
        """Like `result`, for an earlier `step`. A set that was not evaluated has only the step."""
        for own in self:
            own.last = own.store.read(step) or EvalRecord(step, "", {"global_step": step})
        return self.result()
