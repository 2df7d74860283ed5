"""`train_and_evaluate`."""

from torchest.checkpoint.folder import open_checkpoint
from torchest.core.errors import ConfigTypeError
from torchest.estimator.estimator import Estimator
from torchest.estimator.evaluation import Subject
from torchest.training.review import Result, Reviewer
from torchest.training.specs import EvalSpec, TrainSpec


def train_and_evaluate(estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec) -> Result:
    """Trains, and evaluates each checkpoint. Returns the final metrics and the final exports.

    Every task of a cluster makes the same call, and gets the same result. A job that has reached
    `max_steps` already trains nothing and returns the result that it had.
    """
    for given, kind in ((estimator, Estimator), (train_spec, TrainSpec), (eval_spec, EvalSpec)):
        if not isinstance(given, kind):
            raise ConfigTypeError(f"train_and_evaluate needs a te.{kind.__name__}, not {given!r}.")
    reviewer = Reviewer(estimator, eval_spec)
    job = estimator._training_job(
        train_spec.input_fn,
        train_spec._limits(),
        train_spec.hooks,
        train_spec.saving_listeners,
        reviewer,
    )
    if not estimator._is_trained_to(train_spec.max_steps):
        return estimator._train(job)
    if result := reviewer.finished_result(open_checkpoint(estimator.model_dir)):
        return result

    def finish(subject: Subject) -> Result | None:
        reviewer(subject, final=True)
        return subject.replica.group.broadcast(reviewer.result())

    result = estimator._with_subject(None, finish)
    assert result is not None  # only a training loop abandons an evaluation
    return result
