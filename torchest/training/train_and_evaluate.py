"""`train_and_evaluate`: the one call that every task of a job makes."""

from torchest.cluster.topology.cluster_spec import EVALUATOR
from torchest.core.errors import ConfigTypeError
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.run_config import CoordinatorMode
from torchest.training.evaluation.checkpoint_evaluator import Result
from torchest.training.evaluation.evaluator_task import run_evaluator
from torchest.training.evaluation.inline_evaluator import InlineEvaluator
from torchest.training.remote.job_client import run_remotely
from torchest.training.specs import EvalSpec, TrainSpec, limits_of


def train_and_evaluate(estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec) -> Result:
    """Trains, and evaluates and exports the checkpoints. Returns the final metrics and exports.

    Every task of a cluster makes the same call, takes its role, and gets the same result. A job
    that has reached `max_steps` already trains nothing, and returns the result that it had. With a
    `remote_cluster`, the job is sent to the `torchest agent`s there.
    """
    for given, kind in ((estimator, Estimator), (train_spec, TrainSpec), (eval_spec, EvalSpec)):
        if not isinstance(given, kind):
            raise ConfigTypeError(f"train_and_evaluate needs a te.{kind.__name__}, not {given!r}.")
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
