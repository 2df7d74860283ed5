"""Running an `Experiment` in the way that this task's role calls for."""

from collections.abc import Callable
from typing import Any

from torchest.cluster.topology.cluster_spec import EVALUATOR, PS
from torchest.core import files
from torchest.core.callables import UserFn
from torchest.core.checks import check_choice
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.distribute import ParameterServerStrategy
from torchest.estimator.estimator import context_of
from torchest.estimator.run_config import RunConfig
from torchest.learn.experiment import Experiment

__all__ = ["run"]


def run(
    experiment_fn: Callable[..., Experiment],
    output_dir: files.PathLike | None = None,
    schedule: str | None = None,
    run_config: RunConfig | None = None,
    hparams: Any = None,
) -> Any:
    """Builds an `Experiment`, and calls its method `schedule`.

    `experiment_fn` may take `output_dir`, `run_config` and `hparams`. By default a `ps` task runs
    `run_std_server`, an evaluator `continuous_eval`, a parameter-server worker `train`, and any
    other task `train_and_evaluate`.
    """
    build = UserFn(experiment_fn, "experiment_fn", ("output_dir", "run_config", "hparams"))
    config = run_config or RunConfig()
    if output_dir is not None:
        config = config.replace(model_dir=output_dir)
    if config.model_dir is None:
        raise ConfigError("output_dir is missing. Give it, or a run_config that has a model_dir.")
    experiment = build(output_dir=config.model_dir, run_config=config, hparams=hparams)
    if not isinstance(experiment, Experiment):
        raise ConfigTypeError(f"experiment_fn must return an Experiment, not {experiment!r}.")
    schedule = schedule or _default_schedule(experiment)
    kind = type(experiment)
    methods = [name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))]
    check_choice("schedule", schedule, methods)
    return getattr(experiment, schedule)()


def _default_schedule(experiment: Experiment) -> str:
    config = experiment.estimator.config
    if config.task_type in (PS, EVALUATOR):
        return "run_std_server" if config.task_type == PS else "continuous_eval"
    # Synchronous replicas evaluate together, so they all make the chief's call.
    strategy = context_of(experiment.estimator).train_strategy()
    only_trains = isinstance(strategy, ParameterServerStrategy) and not config.is_chief
    return "train" if only_trains and config.cluster_spec else "train_and_evaluate"
