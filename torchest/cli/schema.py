"""The job file's keys and types, version 1. Ranges are checked by the classes that they go to."""

import re
import typing
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from torchest.cli.document import Document, KeyPath
from torchest.core.errors import suggest

JOB_VERSION = 1


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_a_boolean)]
Float = Annotated[float, BeforeValidator(_not_a_boolean)]


class Section(BaseModel):
    """A part of a job file. A key that is left out keeps the default of the class it is for."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _empty_is_fine(cls, value: Any) -> Any:
        return {} if value is None else value

    def given(self, *but: str) -> dict[str, Any]:
        """The keys that the file sets, with their values."""
        return {name: getattr(self, name) for name in self.model_fields_set if name not in but}


class Call(BaseModel):
    """`module:name`, or `{call: module:name, argument: value, ...}` to fix some arguments."""

    model_config = ConfigDict(extra="allow")

    call: str

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if not isinstance(value, (str, dict)):
            raise ValueError("Input should be module:name")
        return {"call": value} if isinstance(value, str) else value


class EstimatorSection(Section):
    """The arguments of `Estimator`."""

    model_fn: Call
    model: Call
    optimizer: Call | None = None
    lr_scheduler: Call | None = None
    lr_scheduler_interval: Literal["step", "epoch"] = "step"
    params: dict[Any, Any] | None = None
    warm_start_from: Any = None  # `cli.job_canned` checks it, for both kinds of estimator


def _unless_canned(value: Any, validate: Any) -> Any:
    """Leaves a ready-made estimator's section a dict, for `cli.job_canned` to check."""
    keys = map(str, value) if isinstance(value, dict) else ()
    canned = any(key == "type" or key.endswith("feature_columns") for key in keys)
    return value if canned else validate(value)


class StrategySection(Section):
    """The strategy that trains, and its arguments. With `auto`, the cluster chooses."""

    type: Literal["auto", "one_device", "mirrored", "fully_sharded", "parameter_server"] = "auto"
    device: str | None = None
    num_replicas: Int | None = None
    num_gpus: Int | None = None
    min_replicas: Int | None = None
    shard_modules: list[str] | None = None
    num_workers: Int | None = None
    num_ps: Int | None = None
    num_gpus_per_worker: Int | None = None
    max_staleness: Int | None = None
    transport: Literal["rpc", "zmq"] | None = None
    encrypt: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class TrackerSection(Section):
    """A stock tracker. Any other key is an argument of its class."""

    model_config = ConfigDict(extra="allow")

    type: Literal["JsonLinesTracker", "MLflowTracker", "TensorBoardTracker", "WandbTracker"]


def _unless_call(value: Any, validate: Any) -> Any:
    """Takes a class name alone for its `type`, and `module:name` for the user's own class."""
    if isinstance(value, str) and ":" not in value:
        return validate({"type": value})
    is_call = isinstance(value, str) or (isinstance(value, dict) and "call" in value)
    return Call.model_validate(value) if is_call else validate(value)


class RunSection(Section):
    """The arguments of `RunConfig`."""

    model_dir: str | None = None
    random_seed: Int | None = None
    tf_random_seed: Int | None = None
    save_summary_steps: Int | None = None
    save_checkpoints_steps: Int | None = None
    save_checkpoints_secs: Float | None = None
    save_checkpoints_epochs: Int | None = None
    keep_checkpoint_max: Int | None = None
    keep_checkpoint_every_n_hours: Float | None = None
    log_step_count_steps: Int | None = None
    eval_distribute: StrategySection | None = None
    num_cores: Int | None = None
    gpu_memory_fraction: Float | None = None
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    clip_grad_norm: Float | None = None
    micro_batch_size: Int | None = None
    fast_paths: bool = True
    startup_timeout_secs: Float | None = None
    timeout_secs: Float | None = None
    step_timeout_secs: Float | None = None
    max_restarts_without_progress: Int | None = None
    cuda_graphs: bool = False
    deterministic: bool = False
    gpu_fast_paths: bool = False
    ema_decay: Float | None = None
    sync_batch_norm: bool = False
    max_table_bytes: Int | None = None
    trackers: list[Annotated[TrackerSection, WrapValidator(_unless_call)]] = Field(
        default_factory=list
    )


class InputSection(Section):
    """Files to read, in place of an `input_fn`. Any other key is an option of their reader."""

    model_config = ConfigDict(extra="allow")

    files: Any  # `cli.job_input` checks it
    format: Literal["csv", "jsonl", "parquet", "text_lines", "tfrecord"] | None = None
    shuffle_buffer: Int | None = None
    ignore_errors: bool = False
    max_errors: Int | None = None
    filter: Call | None = None
    batch_size: Int
    drop_remainder: bool = False
    map: Call | None = None
    num_parallel_calls: Int | None = None
    prefetch: Int = 0


