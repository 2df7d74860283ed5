"""A job file, built into the objects that a script would have made."""

import functools
import importlib
import inspect
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ruamel.yaml import YAML
from torch import nn
from torch.optim import Optimizer

from torchest import distribute
from torchest.cli.document import Document, KeyPath, escaped
from torchest.cli.job_canned import ESTIMATORS, CannedBuilder
from torchest.cli.job_input import build_input
from torchest.cli.schema import (
    Call,
    EvalSection,
    ExporterSection,
    Section,
    StrategySection,
    TrackerSection,
    TrainSection,
    validate,
)
from torchest.core.errors import ConfigError, suggest
from torchest.core.estimator_spec import ModeKeys
from torchest.estimator.estimator import Estimator
from torchest.estimator.input_fn import Input, InputFn
from torchest.estimator.run_config import RunConfig
from torchest.export.entry_points import EntryPoint
from torchest.export.receivers import Receiver, ReceiverFn, build_raw_serving_input_receiver_fn
from torchest.export.signature import DEFAULT_SIGNATURE
from torchest.training.exporters import BestExporter, FinalExporter, LatestExporter
from torchest.training.specs import EvalSpec, EvalSpecs, TrainSpec, listed_specs

_STRATEGIES: dict[str, Callable[..., distribute.Strategy]] = {
    "one_device": distribute.OneDeviceStrategy,
    "mirrored": distribute.MirroredStrategy,
    "fully_sharded": distribute.FullyShardedStrategy,
    "parameter_server": distribute.ParameterServerStrategy,
}
_EXPORTERS: dict[str, tuple[Callable[..., Any], str]] = {  # with their default names
    "LatestExporter": (LatestExporter, "latest"),
    "FinalExporter": (FinalExporter, "final"),
    "BestExporter": (BestExporter, "best_exporter"),
}
_INPUT_KEYS = ("input", "input_fn")


