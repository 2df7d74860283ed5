"""Loading an export, and predicting with it."""

import contextlib
import functools
import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchest.core import files, nest
from torchest.core.errors import ConfigError, ExportError, InputError
from torchest.core.logs import warn_once
from torchest.data.formats.example import parse_example
from torchest.export import export_dir, recurrent, uneven_rows  # noqa: F401  (programs call recurrent)
from torchest.export.inputs import coerce_features, count_rows
from torchest.export.row_proof import why_rows_may_mix
from torchest.export.shared_weights import borrow_weights
from torchest.export.signature import DEFAULT_SIGNATURE, EXAMPLES, Output, Signature, signatures_in
from torchest.export.table_files import SortedRows, read_table
from torchest.feature_column import FeatureColumn, FeatureEncoder
from torchest.feature_column.normalizers import TracedNormalizer

logger = logging.getLogger(__name__)

PROGRAM, ENCODER, ASSETS = "program.pt2", "encoder", "assets.extra"
# Building guards takes quadratic time, so larger programs use torch's simpler shape check.
_MOST_GUARDED_ARGUMENTS = 100


class ExportedModel:
    """A function from a dict of raw features to a dict of arrays. `load` makes one.

    Attributes:
        path: The export's folder.
        global_step: The step of the checkpoint that it was made from.
        signature: The types and shapes of its inputs and outputs.
        signature_names: Those of all the export's signatures, for `load`.
    """

    def __init__(
        self,
        program: Callable[..., Sequence[torch.Tensor]],
        encoder: FeatureEncoder,
        signature: Signature,
        path: str,
        global_step: int,
        signature_names: Sequence[str] = (DEFAULT_SIGNATURE,),
        row_doubt: str | None = "its program has not been examined",
    ) -> None:
        self.path, self.global_step = path, global_step
        self.signature_names, self._row_doubt = list(signature_names), row_doubt
        self._program, self._encoder, self.signature = program, encoder, signature
        self._vocabularies = {
            name: np.array(output.vocabulary, object)
            for name, output in signature.outputs.items()
            if output.vocabulary is not None
        }

    @property
    def input_names(self) -> list[str]:
        """The raw features that it takes. Any others are ignored."""
        return list(self.signature.inputs)

    @property
    def output_names(self) -> list[str]:
        """The predictions that it returns."""
        return list(self.signature.outputs)

    def __call__(self, features: Any) -> dict[str, np.ndarray]:
        """The predictions for a batch, as `Estimator.predict` gives them.

        An export that parses also takes `{"examples": [serialized, ...]}`. If there is only one
        input, its value may be passed in place of the dict.
        """
        given = raw_features(self, features)
        if not (groups := uneven_rows.groups_by_shape(given, self.signature.inputs)):
            return self._predict(given)
        if doubt := self.why_rows_may_mix:
            raise InputError(
                f"The rows differ in shape, and cannot be computed apart because {doubt}. Pad "
                "them, or send rows of one shape together."
            )
        parts = [self._predict(uneven_rows.take(given, self.input_names, rows)) for rows in groups]
        return uneven_rows.in_order(parts, groups)

    @functools.cached_property
    def why_rows_may_mix(self) -> str | None:
        """None if a row's predictions provably come from that row alone, or else why not."""
        if self._row_doubt:
            return self._row_doubt
        found = (getattr(column, "normalizer_fn", None) for column in columns_of(self))
        for program in {fn.program for fn in found if isinstance(fn, TracedNormalizer)}:
            if doubt := why_rows_may_mix(torch.export.load(io.BytesIO(program)), 1):
                return f"in a normalizer_fn, {doubt}"
        return None

    def _predict(self, features: Mapping[str, Any]) -> dict[str, np.ndarray]:
        raw = coerce_features(features, self.signature.inputs)
        encoded = self._encoder(raw)
        results = iter(self._compute([encoded[name] for name in self.signature.arguments]))
        return {
            name: _passed_on(raw, output) if output.feature else self._decoded(name, next(results))
            for name, output in self.signature.outputs.items()
        }

    def __repr__(self) -> str:
        return f"ExportedModel({self.path!r}, global_step={self.global_step})"

    @torch.no_grad()
    def _compute(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        try:
            return self._program(*arguments)
        except (AssertionError, IndexError) as error:  # a shape or an id that it does not take
            raise InputError(f"The model cannot compute on these features: {error}") from error
        except RuntimeError as error:
            # torch raises this for a bad id too. If zeros of the same shapes also fail, as they do
            # when memory has run out, the caller's values are not the cause.
            try:
                self._program(*map(torch.zeros_like, arguments))
            except (AssertionError, IndexError, RuntimeError):
                raise error from None
            logger.warning("The export %s failed on a caller's values: %s", self.path, error)
            raise InputError(f"The model cannot compute on these features: {error}") from error

    def _decoded(self, name: str, result: torch.Tensor) -> np.ndarray:
        array = nest.to_numpy(result)
        return self._vocabularies[name][array] if name in self._vocabularies else array


def raw_features(model: ExportedModel, features: Any) -> Mapping[str, Any]:
    """What a caller gave `model`, as a dict of its inputs. Serialized examples are parsed."""
    spec = model.signature.parse_spec
    if not isinstance(features, Mapping):
        names = model.input_names
        if not spec and len(names) > 1:
            raise InputError(f"The model takes a dict with the features {', '.join(names)}.")
        features = {EXAMPLES if spec else names[0]: features}
    if spec and EXAMPLES in features and EXAMPLES not in spec:
        count_rows({EXAMPLES: features[EXAMPLES]})
        if beside := next((name for name in spec if name in features), None):
            warn_once(__name__, f"{beside!r} is ignored beside {EXAMPLES!r}. Put it into those.")
        return parse_example(features[EXAMPLES], spec)
    return features


def columns_of(model: ExportedModel) -> list[FeatureColumn]:
    """The columns that `model` encodes, and those that they are made of."""
    blocks = model._encoder._blocks.values()  # noqa: SLF001
    return [part for block in blocks for column in block.columns for part in column.walk()]


def load(path: files.PathLike, signature: str | None = None) -> ExportedModel:
    """The export at `path`, or the newest in that folder. It needs none of the model's code.

    Loading a `torch.export` program can unpickle, so load only exports that you trust.

    Args:
        path: An export, or a folder of them.
        signature: The name of one of its `signatures`, in place of the default one.
    """
    name = DEFAULT_SIGNATURE if signature is None else signature
    return load_signatures(path, [name])[name]


def load_signatures(
    path: files.PathLike, names: Sequence[str] | None = None
) -> dict[str, ExportedModel]:
    """Some of the signatures of an export, or all. They share their weights and their tables."""
    path = export_dir.find_export(path)
    saved = export_dir.read_signature(path)
    described = signatures_in(saved)
    for name in names or ():
        if not isinstance(name, str) or name not in described:
            raise ExportError(
                f"The export {path} has no signature {name!r}. It has: {', '.join(described)}."
            )
    for name, expected in saved["files"].items():
        _verify(path, name, expected)
    tables = [read_table(files.join(path, name)) for name in saved.get("tables", ())]
    with _loading(path, saved["torch"]):
        default = _read_program(files.join(path, PROGRAM))
    models = {}
    for name in names or described:
        own, exported = described[name], default
        folder, signature = own.get("folder", ""), Signature.from_json(own)
        with _loading(path, saved["torch"]):
            if name != DEFAULT_SIGNATURE:
                exported = _read_program(files.join(path, folder + PROGRAM))
                borrow_weights(exported, default, own["borrows"])
            program = as_function(exported, tables)
        try:
            encoder = FeatureEncoder.load(files.join(path, folder + ENCODER))
        except ConfigError as error:
            raise ExportError(f"The export {path} cannot be loaded. {error}") from error
        doubt = why_rows_may_mix(exported, len(signature.arguments))
        models[name] = ExportedModel(
            program, encoder, signature, path, saved["global_step"], tuple(described), doubt
        )
    return models


def _read_program(path: str) -> torch.export.ExportedProgram:
    return torch.export.load(io.BytesIO(files.read(path)))


@contextlib.contextmanager
def _loading(path: str, writer: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(
            f"torch {torch.__version__} cannot load {path}, which torch {writer} wrote: "
            f"{error} Install that version, or export the model again."
        ) from error


def as_function(
    program: torch.export.ExportedProgram, tables: Sequence[SortedRows] = ()
) -> Callable[..., Sequence[torch.Tensor]]:
    """`program`, ready to be called on the features. Its dynamic `tables` follow those."""
    arguments = len(program.graph_signature.user_inputs)
    module = program.module(check_guards=arguments <= _MOST_GUARDED_ARGUMENTS)
    held = [tensor for table in tables for tensor in table]
    return (lambda *features: module(*features, *held)) if held else module


def _verify(path: str, name: str, expected: dict[str, int]) -> None:
    try:
        if export_dir.checksum(files.join(path, name)) == expected:
            return
        problem = "is not the file that was written"
    except OSError as error:
        problem = f"cannot be read ({error.strerror or error})"
    raise ExportError(f"The export {path} is damaged: {name} {problem}. Copy or export it again.")


def _passed_on(raw: Mapping[str, Any], output: Output) -> np.ndarray:
    column = raw[output.feature or ""]
    if isinstance(column, torch.Tensor):
        return nest.to_numpy(column)
    return column if isinstance(column, np.ndarray) else nest.object_array(column)
