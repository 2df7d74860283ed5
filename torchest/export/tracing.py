"""Tracing a `model_fn` in mode PREDICT into a program of tensors."""

import contextlib
import io
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from torchest.core import seeds
from torchest.core.errors import ExportError
from torchest.core.estimator_spec import ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.core.torch_internals import lines_that_fixed
from torchest.core.tracebacks import user_line
from torchest.data.features import dtype_name
from torchest.export.receivers import Receiver
from torchest.export.recurrent import AnyLength
from torchest.export.signature import BARE_INPUT, BARE_OUTPUT, Output, Signature
from torchest.feature_column import FeatureEncoder
from torchest.feature_column.blocks import TYPES
from torchest.feature_column.sequence_features import step_leaves
from torchest.feature_column.vocabulary import VocabularyIds
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables

_ADVICE = (
    "In mode PREDICT, compute with tensors only: use torch.where in place of an `if` on a value, "
    "x.shape[0] in place of len(x), and no .numpy() or .tolist()."
)
_PACKED_ADVICE = (
    "torch.export cannot trace a PackedSequence, because its shape depends on the rows' lengths. "
    "Run the RNN on the padded tensor, and mask or index its outputs by length. That gives the "
    "same values unless the RNN is bidirectional; train a bidirectional one without packing too."
)


@dataclass(frozen=True)
class Traced:
    """All that an export holds."""

    program: torch.export.ExportedProgram
    encoder: FeatureEncoder
    signature: Signature


def features_read(module: ModelFnModule, receiver: Receiver, step: int) -> set[str]:
    """The raw features that `model_fn` may read, once those for its columns have been encoded."""
    if not (encoded := _encoder(receiver).feature_spec):
        return set(receiver.inputs)
    return features_touched(module, receiver, step) | (receiver.inputs.keys() - encoded.keys())


def features_touched(module: ModelFnModule, receiver: Receiver, step: int) -> set[str]:
    """The features that `model_fn` looks at when it is given both the raw and the encoded ones."""
    features = _Watched(_encoder(receiver)(receiver.example))
    with as_export_error(), seeds.preserved(), torch.no_grad():
        module(features, None, ModeKeys.PREDICT, step)
    return features.read


