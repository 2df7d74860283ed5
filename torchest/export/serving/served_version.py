"""One loaded export: its signatures under TensorFlow Serving's names, whatever the protocol."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchest.core.errors import InputError, listing, suggest
from torchest.core.logs import warn_once
from torchest.core.nest import object_array
from torchest.export.model import ExportedModel
from torchest.export.receivers import made_up_batch
from torchest.export.serving.admission import check_values
from torchest.export.serving.request_form import RequestSizer
from torchest.export.signature import DEFAULT_SIGNATURE, EXAMPLES

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

INPUTS = "inputs"  # what TensorFlow's classifying and regressing signatures call their examples
CLASSIFICATION, REGRESSION = "classification", "regression"
_ALIASES = (DEFAULT_SIGNATURE, "predict", CLASSIFICATION, REGRESSION)
_MOST_WARNINGS = 20


class Endpoint:
    """What a `signature_name` stands for: a signature, or one head of it.

    Attributes:
        outputs: The model's name for each prediction that it gives.
        kind: The signature that a ready-made estimator has under this name in TensorFlow, if that
            is `CLASSIFICATION` or `REGRESSION`.
    """

    def __init__(self, model: ExportedModel, sizer: RequestSizer, head: str, alias: str) -> None:
        self.model, self.sizer = model, sizer
        own = (name for name in model.output_names if name.startswith(head))
        self.outputs = {name.removeprefix(head): name for name in own}
        # In TensorFlow, the default signature of several heads is that of the first.
        first = next(iter(self.outputs))
        self._lead = first[: first.find("/") + 1] if all("/" in n for n in self.outputs) else ""
        fitting = [
            kind
            for kind, names in [
                (CLASSIFICATION, ["probabilities"]),
                (REGRESSION, ["predictions", "logistic"]),
            ]
            if alias in (kind, DEFAULT_SIGNATURE)
            if any(self._lead + name in self.outputs for name in names)
        ]
        self.kind = fitting[0] if fitting and model.signature.parse_spec else None
        self._known = {*model.input_names, *model.signature.unread}
        self._known |= {EXAMPLES} if model.signature.parse_spec else set()
        self._warned: set[str] = set()

    def select(self, predictions: Arrays) -> Arrays:
        """Its share of the model's `predictions`."""
        return {name: predictions[source] for name, source in self.outputs.items()}

    def is_called_as_in_tensorflow(self, features: Any) -> bool:
        """Whether `features` are serialized examples under the name `inputs`."""
        is_named = isinstance(features, dict) and INPUTS in features and INPUTS not in self._known
        return is_named and self.kind is not None and self._known.isdisjoint(features)

    def as_in_tensorflow(self, outputs: Arrays) -> Arrays:
        """`classes` and `scores`, or `outputs`."""
        outputs = {name.removeprefix(self._lead): value for name, value in outputs.items()}
        if self.kind == CLASSIFICATION:
            return dict(zip(("classes", "scores"), classes_and_scores(outputs), strict=True))
        return {"outputs": outputs["predictions" if "predictions" in outputs else "logistic"]}

    def with_both_keys(self, outputs: Arrays) -> Arrays:
        """The answer to unnamed examples, which TensorFlow's clients and ours send alike."""
        theirs = self.as_in_tensorflow(outputs)
        if self.kind == REGRESSION:
            warn_once(
                __name__,
                "Examples came without a name, so the answer names its predictions. For the bare "
                'numbers of TensorFlow Serving, send them as {"inputs": {"inputs": [...]}}.',
            )
        elif "classes" in outputs and outputs["classes"].shape != outputs["probabilities"].shape:
            warn_once(
                __name__,
                "Examples came without a name, so `classes` is the predicted class, and "
                "`all_classes` has the labels of `scores`. For the `classes` of TensorFlow "
                'Serving, which are those labels, send them as {"inputs": {"inputs": [...]}}.',
            )
        return theirs | outputs

    def refuse_unknown(self, names: Collection[str]) -> None:
        """Raises for a feature that the model lacks."""
        for name in names:
            if name not in self._known:
                raise InputError(self._unknown(name))

    def warn_of_unknown(self, names: Collection[str]) -> None:
        """Logs the first few features that are sent in vain, once each."""
        for name in names:
            is_new = name not in self._known and name[:60] not in self._warned
            if is_new and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(name[:60])
                logger.warning("A feature of a request is ignored. %s", self._unknown(name))

    def _unknown(self, name: str) -> str:
        return f"The model has no input {name!r:.60}. {suggest(name[:60], sorted(self._known))}"


class ModelCall(NamedTuple):
    """A request that has been read. `reply` makes the response from the model's predictions."""

    endpoint: Endpoint
    features: Any
    reply: Callable[[Arrays], bytes]