class TrainSection(Section):
    """The arguments of `TrainSpec`. Each hook and listener is made by calling what is named."""

    input_fn: Call | None = None
    input: InputSection | None = None
    max_steps: Int | None = None
    epochs: Int | None = 1
    resume_input: bool | None = None
    span: str | None = None
    hooks: list[Call] = Field(default_factory=list)
    saving_listeners: list[Call] = Field(default_factory=list)


class SignatureSection(Section):
    """The arguments of `te.export.EntryPoint`."""

    predict_fn: Call | None = None
    serving_input_receiver_fn: Call | None = None


class ExporterSection(Section):
    """A stock exporter, and its arguments."""

    type: Literal["LatestExporter", "FinalExporter", "BestExporter"]
    name: str | None = None
    serving_input_receiver_fn: Call | None = None
    assets_extra: dict[str, str] | None = None
    exports_to_keep: Int | None = 5
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    compare_fn: Call | None = None
    signatures: dict[str, SignatureSection] | None = None


class EvalSection(Section):
    """The arguments of `EvalSpec`."""

    input_fn: Call | None = None
    input: InputSection | None = None
    steps: Int | None = None
    name: str | None = None
    hooks: list[Call] = Field(default_factory=list)
    exporters: list[Annotated[ExporterSection, WrapValidator(_unless_call)]] = Field(
        default_factory=list
    )
    start_delay_secs: Float = 0
    throttle_secs: Float = 0
    every_checkpoint: bool = False
    best_metric: str | None = None
    best_mode: Literal["min", "max"] | None = None
    every_n_steps: Int | None = None
    every_n_epochs: Int | None = None
    slice_by: list[str] | str | None = None


def _one_or_several(value: Any, validate: Any) -> Any:
    """Tries only the form that was written, so that a mistake is reported once, at its key."""
    form: Any = list[EvalSection] if isinstance(value, list) else EvalSection | None
    return TypeAdapter(form).validate_python(value)


class JobFile(Section):
    """A torchest job."""

    version: Literal[1] = 1
    estimator: Annotated[EstimatorSection, WrapValidator(_unless_canned)]
    run: RunSection = Field(default_factory=RunSection)
    strategy: StrategySection = Field(default_factory=StrategySection)
    train: TrainSection
    eval: Annotated[EvalSection | list[EvalSection] | None, WrapValidator(_one_or_several)] = None

    def eval_sections(self) -> dict[KeyPath, EvalSection]:
        """The sections under `eval`, by where they stand in the file."""
        if isinstance(self.eval, list):
            return {("eval", number): section for number, section in enumerate(self.eval)}
        return {} if self.eval is None else {("eval",): self.eval}


def validate(document: Document) -> JobFile:
    """The job that `document` describes. Raises its first mistake, with the file and the line."""
    version = document.data.get("version", JOB_VERSION)
    if isinstance(version, str) and version.isdecimal():
        version = document.data["version"] = int(version)
    if isinstance(version, int) and version > JOB_VERSION:
        raise document.error(("version",), f"this torchest reads up to {JOB_VERSION}. Upgrade it.")
    while True:
        try:
            return _with_one_input(JobFile.model_validate(document.data), document)
        except ValidationError as error:
            problems: list[Any] = error.errors()
        # A mistyped key also makes the right one missing: report the cause.
        problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
        if not (problem["type"] == "string_type" and document.read_as_text(problem["loc"])):
            raise document.error(problem["loc"], _explain(problem))


def _with_one_input(job: JobFile, document: Document) -> JobFile:
    sections: dict[KeyPath, Any] = {("train",): job.train, **job.eval_sections()}
    for path, section in sections.items():
        if section.input_fn is None and section.input is None:
            message = "this key is required. Add it, or name files under `input`."
            raise document.error((*path, "input_fn"), message)
        if section.input_fn is not None and section.input is not None:
            raise document.error((*path, "input"), "takes the place of input_fn. Remove one.")
    return job


def _explain(problem: dict[str, Any]) -> str:
    path, kind = problem["loc"], problem["type"]
    if kind == "extra_forbidden":
        homes = [name for name in JobFile.model_fields if path[-1] in _keys_at((name,))]
        if homes and (homes[0],) != path[:-1]:
            return f"unknown key here. It belongs in the section {homes[0]!r}."
        return f"unknown key. {suggest(path[-1], _keys_at(path[:-1]), 20)}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "literal_error":
        choices = re.findall(r"\w+", problem["ctx"]["expected"].replace(" or ", " "))
        nearest = {choice.lower(): choice for choice in choices}.get(str(problem["input"]).lower())
        return f"cannot be {problem['input']!r}. {suggest(nearest or problem['input'], choices)}"
    if kind in ("model_type", "dict_type"):
        return f"must hold `key: value` lines, but is {problem['input']!r}."
    wanted = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{wanted.partition(', unable')[0]}, but is {problem['input']!r}."


def _keys_at(path: KeyPath) -> list[str]:
    model: Any = JobFile
    for key in path:
        if isinstance(key, str) and model is not None and key in model.model_fields:
            model = _model_in(model.model_fields[key].annotation)
    return [] if model is None else list(model.model_fields)


def _model_in(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
