"""What `torchest predict` predicts with: the checkpoint of a job file, or an export."""

import abc
import collections
from collections.abc import Iterator, Sequence
from typing import Any

from torchest import export
from torchest.canned.estimators import CannedEstimator
from torchest.cli.job import Job
from torchest.cli.predict_output import Columns
from torchest.core import files
from torchest.core.errors import ConfigError
from torchest.data.features import FixedLenFeature, VarLenFeature
from torchest.estimator.estimator import context_of
from torchest.export import export_dir
from torchest.export.signature import Input
from torchest.export.tracing import flatten_predictions
from torchest.feature_column import FeatureEncoder


class Predictor(abc.ABC):
    """A function of a batch of raw features.

    Attributes:
        spec: The features that it is known to read, as a `tf.Example` holds them.
        dtypes: The types in which to read them, where that matters.
        reads_others: Whether it may read other features too.
        identity: Tells it from any other model, and from other weights.
    """

    spec: dict[str, Any]
    dtypes: dict[str, Any]
    reads_others: bool
    identity: Any

    @abc.abstractmethod
    def __call__(self, features: Columns) -> Columns:
        """The predictions, by name."""


def open_predictor(
    source: str, overrides: Sequence[str], checkpoint: str | None, signature: str | None
) -> Predictor:
    """The model of `source`, which is a job file, an export or a folder of exports."""
    if not files.list_names(source):
        if signature is not None:
            raise ConfigError(f"--signature is for an export, but {source} is none.")
        return _JobPredictor(Job(source, overrides), checkpoint)
    if overrides or checkpoint:
        what = "--checkpoint" if checkpoint else f"The override {overrides[0]}"
        raise ConfigError(f"{what} is for a job file, but {source} is a folder.")
    return _ExportPredictor(source, signature)


class _JobPredictor(Predictor):
    def __init__(self, job: Job, checkpoint: str | None) -> None:
        context = context_of(job.estimator)
        weights, module = context.load_for_prediction(checkpoint)
        encoder = FeatureEncoder.of(module.model)
        self.spec, self.dtypes = encoder.feature_spec, encoder.dtypes
        self.reads_others = not isinstance(job.estimator, CannedEstimator)
        self.identity = job.resolved(), weights.weights_id, weights.step
        self._given = given = collections.deque[Columns]()

        def input_fn() -> Iterator[Columns]:
            while given:
                yield given.popleft()

        path = weights.path if weights.weights_id else checkpoint  # though a newer one may come
        self._batches = job.estimator.predict(input_fn, None, None, path, False)

    def __call__(self, features: Columns) -> Columns:
        self._given.append(features)
        return flatten_predictions(next(self._batches))


class _ExportPredictor(Predictor):
    def __init__(self, source: str, signature_name: str | None) -> None:
        self._model = export.load(source, signature_name)
        signature = self._model.signature
        self.spec = dict(signature.parse_spec or {k: _spec(v) for k, v in signature.inputs.items()})
        self.dtypes = {name: feature.dtype for name, feature in self.spec.items()}
        self.reads_others = False
        self.identity = export_dir.read_signature(self._model.path), signature_name

    def __call__(self, features: Columns) -> Columns:
        return self._model({name: features[name] for name in self.spec if name in features})


def _spec(given: Input) -> FixedLenFeature | VarLenFeature:
    if given.ragged or None in given.shape:
        return VarLenFeature(given.dtype)
    return FixedLenFeature([size or 0 for size in given.shape], given.dtype, given.default)
