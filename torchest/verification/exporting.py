"""Comparing an export with `predict`, on the job's own rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchest.core import files, nest
from torchest.core.errors import TorchestError
from torchest.core.estimator_spec import ModeKeys
from torchest.core.tracebacks import describe
from torchest.estimator.estimator import Estimator
from torchest.estimator.input_fn import Input, InputFn
from torchest.export.model import load
from torchest.export.receivers import ReceiverFn, build_raw_serving_input_receiver_fn
from torchest.export.signature import BARE_INPUT
from torchest.export.tracing import flatten_predictions
from torchest.feature_column import FeatureEncoder
from torchest.verification.report import Result

_BATCHES = 4
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2

Predictions = Mapping[str, Any]


def check_export(estimator: Estimator, input_fn: Input, receiver_fn: ReceiverFn | None) -> Result:
    """Exports the newest checkpoint, and has it predict some batches, and a row by itself."""
    config = estimator.config
    try:
        source = InputFn(input_fn)
        features = source.first_features(ModeKeys.TRAIN, estimator.params, config, _BATCHES)
        wanted = _predict(estimator, features)
        chosen = receiver_fn or _receiver_like(estimator, features)
    except Exception as error:
        status: Any = "skip" if receiver_fn is None else "FAIL"
        return status, f"The job cannot predict or export these batches. {describe(error)}"
    tolerance = _TOLERANCE if config.precision == "fp32" else _COARSE_TOLERANCE
    # The batch's position seeds its random draws, so a second copy gets different ones.
    if name := _differing(_predict(estimator, features[:1] * 2)[1], wanted[0], tolerance):
        return "FAIL", (
            f"predict gives another {name!r} each time for the same rows. model_fn draws random "
            "numbers or keeps state in mode PREDICT. If it calls F.dropout, pass "
            "training=model.training."
        )
    try:
        base = files.join(estimator.model_dir, "export")
        exported = load(estimator.export_saved_model(base, chosen) or base)
        found = [exported(batch) for batch in features]
        alone = exported(nest.slice_rows(features[0], 0, 1))
    except TorchestError as error:
        return "FAIL", describe(error)
    for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True), 1):
        if name := _differing(ours, theirs, tolerance):
            return "FAIL", (
                f"The export gives another {name!r} than predict for batch {number}. model_fn "
                "probably takes a size or a value out of a tensor, which the export then holds "
                "as a constant. Compute with tensors and with x.shape[0] only."
            )
    if name := next((n for n, v in alone.items() if v.ndim != np.ndim(wanted[0].get(n, v))), None):
        return "FAIL", (
            f"{name!r} has the shape {alone[name].shape} for one row, and {wanted[0][name].shape} "
            "for a batch. If model_fn calls squeeze(), name the axis: squeeze(-1)."
        )
    first_row = {
        name: wanted[0][name][:1]
        for name, value in alone.items()
        if value.shape == (1, *wanted[0][name].shape[1:]) and wanted[0][name].ndim
    }
    if name := _differing(alone, first_row, tolerance):
        return "FAIL", (
            f"A row gets another {name!r} by itself than in a batch, so a server's answer would "
            "depend on the other rows of a request. In mode PREDICT, take no mean, softmax or "
            "other statistic over the first axis."
        )
    return "ok", f"The export gives what predict does, for {len(found)} batches and for one row."


def _predict(estimator: Estimator, features: Sequence[Any]) -> list[Predictions]:
    batches = estimator.predict([(batch,) for batch in features], yield_single_examples=False)
    return [flatten_predictions(batch) for batch in batches]


def _receiver_like(estimator: Estimator, features: Sequence[Any]) -> ReceiverFn | None:
    """A receiver that accepts all these batches, or None if feature columns define the input."""
    columns = [batch if isinstance(batch, Mapping) else {BARE_INPUT: batch} for batch in features]
    if isinstance(features[0], Mapping):
        read = FeatureEncoder.of(estimator.load_model()).feature_spec
        if read and (type(estimator) is not Estimator or read.keys() >= features[0].keys()):
            return None
    axes = {
        name: {
            axis
            for other, axis in itertools.product(columns, range(1, value.ndim))
            if other[name].shape[axis] != value.shape[axis]
        }
        for name, value in columns[0].items()
        if isinstance(value, torch.Tensor)
    }
    return build_raw_serving_input_receiver_fn(features[0], dynamic_axes=axes)


def _differing(found: Predictions, wanted: Predictions, tolerance: float) -> str | None:
    """The name of a prediction in `wanted` that `found` does not match."""
    arrays = {name: value for name, value in wanted.items() if isinstance(value, np.ndarray)}
    # Rounding can flip an argmax, so other values count only where there are no floats.
    floats = {name: value for name, value in arrays.items() if value.dtype.kind == "f"}
    for name, theirs in (floats or arrays).items():
        ours = np.asarray(found.get(name))
        if ours.shape != theirs.shape:
            return name
        if floats:
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            if not np.allclose(ours, theirs, 0, tolerance * scale + 1e-7, equal_nan=True):
                return name
        elif not np.array_equal(ours, theirs):
            return name
    return None
