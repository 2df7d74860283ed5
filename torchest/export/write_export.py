"""Writing an export, and a dry run that finds problems before training starts."""

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.checkpoint.documents import write_document
from torchest.core import files, nest, seeds
from torchest.core.errors import ConfigError, ExportError, InputError
from torchest.core.model_fn import ModelFnModule
from torchest.export import export_dir, tracing
from torchest.export.entry_points import EntryPoint, Signatures, entry_points, resolve_entry
from torchest.export.model import ASSETS, ENCODER, PROGRAM, ExportedModel, as_function
from torchest.export.other_sizes import other_batches
from torchest.export.receivers import EXAMPLE_ROWS, Receiver, ReceiverFn
from torchest.export.shared_weights import strip_weights
from torchest.export.signature import DEFAULT_SIGNATURE
from torchest.export.table_files import SortedRows, write_tables
from torchest.feature_column import FeatureEncoder
from torchest.feature_column.normalizers import serialize_program
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.nn.embedding import Table

Assets = Mapping[str, files.PathLike]

_TRIAL_TABLE_VALUES = 2**24  # a trial fills tables up to this size, so that it can run the model


class _NormalizerError(ExportError, ConfigError):
    """A `normalizer_fn` cannot be exported. Callers may catch either base class."""


def write_export(
    base: files.PathLike,
    module: ModelFnModule,
    step: int,
    weights_id: str,
    receiver_fn: ReceiverFn | None,
    assets: Assets | None,
    signatures: Signatures | None = None,
) -> str:
    """Exports `module`, whose weights are `weights_id` of `step`, into a new folder in `base`."""
    _check_assets(assets or {})
    _check_finite(module.model)
    entries = entry_points(receiver_fn, signatures)
    tables = _sorted_tables(module)
    contents, described = _programs(module, entries, step, tables)
    copied = {files.join(ASSETS, posixpath.normpath(n)): file for n, file in (assets or {}).items()}

    def write(folder: str) -> None:
        for name, data in contents.items():
            files.make_folder(files.split(files.join(folder, name))[0])
            files.write(files.join(folder, name), data)
        for name, source in copied.items():
            files.copy(source, files.join(folder, name))
        table_files = write_tables(folder, tables)
        names = (*contents, *copied, *table_files)
        content = {
            "global_step": step,
            "weights": weights_id,
            "torch": torch.__version__,
            **described,
            "tables": table_files,
            "files": {name: export_dir.checksum(files.join(folder, name)) for name in names},
        }
        path = files.join(folder, export_dir.SIGNATURE)
        write_document(path, "export", export_dir.FORMAT_VERSION, content)

    return export_dir.create_export(base, write)


def dry_run_export(
    module: ModelFnModule,
    receiver_fn: ReceiverFn | None,
    assets: Assets | None,
    signatures: Signatures | None = None,
) -> None:
    """Raises what `write_export` would. The tables of `module` may have been left without rows."""
    _check_assets(assets or {})
    entries = entry_points(receiver_fn, signatures)
    tables = [table for table in module.modules() if isinstance(table, Table)]
    empty = [table for table in tables if not len(table.weight)]
    small = sum(t.num_embeddings * t.embedding_dim for t in empty) <= _TRIAL_TABLE_VALUES
    for table in empty:
        one_row = table.initial_rows.make(0, 1).expand(table.num_embeddings, -1)
        rows = table.initial_rows.make(0, table.num_embeddings) if small else one_row
        table.weight = nn.Parameter(rows, table.weight.requires_grad)
    if small:
        _programs(module, entries, 0, _sorted_tables(module))
        return
    for name, entry in entries.items():
        with _naming(name):
            _saved(tracing.trace(*resolve_entry(entry, module, 0, runs=False), 0).encoder)


