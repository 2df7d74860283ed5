"""`Experiment`: an estimator and its inputs, with a method for each way to run them."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from torchest.checkpoint.layout import step_of
from torchest.cluster.topology.cluster_spec import EVALUATOR
from torchest.core import files
from torchest.core.checks import check_int, check_number, instances
from torchest.core.errors import ConfigError
from torchest.distribute import Server
from torchest.estimator.estimator import Estimator
from torchest.estimator.hooks import CheckpointSaverListener, Hook
from torchest.estimator.input_fn import Input
from torchest.estimator.run_config import environment_of
from torchest.learn.monitors import BaseMonitor, replace_monitors_with_hooks
from torchest.state.call_state import TrainLimits
from torchest.training.evaluation.checkpoint_evaluator import Result
from torchest.training.evaluation.evaluator_task import run_evaluator
from torchest.training.exporters import Exporter
from torchest.training.specs import EvalSpec, TrainSpec
from torchest.training.train_and_evaluate import train_and_evaluate

logger = logging.getLogger(__name__)

Predicate = Callable[[dict[str, Any] | None], bool]

_STAGGER_SECS, _MAX_STAGGER_SECS = 5, 60


class Experiment:
    """All that is needed to train and evaluate one model. `learn_runner.run` picks the method.

    Args:
        estimator: What is trained.
        train_input_fn: The input to train on.
        eval_input_fn: The input to evaluate on.
        train_steps: The steps to train for, in total.
        eval_steps: The batches of each evaluation. By default, all.
        train_monitors: Monitors or hooks for training.
        eval_hooks: Hooks for evaluation.
        export_strategies: One of `te.Exporter`, or several.
        eval_delay_secs: The default wait before evaluating.
        continuous_eval_throttle_secs: The default least time from one evaluation to the next.
        train_steps_per_iteration: For `continuous_train_and_eval`: by default a tenth of
            `train_steps`, or 1000.
        saving_listeners: Run around each checkpoint.
    """

    def __init__(
        self,
        estimator: Estimator,
        train_input_fn: Input,
        eval_input_fn: Input,
        *,
        train_steps: int | None = None,
        eval_steps: int | None = None,
        train_monitors: Iterable[BaseMonitor | Hook] | None = None,
        eval_hooks: Iterable[Hook] | None = None,
        export_strategies: Exporter | Iterable[Exporter] | None = None,
        eval_delay_secs: float = 0,
        continuous_eval_throttle_secs: float = 0,
        train_steps_per_iteration: int | None = None,
        saving_listeners: Iterable[CheckpointSaverListener] | None = None,
    ) -> None:
        check_number("eval_delay_secs", eval_delay_secs, zero=True)
        check_number("continuous_eval_throttle_secs", continuous_eval_throttle_secs, zero=True)
        check_int("train_steps_per_iteration", train_steps_per_iteration, optional=True)
        self.estimator, self.train_steps, self.eval_steps = estimator, train_steps, eval_steps
        self._train_input_fn, self._eval_input_fn = train_input_fn, eval_input_fn
        self._hooks = replace_monitors_with_hooks(train_monitors, estimator)
        self._eval_hooks = instances("eval_hooks", eval_hooks, Hook)
        self._exporters = instances("export_strategies", export_strategies, Exporter)  # type: ignore[type-abstract]
        self._listeners = instances("saving_listeners", saving_listeners, CheckpointSaverListener)
        self._eval_delay, self._throttle = eval_delay_secs, continuous_eval_throttle_secs
        self._steps_per_iteration = train_steps_per_iteration
        self._server: Server | None = None

    def train(self, delay_secs: float | None = None) -> Estimator:
        """Starts this task's server, waits, and trains to `train_steps`.

        The wait includes the server's start. By default it is 5 s for each task index, up to 60.
        """
        began = time.time()
        self._start_server()
        if delay_secs is None:
            delay_secs = min(_MAX_STAGGER_SECS, _STAGGER_SECS * self.estimator.config.task_id)
        _wait(delay_secs - (time.time() - began))
        return self._train(max_steps=self.train_steps)

    def evaluate(self, delay_secs: float | None = None, name: str | None = None) -> dict[str, Any]:
        """Waits, and evaluates the newest checkpoint."""
        _wait(self._eval_delay if delay_secs is None else delay_secs)
        return self._evaluate(self.eval_steps, name)

    def continuous_eval(
        self,
        delay_secs: float | None = None,
        throttle_delay_secs: float | None = None,
        continuous_eval_predicate_fn: Predicate | None = None,
        name: str | None = None,
    ) -> dict[str, Any] | None:
        """Evaluates and exports new checkpoints until training has ended. Returns the last result.

        The predicate gets the last result, at first None, and ends this early by returning False.
        """
        spec = self._eval_spec(self._eval_input_fn, name, delay_secs, throttle_delay_secs)
        spec.exporters = self._exporters
        is_evaluator = self.estimator.config.task_type == EVALUATOR
        return self._run_continuous_eval(spec, continuous_eval_predicate_fn, is_evaluator)

    def continuous_eval_on_train_data(
        self,
        delay_secs: float | None = None,
        throttle_delay_secs: float | None = None,
        continuous_eval_predicate_fn: Predicate | None = None,
        name: str = "train_data",
    ) -> dict[str, Any] | None:
        """Like `continuous_eval`, on the training input and without exports."""
        spec = self._eval_spec(self._train_input_fn, name, delay_secs, throttle_delay_secs)
        return self._run_continuous_eval(spec, continuous_eval_predicate_fn, counted_on=False)

    def train_and_evaluate(self) -> Result:
        """Starts this task's server, and calls `te.train_and_evaluate`."""
        self._start_server()
        spec = self._eval_spec(self._eval_input_fn, None, None, None)
        spec.exporters = self._exporters
        train = TrainSpec(self._train_input_fn, self.train_steps, self._hooks, self._listeners)
        return train_and_evaluate(self.estimator, train, spec)

    def continuous_train_and_eval(
        self, continuous_eval_predicate_fn: Predicate | None = None
    ) -> Result:
        """Trains and evaluates in turns until `train_steps`, or until the predicate is False."""
        limit, metrics, last = self.train_steps, None, None
        stride = self._steps_per_iteration or (max(1, limit // 10) if limit else 1000)
        while continuous_eval_predicate_fn is None or continuous_eval_predicate_fn(metrics):
            step = step_of(self.estimator.latest_checkpoint() or "") or 0
            # Each turn resumes the input where the previous turn stopped.
            resume: Any = {"resume_input": True, "epochs": None} if step == last else {}
            last = min(step + stride, limit or step + stride)
            self._train(max_steps=last, **resume)
            metrics = self._evaluate(self.eval_steps, None)
            if metrics["global_step"] in (step, limit):
                break
        return ({}, []) if metrics is None else (metrics, self._export(metrics))

    def run_std_server(self) -> None:
        """Serves as a parameter server until the job has ended."""
        self._start_server(always=True)
        self._train(max_steps=self.train_steps)  # on a `ps` task, train() serves

    def test(self) -> dict[str, Any]:
        """Trains one step, evaluates one batch and exports, to see that all of it runs."""
        self._train(steps=1)
        metrics = self._evaluate(1, "one_pass")
        self._export(metrics)
        return metrics

    def _start_server(self, always: bool = False) -> None:
        config = self.estimator.config
        wanted = config.cluster_spec and config.master and config.environment != "local"
        if self._server is not None or not (wanted or always):
            return
        if not (config.cluster_spec and environment_of(config).has_task_type):
            raise ConfigError(
                "A task's server needs a cluster and a task.type. Set both in TF_CONFIG."
            )
        self._server = Server(
            config.cluster_spec,
            job_name=config.task_type,
            task_index=config.task_id,
            config=config,
            start=False,
        )
        self._server.start()

    def _train(self, **limit: Any) -> Estimator:
        return self.estimator.train(
            input_fn=self._train_input_fn,
            hooks=self._hooks,
            saving_listeners=self._listeners,
            **limit,
        )

    def _evaluate(self, steps: int | None, name: str | None) -> dict[str, Any]:
        return self.estimator.evaluate(
            input_fn=self._eval_input_fn, steps=steps, hooks=self._eval_hooks, name=name
        )

    def _export(self, metrics: dict[str, Any]) -> list[str | None]:
        estimator = self.estimator
        return [
            exporter.export(
                estimator,
                files.join(estimator.model_dir, "export", exporter.name),
                estimator.latest_checkpoint() or "",
                metrics,
                True,
            )
            for exporter in self._exporters
            if estimator.config.is_chief
        ]

    def _eval_spec(
        self, input_fn: Input, name: str | None, delay: float | None, throttle: float | None
    ) -> EvalSpec:
        delay = self._eval_delay if delay is None else delay
        throttle = self._throttle if throttle is None else throttle
        return EvalSpec(input_fn, self.eval_steps, name, self._eval_hooks, None, delay, throttle)

    def _run_continuous_eval(
        self, spec: EvalSpec, predicate: Predicate | None, counted_on: bool
    ) -> dict[str, Any] | None:
        if not (predicate is None or callable(predicate)):
            raise ConfigError(
                f"continuous_eval_predicate_fn must be a function, not {predicate!r}."
            )
        limits = TrainLimits(max_steps=self.train_steps)
        result = run_evaluator(self.estimator, limits, spec, predicate, counted_on)
        return result and result[0]


def _wait(seconds: float) -> None:
    if seconds > 0:
        logger.info("Waiting %.0f s.", seconds)
        time.sleep(seconds)
