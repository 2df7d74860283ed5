"""Ready-made estimators in a job file.

A mapping with a `type` is a call of the estimator, head or column of that name. Its other keys are
that call's arguments, so a job reads like the Python that it stands for.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torchest import canned, feature_column
from torchest.cli.document import Document, KeyPath
from torchest.cli.schema import Call
from torchest.core.errors import suggest
from torchest.estimator.estimator import Estimator
from torchest.estimator.warm_start.settings import VocabInfo, WarmStartSettings

Choices = Mapping[str, Callable[..., Any]]

_CANNED = {name: getattr(canned, name) for name in canned.__all__}
ESTIMATORS = {name: kind for name, kind in _CANNED.items() if issubclass(kind, Estimator)}
_HEADS = {name: kind for name, kind in _CANNED.items() if name.endswith("Head") and name != "Head"}
_COLUMNS = {
    name: getattr(feature_column, name)
    for name in feature_column.__all__
    if "_column" in name or name == "shared_embeddings"
}
_OPTIONS = ("params", "warm_start_from", "lr_scheduler", "lr_scheduler_interval", "encode_once")
_FROM_RUN_SECTION = ("model_dir", "config")
_CODE = ("_fn", "optimizer", "initializer", "lr_scheduler")  # suffixes of keys that name code
_TEXT = {"key", "keys", "name", "weight_column", "weight_feature_key", "label_vocabulary"}
_TEXT |= {"warm_start_from", "ckpt_to_initialize_from", "new_vocab", "old_vocab"}


class CannedBuilder:
    """Builds the values in the `estimator` section. `import_ref` imports the code they name."""

    def __init__(self, document: Document, import_ref: Callable[[Call, KeyPath], Any]) -> None:
        self.document, self.import_ref = document, import_ref
        self._functions: dict[str, Any] = {}

    def warm_start(self) -> Any:
        """The `warm_start_from` of a custom estimator: a path, or `WarmStartSettings`."""
        path = ("estimator", "warm_start_from")
        self.document.read_as_text(path)
        return self.value(path[1], self.document.data[path[0]][path[1]], path)

    def call(self, data: dict[str, Any], path: KeyPath, choices: Choices, **fixed: Any) -> Any:
        """Calls what `data` describes."""
        kind = data.get("type")
        if not isinstance(kind, str) or kind not in choices:
            wrong = "this key is required." if kind is None else f"cannot be {kind!r}."
            raise self.document.error((*path, "type"), f"{wrong} {suggest(kind, choices)}")
        return self._construct(choices[kind], data, path, **fixed)

    def _construct(self, kind: Callable[..., Any], data: Any, path: KeyPath, **fixed: Any) -> Any:
        if not isinstance(data, dict):
            raise self.document.error(path, f"must hold `key: value` lines, but is {data!r}.")
        names = [name for name in data if name != "type"]
        self._check_names(kind, names, path)
        for name in names:
            if _holds_text(name, data):
                self.keep_as_text(data[name], (*path, name))
        arguments = {name: self.value(name, data[name], (*path, name)) for name in names}
        with self.document.with_location(*path, label=kind.__name__):
            return kind(**arguments, **fixed)

    def _check_names(self, function: Callable[..., Any], names: list[str], path: KeyPath) -> None:
        parameters = dict(inspect.signature(function).parameters)
        options = _OPTIONS if parameters.pop("options", None) else ()
        known = [name for name in (*parameters, *options) if name not in _FROM_RUN_SECTION]
        for name in names:
            if name not in known:
                hint = "Set it in the section 'run'." if name in _FROM_RUN_SECTION else None
                message = f"unknown key. {hint or suggest(name, known, 20)}"
                raise self.document.error((*path, name), message)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in names:
                raise self.document.error((*path, name), "this key is required. Add it.")

    def keep_as_text(self, value: Any, path: KeyPath) -> None:
        """Keeps an id such as `007` as text, although YAML reads it as the number 7."""
        for place in range(len(value)) if isinstance(value, list) else ():
            self.document.read_as_text((*path, place))
        self.document.read_as_text(path)

    def value(self, name: str, value: Any, path: KeyPath) -> Any:
        """The argument `name`, built from what the file says."""
        if name.endswith(_CODE):
            return self._code(name, value, path)
        if name == "params" and not isinstance(value, dict | None):
            raise self.document.error(path, f"must hold `key: value` lines, but is {value!r}.")
        if name in ("batch_norm", "trainable", "encode_once") and not isinstance(value, bool):
            raise self.document.error(path, f"must be true or false, but is {value!r}.")
        if isinstance(value, dict) and name == "warm_start_from":
            return self._construct(WarmStartSettings, value, path)
        if isinstance(value, dict) and name == "var_name_to_vocab_info":
            return {key: self._construct(VocabInfo, v, (*path, key)) for key, v in value.items()}
        if isinstance(value, dict) and name not in ("params", "var_name_to_prev_var_name"):
            return self.call(value, path, _HEADS if name.startswith("head") else _COLUMNS)
        if not isinstance(value, list):
            return value
        items: list[Any] = []
        for place, item in enumerate(value):
            built = self.value(name, item, (*path, place))
            several = isinstance(item, dict) and isinstance(built, list)  # shared_embeddings
            items += built if several else [built]
        return items

    def _code(self, name: str, value: Any, path: KeyPath) -> Any:
        if isinstance(value, str) and ":" in value:
            return self.import_ref(Call(call=value), path)
        if isinstance(value, dict) and isinstance(value.get("call"), str):
            # Cached, so that a column repeated by a YAML alias compares equal to itself.
            if (spelling := repr(value)) not in self._functions:
                call = Call(**{str(key): item for key, item in value.items()})
                self._functions[spelling] = self.import_ref(call, path)
            return self._functions[spelling]
        if isinstance(value, dict) and name == "normalizer_fn":
            return self.call(value, path, {"Standardize": feature_column.Standardize})
        return value


def _holds_text(name: str, data: dict[str, Any]) -> bool:
    if name == "vocabulary_list" and isinstance(data[name], list):
        has_words = any(isinstance(word, str) for word in data[name])
        return has_words or data.get("dtype") in ("str", "string", "bytes")
    return name in _TEXT or name == "vocabulary_file"