class Job:
    """The job in the file `path`, changed by `overrides`. Each part is built when first used."""

    def __init__(self, path: str, overrides: Sequence[str] = ()) -> None:
        self._document = Document(path, overrides)
        self.file = validate(self._document)
        _add_search_folders(path)

    @functools.cached_property
    def config(self) -> RunConfig:
        """The `run` and `strategy` sections."""
        RunConfig()  # raises errors in the environment first, without blaming the file
        with self._document.with_location("strategy"):
            strategy = _strategy(self.file.strategy)
        with self._document.with_location("run", "eval_distribute"):
            evaluating = _strategy(self.file.run.eval_distribute or StrategySection())
        given = enumerate(self.file.run.trackers)
        trackers = [self._tracker(own, ("run", "trackers", number)) for number, own in given]
        with self._document.with_location("run"):
            settings = {**self.file.run.given("eval_distribute"), "trackers": trackers}
            return RunConfig(**settings, train_distribute=strategy, eval_distribute=evaluating)

    @functools.cached_property
    def estimator(self) -> Estimator:
        """The `estimator` section."""
        builder, config = CannedBuilder(self._document, self.import_ref), self.config
        if isinstance(self.file.estimator, dict):
            section = self._document.data["estimator"]
            return builder.call(section, ("estimator",), ESTIMATORS, config=config)
        arguments = self._arguments(self.file.estimator, "estimator")
        if "warm_start_from" in arguments:
            arguments["warm_start_from"] = builder.warm_start()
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
        arguments = self._arguments(self.file.train, "train", but=_INPUT_KEYS)
        arguments["input_fn"] = self._input_fn(self.file.train, "train")
        with self._document.with_location("train"):
            return TrainSpec(**arguments)

    @functools.cached_property
    def eval_specs(self) -> list[EvalSpec]:
        """The sets of the `eval` section."""
        return [self._eval_spec(own, path) for path, own in self.file.eval_sections().items()]

    @functools.cached_property
    def eval_spec(self) -> EvalSpecs | None:
        """The `eval` section as it is written: one set, a list of them, or none."""
        specs = self.eval_specs
        if not isinstance(self.file.eval, list):
            return specs[0] if specs else None
        with self._document.with_location("eval"):
            return listed_specs(specs)

    @functools.cached_property
    def default_receiver_fn(self) -> ReceiverFn | None:
        """The receiver for exporters that name none. A ready-made estimator needs none."""
        if isinstance(self.file.estimator, dict):
            return None
        if sections := self.file.eval_sections():
            path = min(sections)
            input_fn, mode = self._input_fn(sections[path], *path), ModeKeys.EVAL
        else:
            input_fn, mode = self._input_fn(self.file.train, "train"), ModeKeys.TRAIN
        return functools.partial(_receiver_like_input, self.estimator, input_fn, mode)

    def resolved(self) -> str:
        """The job as YAML, with its overrides and variables filled in."""
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.default_flow_style = False
        yaml.representer.sort_base_mapping_type_on_output = False
        yaml.dump({"version": self.file.version, **escaped(self._document.data)}, text)
        return text.getvalue()

    def _eval_spec(self, section: EvalSection, path: KeyPath) -> EvalSpec:
        arguments = self._arguments(section, *path, but=_INPUT_KEYS)
        arguments["input_fn"] = self._input_fn(section, *path)
        given = enumerate(section.exporters)
        arguments["exporters"] = [self._exporter(e, (*path, "exporters", i)) for i, e in given]
        with self._document.with_location(*path):
            return EvalSpec(**arguments)

    def _input_fn(self, section: TrainSection | EvalSection, *path: str | int) -> Any:
        if section.input is None:
            assert section.input_fn is not None  # `validate` asks for one of the two
            return self.import_ref(section.input_fn, (*path, "input_fn"))
        encoder = getattr(self.estimator, "feature_encoder", None)
        builder = CannedBuilder(self._document, self.import_ref)
        return build_input(builder, section.input, (*path, "input"), encoder)

    def _arguments(
        self, section: Section, *path: str | int, but: Sequence[str] = ()
    ) -> dict[str, Any]:
        """The keys that `section` sets, with the code that they name imported."""
        arguments = section.given(*but)
        for key, value in arguments.items():
            if isinstance(value, Call):
                arguments[key] = self.import_ref(value, (*path, key))
            elif key in ("hooks", "saving_listeners"):
                calls = enumerate(value)
                arguments[key] = [self._instantiate(call, (*path, key, i)) for i, call in calls]
        return arguments

    def _exporter(self, section: ExporterSection | Call, path: KeyPath) -> Any:
        if isinstance(section, Call):
            return self._instantiate(section, path)
        kind, default_name = _EXPORTERS[section.type]
        arguments = {"name": default_name, **self._arguments(section, *path)}
        if section.signatures:
            arguments["signatures"] = {
                name: EntryPoint(**self._arguments(own, *path, "signatures", name))
                for name, own in section.signatures.items()
            }
        if DEFAULT_SIGNATURE not in (section.signatures or ()):
            arguments.setdefault("serving_input_receiver_fn", self.default_receiver_fn)
        del arguments["type"]
        with self._document.with_location(*path):
            for name in arguments.keys() - _signature(kind).parameters.keys():
                raise ConfigError(f"{name} is no argument of a {section.type}. Remove it.")
            return kind(**arguments)

    def _tracker(self, section: TrackerSection | Call, path: KeyPath) -> Any:
        if isinstance(section, TrackerSection):
            section = Call(call=f"torchest.summary:{section.type}", **section.model_extra or {})
        return self._instantiate(section, path, has_estimator=False)

    def import_ref(self, call: Call, path: KeyPath) -> Any:
        """Imports what `call` names, and binds the arguments that the file gives it."""
        try:
            found = _import_name(call.call)
        except ConfigError as error:
            raise self._document.error(path, str(error)) from None
        if arguments := call.model_extra or {}:
            if not callable(found):
                raise self._document.error(path, "names something that takes no arguments.")
            taken = _signature(found).parameters
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values()):
                for key in arguments.keys() - taken.keys():
                    hint = suggest(key, taken)
                    raise self._document.error((*path, key), f"unknown argument. {hint}")
        if isinstance(found, type) and issubclass(found, Optimizer):
            return functools.partial(_optimizer_for, found, arguments)
        return functools.partial(found, **arguments) if arguments else found

    def _instantiate(self, call: Call, path: KeyPath, has_estimator: bool = True) -> Any:
        """Calls what `call` names, passing this job's `estimator` if it has that argument."""
        factory = self.import_ref(call, path)
        if not callable(factory):
            return factory
        if has_estimator and "estimator" in _signature(factory).parameters:
            factory = functools.partial(factory, estimator=self.estimator)
        try:
            _signature(factory).bind()
        except TypeError as error:
            raise self._document.error(path, f"{call.call} is {error}.") from None
        with self._document.with_location(*path):
            return factory()


def _receiver_like_input(estimator: Estimator, input_fn: Input, mode: ModeKeys) -> Receiver:
    """A receiver of features like those in the first batch of `input_fn`."""
    (features,) = InputFn(input_fn).first_features(mode, estimator.params, estimator.config, 1)
    return build_raw_serving_input_receiver_fn(features)()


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


def _add_search_folders(job_path: str) -> None:
    """Lets a job import from the working folder and, before all else, from beside its file."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    folder = os.path.dirname(os.path.abspath(job_path))
    if sys.path[0] != folder:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()


def _import_name(reference: str) -> Any:
    """The object that `module:name` or `file.py:name` refers to."""
    module_name, _, name = (part.strip() for part in reference.partition(":"))
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not name or not all(module_name.split(".")):
        raise ConfigError(f"must be module:name, such as model:model_fn, but is {reference!r}.")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and the mistake is in it
        raise ConfigError(
            f"there is no module {module_name!r}. Install it, or put "
            f"{module_name.replace('.', '/')}.py beside the job file."
        ) from None
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            public = [other for other in dir(found) if not other.startswith("_")]
            where = getattr(found, "__file__", None) or module_name
            raise ConfigError(f"{where} has no {attribute!r}. {suggest(attribute, public)}")
        found = getattr(found, attribute)
    return found
