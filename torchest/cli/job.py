"""A job file, built into the objects that a script would have made."""

import functools
import inspect
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

from ruamel.yaml import YAML
from torch import nn
from torch.optim import Optimizer

from torchest import distribute
from torchest.cli.document import Document, Path, escaped
from torchest.cli.importing import add_search_folders, import_name
from torchest.cli.job_canned import build_canned, build_warm_start
from torchest.cli.job_exporters import build_exporter, receiver_like_input
from torchest.cli.schema import (
    JOB_VERSION,
    Call,
    ExporterSection,
    Section,
    StrategySection,
    validate,
)
from torchest.core.errors import ConfigError, suggest
from torchest.core.estimator_spec import ModeKeys
from torchest.estimator.estimator import Estimator
from torchest.estimator.run_config import RunConfig
from torchest.export.receivers import ReceiverFn
from torchest.training.specs import EvalSpec, TrainSpec

_STRATEGIES: dict[str, Callable[..., distribute.Strategy]] = {
    "one_device": distribute.OneDeviceStrategy,
    "mirrored": distribute.MirroredStrategy,
    "parameter_server": distribute.ParameterServerStrategy,
}
_MADE_BY_CALLING = ("hooks", "saving_listeners")


class Job:
    """The job in the file `path`, changed by `overrides`. Each part is built when first used."""

    def __init__(self, path: str, overrides: Sequence[str] = ()) -> None:
        self._document = Document(path, overrides)
        self.file = validate(self._document)
        add_search_folders(path)

    @functools.cached_property
    def config(self) -> RunConfig:
        """The `run` and `strategy` sections."""
        RunConfig()  # a mistake in the environment is not one in the file
        with self._document.with_location("strategy"):
            strategy = _strategy(self.file.strategy)
        with self._document.with_location("run", "eval_distribute"):
            evaluating = _strategy(self.file.run.eval_distribute or StrategySection())
        with self._document.with_location("run"):
            settings = self.file.run.given("eval_distribute")
            return RunConfig(**settings, train_distribute=strategy, eval_distribute=evaluating)

    @functools.cached_property
    def estimator(self) -> Estimator:
        """The `estimator` section."""
        if isinstance(self.file.estimator, dict):
            return build_canned(self._document, self.config, self.resolve)
        config, arguments = self.config, self._arguments("estimator", self.file.estimator)
        if "warm_start_from" in arguments:
            arguments["warm_start_from"] = build_warm_start(self._document, self.resolve)
        with self._document.with_location("estimator"):
            return Estimator(**arguments, config=config)

    def estimator_without_folder(self) -> Estimator:
        """`estimator`, for a command that stores nothing in its `model_dir`."""
        if self.config.model_dir is None:
            os.rmdir(self.estimator.model_dir)  # the temporary one that it has just made
        return self.estimator

    @functools.cached_property
    def train_spec(self) -> TrainSpec:
        """The `train` section."""
        arguments = self._arguments("train", self.file.train)
        with self._document.with_location("train"):
            return TrainSpec(**arguments)

    @functools.cached_property
    def eval_spec(self) -> EvalSpec | None:
        """The `eval` section, if there is one."""
        if self.file.eval is None:
            return None
        arguments = self._arguments("eval", self.file.eval)
        given = enumerate(self.file.eval.exporters)
        arguments["exporters"] = [self._exporter(e, ("eval", "exporters", i)) for i, e in given]
        with self._document.with_location("eval"):
            return EvalSpec(**arguments)

    @functools.cached_property
    def default_receiver_fn(self) -> ReceiverFn | None:
        """What an export takes unless the file says: a ready-made estimator knows by itself."""
        if isinstance(self.file.estimator, dict):
            return None
        name, mode = ("eval", ModeKeys.EVAL) if self.file.eval else ("train", ModeKeys.TRAIN)
        input_fn = self.resolve((self.file.eval or self.file.train).input_fn, (name, "input_fn"))
        return functools.partial(receiver_like_input, self.estimator, input_fn, mode)

    def resolved(self) -> str:
        """The job as YAML, with its overrides and variables filled in."""
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.default_flow_style = False
        yaml.representer.sort_base_mapping_type_on_output = False
        yaml.dump({"version": JOB_VERSION, **escaped(self._document.data)}, text)
        return text.getvalue()

    def _arguments(self, name: str, section: Section) -> dict[str, Any]:
        arguments = section.given()
        for key, value in arguments.items():
            if isinstance(value, Call):
                arguments[key] = self.resolve(value, (name, key))
            elif key in _MADE_BY_CALLING:
                arguments[key] = [self.make(call, (name, key, i)) for i, call in enumerate(value)]
        return arguments

    def _exporter(self, section: ExporterSection | Call, path: Path) -> Any:
        if isinstance(section, Call):
            return self.make(section, path)
        arguments = {
            key: self.resolve(value, (*path, key)) if isinstance(value, Call) else value
            for key, value in section.given().items()
        }
        arguments.setdefault("serving_input_receiver_fn", self.default_receiver_fn)
        with self._document.with_location(*path):
            return build_exporter(**arguments)

    def resolve(self, call: Call, path: Path) -> Any:
        """What `call` names, with the arguments that the file gives it."""
        arguments = call.model_extra or {}
        try:
            found = import_name(call.call)
        except ConfigError as error:
            raise self._document.error(path, str(error)) from None
        if arguments:
            self._check_arguments(found, arguments, path)
        if isinstance(found, type) and issubclass(found, Optimizer):
            return functools.partial(_optimizer_for, found, arguments)
        return functools.partial(found, **arguments) if arguments else found

    def make(self, call: Call, path: Path) -> Any:
        """The result of calling what `call` names. If that takes an `estimator`, it gets ours."""
        factory = self.resolve(call, path)
        if not callable(factory):
            return factory
        if "estimator" in _signature(factory).parameters:
            factory = functools.partial(factory, estimator=self.estimator)
        try:
            _signature(factory).bind()
        except TypeError as error:
            raise self._document.error(path, f"{call.call} is {error}.") from None
        with self._document.with_location(*path):
            return factory()

    def _check_arguments(self, found: Any, arguments: dict[str, Any], path: Path) -> None:
        if not callable(found):
            raise self._document.error(path, "names something that takes no arguments.")
        parameters = _signature(found).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in arguments.keys() - parameters.keys():
                hint = suggest(name, parameters)
                raise self._document.error((*path, name), f"unknown argument. {hint}")


def _strategy(section: StrategySection) -> distribute.Strategy | None:
    arguments = {k: v for k, v in section.given("type").items() if v is not None}
    takes = {name: inspect.signature(kind).parameters for name, kind in _STRATEGIES.items()}
    for key in arguments:
        if key not in takes.get(section.type, ()):
            owner = next(name for name in takes if key in takes[name])
            raise ConfigError(f"{key} is for `type: {owner}`, but the type is {section.type}.")
    return None if section.type == "auto" else _STRATEGIES[section.type](**arguments)


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # built-ins such as torch.clamp have none
        return inspect.signature(lambda **anything: None)


def _optimizer_for(kind: Any, arguments: dict[str, Any], model: nn.Module) -> Optimizer:
    return kind(model.parameters(), **arguments)
