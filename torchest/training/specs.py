"""What `train_and_evaluate` is to train on, and to evaluate on."""

from collections.abc import Iterable, Sequence

from torchest.core.checks import check_int, check_number, instances
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.ranking import Criterion
from torchest.estimator.evaluation import eval_dir
from torchest.estimator.hooks import CheckpointSaverListener, Hook
from torchest.estimator.input_fn import Input, InputFn
from torchest.estimator.slices import feature_names
from torchest.state.call_state import TrainLimits
from torchest.training.exporters import Exporter


class TrainSpec:
    """The training half of a job. The arguments are those of `Estimator.train`."""

    def __init__(
        self,
        input_fn: Input,
        max_steps: int | None = None,
        hooks: Iterable[Hook] | None = None,
        saving_listeners: Iterable[CheckpointSaverListener] | None = None,
        *,
        epochs: int | None = 1,
        resume_input: bool | None = None,
        span: str | None = None,
    ) -> None:
        self.input_fn = InputFn(input_fn).given
        self.max_steps, self.epochs, self.resume_input = max_steps, epochs, resume_input
        self.span = span
        self.hooks = instances("hooks", hooks, Hook)
        self.saving_listeners = instances(
            "saving_listeners", saving_listeners, CheckpointSaverListener
        )
        limits_of(self)


def limits_of(spec: TrainSpec) -> TrainLimits:
    """The limits of `spec`, checked."""
    return TrainLimits(None, spec.max_steps, spec.epochs, spec.resume_input, spec.span)


class EvalSpec:
    """The evaluating half of a job.

    Args:
        input_fn: As for `Estimator.evaluate`.
        steps: The batches to evaluate on. By default, all.
        name: Events go into `eval_<name>`.
        hooks: Run around each batch.
        exporters: Run on each evaluated checkpoint, and write into `export/<their name>`.
        start_delay_secs: The minimum time from the start of the job to the first evaluation.
        throttle_secs: The minimum time between the starts of two evaluations. The final
            checkpoint is evaluated regardless of both limits.
        every_checkpoint: Whether an evaluator task evaluates every checkpoint, none of which is
            then pruned before its evaluation. By default it evaluates only the newest.
        best_metric: The best checkpoint by this metric is never pruned, and is
            `checkpoint_path="best"`. A `ReduceLROnPlateau` follows this metric too.
        best_mode: Whether the best is its `"min"` or its `"max"`. Any metric but the loss needs it.
        every_n_steps: Evaluates at each multiple of this many steps, in place of at each
            checkpoint. Such a step is also saved, and an evaluator task skips none of them.
        every_n_epochs: The same, at the end of each multiple of this many passes.
        slice_by: Features for each of whose values the result's `"slices"` has all metrics too.
    """

    def __init__(
        self,
        input_fn: Input,
        steps: int | None = None,
        name: str | None = None,
        hooks: Iterable[Hook] | None = None,
        exporters: Exporter | Iterable[Exporter] | None = None,
        start_delay_secs: float = 0,
        throttle_secs: float = 0,
        *,
        every_checkpoint: bool = False,
        best_metric: str | None = None,
        best_mode: str | None = None,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        slice_by: str | Sequence[str] | None = None,
    ) -> None:
        check_int("steps", steps, optional=True)
        check_int("every_n_steps", every_n_steps, optional=True)
        check_int("every_n_epochs", every_n_epochs, optional=True)
        check_number("start_delay_secs", start_delay_secs, zero=True)
        check_number("throttle_secs", throttle_secs, zero=True)
        eval_dir("", name)
        if (every_n_steps or every_n_epochs) and (
            start_delay_secs or throttle_secs or every_checkpoint
        ):
            raise ConfigError(
                f"every_n_{'steps' if every_n_steps else 'epochs'} alone says when to evaluate. "
                "Remove start_delay_secs, throttle_secs and every_checkpoint."
            )
        self.every_n_steps, self.every_n_epochs = every_n_steps, every_n_epochs
        self.input_fn = InputFn(input_fn).given
        self.steps, self.name, self.slice_by = steps, name, feature_names(slice_by)
        self.hooks = instances("hooks", hooks, Hook)
        self.start_delay_secs, self.throttle_secs = start_delay_secs, throttle_secs
        self.every_checkpoint = every_checkpoint
        self.best_metric, self.best_mode = best_metric, best_mode
        if best_metric is not None:
            Criterion.of(best_metric, best_mode, "best_")
        elif best_mode is not None:
            raise ConfigError("best_mode needs a best_metric, such as 'accuracy'. Give one.")
        self.exporters = instances("exporters", exporters, Exporter)  # type: ignore[type-abstract]
        names = [exporter.name for exporter in self.exporters]
        if not all(isinstance(own, str) and own and names.count(own) == 1 for own in names):
            raise ConfigError(f"exporters each need a name of their own, but have {names}.")


EvalSpecs = EvalSpec | Sequence[EvalSpec]


def listed_specs(given: EvalSpecs) -> list[EvalSpec]:
    """`given` as a list, checked."""
    if isinstance(given, EvalSpec):
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(own, EvalSpec) for own in given):
        raise ConfigTypeError(f"eval_spec must be a te.EvalSpec or a list of them, not {given!r}.")
    if not given:
        raise ConfigError("The list of evaluations is empty. Give at least one.")
    names = [spec.name for spec in given]
    if not all(names) or len({*names}) < len(names):
        raise ConfigError(f"Evaluations in a list each need a name of their own, but have {names}.")
    if len(ranked := [spec.name for spec in given if spec.best_metric]) > 1:
        raise ConfigError(
            f"A job has one best checkpoint, but {ranked} each have a best_metric. Keep one, and "
            "give the others a BestExporter."
        )
    folders = [exporter.name for spec in given for exporter in spec.exporters]
    if len({*folders}) < len(folders):
        raise ConfigError(f"Exporters each need a name of their own, but have {folders}.")
    return list(given)


def leading_spec(specs: Sequence[EvalSpec]) -> EvalSpec:
    """The set that training follows: the one with a `best_metric`, or else the first."""
    return next((spec for spec in specs if spec.best_metric), specs[0])
