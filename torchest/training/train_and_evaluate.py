"""`train_and_evaluate`: the one call that every task of a job makes."""

from collections.abc import Sequence
from typing import Any, overload

from torchest.cluster.topology.cluster_spec import EVALUATOR
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.estimator.early_stopping import watches
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.run_config import CoordinatorMode
from torchest.training.evaluation.checkpoint_evaluator import Result
from torchest.training.evaluation.evaluator_task import run_evaluator
from torchest.training.evaluation.inline_evaluator import InlineEvaluator
from torchest.training.remote.job_client import run_remotely
from torchest.training.specs import (
    EvalSpec,
    EvalSpecs,
    TrainSpec,
    leading_spec,
    limits_of,
    listed_specs,
)


@overload
def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> Result: ...
@overload
def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: Sequence[EvalSpec]
) -> dict[str, Result]: ...
def train_and_evaluate(estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpecs) -> Any:
    """Trains, and evaluates and exports the checkpoints. Returns the final metrics and exports.

    Given a list of named `EvalSpec`s, it returns a dict of such pairs by name. Training hooks and
    schedulers then follow the set that has a `best_metric`, or else the first.

    Every task of a cluster makes the same call, takes its role, and gets the same result. A job
    that has reached `max_steps` already trains nothing, and returns the result that it had. With a
    `remote_cluster`, the job is sent to the `torchest agent`s there.
    """
    for given, kind in ((estimator, Estimator), (train_spec, TrainSpec)):
        if not isinstance(given, kind):
            raise ConfigTypeError(f"train_and_evaluate needs a te.{kind.__name__}, not {given!r}.")
    _check_early_stopping(estimator, train_spec, listed_specs(eval_spec))
    config = estimator.config
    if config.coordinator_mode is CoordinatorMode.STANDALONE_CLIENT:
        return run_remotely(train_and_evaluate, estimator, train_spec, eval_spec)
    if config.task_type == EVALUATOR:
        return run_evaluator(estimator, limits_of(train_spec), eval_spec)
    return context_of(estimator).train(
        train_spec.input_fn,
        limits_of(train_spec),
        train_spec.hooks,
        train_spec.saving_listeners,
        InlineEvaluator(estimator, eval_spec),
    )


def _check_early_stopping(estimator: Estimator, spec: TrainSpec, sets: list[EvalSpec]) -> None:
    leading = leading_spec(sets)
    for other in (own for own in sets if own is not leading):
        if any(watches(hook, estimator.eval_dir(other.name)) for hook in spec.hooks):
            raise ConfigError(
                f"Early stopping reads the eval_dir of {other.name!r}, but hooks follow "
                f"{leading.name!r}, so it would mix the two. Remove its eval_dir, or move the "
                f"best_metric to {other.name!r}."
            )