class ServedVersion:
    """The signatures of one export.

    Attributes:
        models: Those that it was exported with, by name.
        endpoints: What each `signature_name` calls.
    """

    def __init__(self, models: Mapping[str, ExportedModel]) -> None:
        self.models, default = models, models[DEFAULT_SIGNATURE]
        sizers = {name: RequestSizer(model) for name, model in models.items()}
        sizer = sizers[DEFAULT_SIGNATURE]
        self.endpoints = {name: Endpoint(models[name], sizers[name], "", name) for name in models}
        heads = dict.fromkeys(n.partition("/")[0] for n in default.output_names if "/" in n)
        others = [(alias, "", alias) for alias in _ALIASES]
        others += [(head, f"{head}/", DEFAULT_SIGNATURE) for head in heads]
        others += [(f"{h}/{alias}", f"{h}/", alias) for h in heads for alias in _ALIASES]
        for name, head, alias in others:
            self.endpoints.setdefault(name, Endpoint(default, sizer, head, alias))

    def endpoint(self, name: Any) -> Endpoint:
        """What a request's `signature_name` calls."""
        name = name or DEFAULT_SIGNATURE
        if not isinstance(name, str) or name not in self.endpoints:
            raise InputError(
                f"There is no signature {name!r:.60}. There are: {listing(self.endpoints, 50)}."
            )
        return self.endpoints[name]

    def warm_up(self) -> None:
        """Does what the first request to each signature would otherwise wait for."""
        for name, model in self.models.items():
            if doubt := model.why_rows_may_mix:
                logger.info("Requests to %s are computed one by one, because %s.", name, doubt)
            try:
                model(made_up_batch(model.signature.inputs))
            except Exception as error:  # real rows may suit it better than made-up ones
                logger.warning("The signature %s could not be warmed up: %s", name, error)


def classes_and_scores(outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """A label and a score for each class of each row."""
    scores = outputs.get("probabilities")
    if scores is None or scores.ndim != 2:
        raise _unfit("Classifying", "'probabilities' of shape [rows, classes]", outputs)
    named = (outputs[name] for name in ("all_classes", "classes") if name in outputs)
    labels = next((v for v in named if v.shape == scores.shape), np.full(scores.shape, ""))
    return labels.astype(str).astype(object), scores


def regression_values(outputs: Arrays, rows: int) -> list[float]:
    """One number for each of `rows`."""
    names = outputs if len(outputs) == 1 else ("predictions", "logistic")
    values = next((outputs[name] for name in names if name in outputs), None)
    if values is None or values.dtype == object or values.size != rows:
        raise _unfit("Regressing", "'predictions' with one number for each row", outputs)
    return values.ravel().tolist()


def rows_to_columns(rows: list[Any]) -> dict[str, list[Any]]:
    """Rows as columns, with None where a row lacks a feature."""
    if not all(isinstance(row, dict) for row in rows):
        raise InputError('Each row must be an object, such as {"age": 39}.')
    if len(rows) == 1:
        return {name: [value] for name, value in rows[0].items()}
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) * len(rows) > 2**16 + 64 * sum(map(len, rows)):
        raise InputError("The rows must have the same features, but they have few in common.")
    return {name: [row.get(name) for row in rows] for name in names}


def example_features(
    endpoint: Endpoint, rows: list[Any], context: dict[str, Any], limit: int
) -> dict[str, list[Any]]:
    """The features in some examples and their `context`, read as `tf.Example`s would be."""
    signature = endpoint.model.signature
    check_values(len(rows) * sum(_cost(context.get(name)) for name in signature.inputs), limit)
    columns = rows_to_columns(rows)
    endpoint.warn_of_unknown([*columns, *context])
    if both := sorted(context.keys() & columns.keys()):
        raise InputError(f'{listing(both)} is in both "context" and "examples". Give it once.')
    for name, spec in signature.inputs.items():
        if name not in columns and (name in context or spec.ragged or spec.default is not None):
            columns[name] = [context.get(name)] * len(rows)
        if spec.ragged and signature.parse_spec:
            columns[name] = [_as_list(value) for value in columns[name]]
        elif not spec.ragged and name in columns:
            columns[name] = [_shaped(value, spec.shape) for value in columns[name]]
    return columns


def _cost(shared: Any) -> int:
    """The values that each row gets from a context. Text is read anew, so its length counts."""
    items, cost = [shared], 0
    while items:
        cost += sum(1 + len(own) // 8 if isinstance(own, str | bytes) else 1 for own in items)
        items = [item for own in items if isinstance(own, list) for item in own]
    return cost


def _shaped(value: Any, shape: Sequence[int | None]) -> Any:
    """The flat values of an example in their feature's shape, if they fit it."""
    values = object_array(_as_list(value))
    try:
        return values.reshape([size or -1 for size in shape]).tolist() if values.size else None
    except ValueError:
        return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _unfit(method: str, needed: str, outputs: Mapping[str, Any]) -> InputError:
    return InputError(
        f"{method} needs a prediction {needed}, but the model has {listing(outputs, 12)}. "
        "Use :predict, or name one head in signature_name."
    )