def trace(
    module: ModelFnModule, receiver: Receiver, step: int, read: Collection[str] | None = None
) -> Traced:
    """Traces `module` for any number of rows. It reads no weight, and keeps no example value.

    The program takes only the raw features in `read`, if given. Each costs time at every load.
    """
    encoder = _encoder(receiver)

    def is_argument(name: str) -> bool:
        if name not in receiver.inputs:
            return not name.endswith(f"/{TYPES}")
        return receiver.inputs[name].is_tensor and (read is None or name in read)

    tensors = {
        name: torch.zeros(value.shape, dtype=value.dtype)
        for name, value in encoder(receiver.example).items()
        if is_argument(name)
    }
    axes = tuple(_dynamic_axes(name, tensor, receiver) for name, tensor in tensors.items())
    dynamic = torch.export.Dim.DYNAMIC
    for name, keys in step_leaves(nn.ModuleList(receiver.layers)).items():
        if any(own.ragged or None in own.shape for own in (receiver.inputs[k] for k in keys)):
            rows, steps, *rest = tensors[name].shape  # an axis of size 1 would count as fixed
            tensors[name] = tensors[name].new_zeros(rows, max(steps, 2), *rest)
            axes[list(tensors).index(name)][1] = dynamic
    links = list(dynamic_tables(module.model).values())
    # An example is saved with the program, so it cannot be the table itself.
    tables = [
        tensor
        for weight in (link.table.weight for link in links)
        for tensor in (torch.arange(2), weight.new_zeros(2, weight.shape[1]))
    ]
    must_vary = [(i, axis) for i, own in enumerate(axes) for axis in own if own[axis] is dynamic]
    outputs: dict[str, Output] = {}

    class Program(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            features: dict[str, Any] = {name: _Opaque(name) for name in receiver.inputs}
            features.update(zip(tensors, values, strict=False))
            for link, at in zip(links, range(len(tensors), len(values), 2), strict=True):
                link.traced = values[at], values[at + 1]
            sizes = [values[place].shape[axis] for place, axis in must_vary]
            results = []
            with AnyLength():
                predictions = predict(self.module, features, receiver, step)
            for name, value in predictions.items():
                outputs[name], result = _describe(name, value, receiver)
                results += result
            _refuse_fixed_sizes(sizes)
            return tuple(results)

    examples, axes = (*tensors.values(), *tables), (*axes, *[{0: dynamic}] * len(tables))
    try:
        with as_export_error(), _quiet_on_failure(), torch.no_grad():
            program = torch.export.export(Program(), examples, dynamic_shapes=(axes,), strict=False)
    finally:
        for link in links:
            link.traced = None
    if all(output.feature for output in outputs.values()):
        raise ExportError("The model cannot be exported: none of its predictions is a tensor.")
    signature = Signature(
        receiver.inputs, tuple(tensors), outputs, receiver.parse_spec, receiver.unread
    )
    return Traced(program, encoder, signature)


def predict(
    module: ModelFnModule, features: Mapping[str, Any], receiver: Receiver, step: int
) -> dict[str, Any]:
    """The predictions for `features`, by name."""
    given = features[BARE_INPUT] if receiver.bare else dict(features)
    return flatten_predictions(module(given, None, ModeKeys.PREDICT, step).predictions)


def flatten_predictions(value: Any, keys: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Nested predictions as a flat dict, whose keys are the paths joined with slashes."""
    if isinstance(value, tuple):
        value = value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {"/".join(map(str, keys)) or BARE_OUTPUT: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= flatten_predictions(item, (*keys, *(key if isinstance(key, tuple) else (key,))))
    return flat


@contextlib.contextmanager
def as_export_error() -> Iterator[None]:
    """Turns any failure into an `ExportError` that shows the user's line behind it."""
    try:
        yield
    except Exception as error:
        line = user_line(error)
        if isinstance(error, ExportError):
            raise ExportError(f"{error}{line}") from error
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        advice = _PACKED_ADVICE if _failed_on_packed_sequence(error) else _ADVICE
        raise ExportError(f"The model cannot be exported. {cause}{line}\n{advice}") from error


def _failed_on_packed_sequence(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_code is pack_padded_sequence.__code__
        or any(isinstance(value, PackedSequence) for value in frame.f_locals.values())
        for frame in frames
    )


def _encoder(receiver: Receiver) -> FeatureEncoder:
    return FeatureEncoder.of(nn.ModuleList(receiver.layers), keep=receiver.inputs)


class _Watched(dict[str, Any]):
    """A dict that records which keys are read. Iterating or copying it counts as reading all."""

    def __init__(self, features: Mapping[str, Any]) -> None:
        super().__init__(features)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self.read.add(name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:  # with this defined, `{**features}` calls __getitem__
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name not in ("read", "keys", "__class__"):
            self.read.update(self.keys())
        return super().__getattribute__(name)


class _Opaque:
    """A placeholder for a text or ragged feature, which tracing would freeze as a constant."""

    def __init__(self, name: str) -> None:
        self.feature_name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ExportError(
            f"The model cannot be exported: it computes with the feature {self.feature_name!r}, "
            "which is text or ragged. Only feature columns can read that, and model_fn can return "
            "it unchanged. Use a column, or turn it into a tensor in the input."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __iter__ = __len__ = __getitem__ = __eq__ = __ne__ = __array__ = __str__ = _refuse
    __hash__ = object.__hash__


def _dynamic_axes(name: str, tensor: torch.Tensor, receiver: Receiver) -> dict[int, Any]:
    dim = torch.export.Dim
    if name not in receiver.inputs:  # it is encoded: the number of ids in a row may vary
        return {0: dim.DYNAMIC, 1: dim.AUTO if tensor.shape[1] > 1 else dim.STATIC}
    sizes = enumerate((None, *receiver.inputs[name].shape))
    return {axis: dim.DYNAMIC for axis, size in sizes if size is None}


def _describe(name: str, value: Any, receiver: Receiver) -> tuple[Output, list[torch.Tensor]]:
    """A prediction's place in the signature, and what the program must return for it."""
    if isinstance(value, _Opaque):
        source = receiver.inputs[value.feature_name]
        shape = (None,) if source.ragged else source.shape
        return Output(source.dtype, (None, *shape), feature=value.feature_name), []
    tensor = value.ids if isinstance(value, VocabularyIds) else value
    if not isinstance(tensor, torch.Tensor):
        raise ExportError(
            f"The model cannot be exported: its prediction {name!r} is a {type(value).__name__}. "
            "Return tensors; for text, return ids, or use a head with a label_vocabulary."
        )
    sizes = tuple(size if isinstance(size, int) else None for size in tensor.shape)
    if isinstance(value, VocabularyIds):
        words = tuple(value.vocabulary.tolist())
        return Output(type(words[0]).__name__, sizes, words), [tensor]
    return Output(dtype_name(tensor.dtype).replace("bfloat16", "float32"), sizes), [tensor]


def _refuse_fixed_sizes(sizes: list[Any]) -> None:
    """Raises with the line that made a dynamic size constant, which torch's error omits."""
    for size in sizes:
        if isinstance(size, torch.SymInt) and size.node.expr.is_number:
            frames = [f for f in lines_that_fixed(size) if isinstance(f, traceback.FrameSummary)]
            lines = traceback.format_list(frames)
            raise ExportError(
                "The model cannot be exported: it fixes the number of rows, or a dynamic axis, to "
                f"the example's {size}.\n{''.join(lines)}{_ADVICE}"
            )


@contextlib.contextmanager
def _quiet_on_failure() -> Iterator[None]:
    """Keeps torch from printing its half-built graph ahead of our message."""
    with contextlib.redirect_stderr(io.StringIO()) as held, warnings.catch_warnings():
        # torch's own RNNs draw this warning, and nothing is wrong with them.
        warnings.filterwarnings("ignore", r"The tensor attributes \S+\._flat_weights")
        yield
    sys.stderr.write(held.getvalue())
