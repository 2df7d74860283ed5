"""Trying each evaluation set on a checkpoint, long before a real run would get to it."""

from collections.abc import Sequence

from torchest.core.ranking import Criterion
from torchest.core.tracebacks import describe
from torchest.estimator.estimator import Estimator
from torchest.training.evaluation.checkpoint_evaluator import results_agree
from torchest.training.specs import EvalSpec
from torchest.verification.report import Result

_BATCHES = 4


def check_evaluation(estimator: Estimator, specs: Sequence[EvalSpec]) -> Result:
    """Evaluates the newest checkpoint twice, on the first batches of each set."""
    for spec in specs:
        subject = f"The evaluation {spec.name!r}" if spec.name else "The evaluation"
        steps = min(spec.steps or _BATCHES, _BATCHES)
        try:
            first, second = (estimator.evaluate(spec.input_fn, steps) for _ in range(2))
            if spec.best_metric is not None:
                Criterion.of(spec.best_metric, spec.best_mode).value(first, "EvalSpec")
        except Exception as error:
            return "FAIL", f"{subject} does not run. {describe(error)}"
        if not results_agree(first, second):
            return "FAIL", (
                f"{subject} gives another result each time for the same checkpoint, so results "
                "cannot be ranked. Its input or model_fn has randomness that random_seed does not "
                "reach, such as np.random.default_rng() with no seed. Seed that."
            )
    return "ok", f"Each set gives the same result twice, on its first {_BATCHES} batches."