def _programs(
    module: ModelFnModule, entries: Mapping[str, EntryPoint], step: int, tables: list[SortedRows]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files of all signatures by name, and their description. The first holds the weights."""
    contents: dict[str, bytes] = {}
    others: dict[str, Any] = {}
    for number, (name, entry) in enumerate(entries.items()):
        with _naming(name):
            traced, encoder = _checked_trace(*resolve_entry(entry, module, step), step, tables)
            folder = f"signatures/{number}/" if number else ""
            if number == 0:
                default = traced
            else:
                borrowed = strip_weights(traced.program, default.program)
                others[name] = {**traced.signature.to_json(), "folder": folder, "borrows": borrowed}
            with tracing.as_export_error():
                contents[folder + PROGRAM] = serialize_program(traced.program)
        contents |= {f"{folder}{ENCODER}/{file}": data for file, data in encoder.items()}
    return contents, {**default.signature.to_json(), "signatures": others}


@contextlib.contextmanager
def _naming(signature: str) -> Iterator[None]:
    try:
        yield
    except (ExportError, ConfigError) as error:
        if signature == DEFAULT_SIGNATURE:
            raise
        raise type(error)(f"In the signature {signature!r}: {error}") from error


def _sorted_tables(module: ModelFnModule) -> list[SortedRows]:
    return [link.sorted_rows() for link in dynamic_tables(module.model).values()]


def _check_finite(model: nn.Module) -> None:
    """Refuses NaN, and infinity in learned tensors. Other tensors may use it as a mask."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
        values = values.float() if tensor.itemsize < 2 else values
        learned = tensor.requires_grad or name.endswith(("running_mean", "running_var"))
        if values.isnan().any() or (learned and values.isinf().any()):
            raise ExportError(
                f"The model is not exported, because {name!r} holds NaN or infinity. Export an "
                "earlier checkpoint, or train again from one."
            )


def _checked_trace(
    module: ModelFnModule, receiver: Receiver, step: int, tables: list[SortedRows]
) -> tuple[tracing.Traced, dict[str, bytes]]:
    """A trace of `module` and its encoder's files, checked against `module`'s predictions."""
    batches = [nest.take_rows(receiver.example, np.arange(n)) for n in (EXAMPLE_ROWS, 1)]
    with seeds.preserved(), torch.no_grad():
        expected = []
        for batch in batches:  # before tracing, so that lazy modules are initialized
            seeds.seed_all(0)
            with tracing.as_export_error():
                expected.append(tracing.predict(module, batch, receiver, step))
        read = tracing.features_read(module, receiver, step)
        traced = tracing.trace(module, receiver, step, read)
        encoder_files = _saved(traced.encoder)
        encoder = FeatureEncoder.from_files(encoder_files.__getitem__)
        function = as_function(traced.program, tables)
        model = ExportedModel(function, encoder, traced.signature, "", step)
        for batch, wanted in zip(batches, expected, strict=True):
            seeds.seed_all(0)
            try:
                _compare(model(batch), wanted)
            except (InputError, RuntimeError) as error:
                raise ExportError(
                    f"The model cannot be exported for {nest.count_rows(batch)} row(s). {error} "
                    "Let no step of model_fn depend on the number of rows."
                ) from error
        for what, batch in other_batches(receiver, traced.program):
            seeds.seed_all(0)
            try:
                wanted = tracing.predict(module, batch, receiver, step)
            except Exception:  # the model has no answer for this size either
                continue
            seeds.seed_all(0)
            try:
                _compare(model(batch), wanted)
            except (InputError, RuntimeError, ExportError) as error:
                raise ExportError(
                    f"The model cannot be exported: for {what}, its trace does not answer as it "
                    "does itself. Let no step of model_fn branch on that size or squeeze it away, "
                    f"or leave the axis out of dynamic_axes. The cause: {error}"
                ) from error
    return traced, encoder_files


def _compare(found: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> None:
    tensors = {name: value for name, value in wanted.items() if isinstance(value, torch.Tensor)}
    # Rounding can flip an argmax, so integers are compared only if there are no floats.
    floats = {name: value for name, value in tensors.items() if value.is_floating_point()}
    for name, tensor in (floats or tensors).items():
        ours, theirs = found.get(name), nest.to_numpy(tensor)
        tolerance = 1e-3 if tensor.itemsize > 2 else 5e-2
        if (
            ours is None
            or ours.shape != theirs.shape
            or not np.allclose(ours, theirs, tolerance, tolerance, equal_nan=True)
        ):
            raise ExportError(
                f"The model cannot be exported: its trace predicts another {name!r} than it does "
                "itself. model_fn may not change a feature before a column reads it (use a "
                "normalizer_fn), branch on the number of rows, or draw from NumPy or `random`."
            )


def _saved(encoder: FeatureEncoder) -> dict[str, bytes]:
    try:
        return encoder.to_files()
    except ConfigError as error:
        raise _NormalizerError(str(error)) from error


def _check_assets(assets: Assets) -> None:
    if not isinstance(assets, Mapping):
        raise ConfigError(f"assets_extra must be a dict from names to files, not {assets!r}.")
    for name, source in assets.items():
        if posixpath.normpath(name).split("/")[0] in ("", ".", ".."):
            raise ConfigError(f"assets_extra needs names within the export, and {name!r} is not.")
        fs, inner = files.locate(source)
        if not fs.isfile(inner):
            raise ConfigError(f"assets_extra names {source}, but there is no such file.")
