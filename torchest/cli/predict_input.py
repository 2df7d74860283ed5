"""Reading the file that `torchest predict` is given, in the types that the model needs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ruamel.yaml import YAML, YAMLError

from torchest.canned.estimator import CannedEstimator
from torchest.cli.job import Job
from torchest.core import files
from torchest.core.errors import ConfigError, suggest
from torchest.data import Dataset, FixedLenFeature
from torchest.data.formats import storage
from torchest.feature_column import FeatureEncoder

_TEXT_OPTIONS = ("comment", "delimiter", "decimal", "thousands", "encoding", "compression_type")
_LIST_OPTIONS = ("columns", "column_names", "na_values")


def read_rows(
    job: Job, checkpoint: str | None, path: str, keep: Sequence[str], options: Sequence[str]
) -> Dataset:
    """The rows of `path`, with the columns in `keep`. `options` are the reader's, as `a=b`."""
    encoder = FeatureEncoder.of(job.estimator._load_for_prediction(checkpoint)[1].model)
    spec = encoder.feature_spec
    first = storage.find(path)[0]
    if ".tfrecord" in files.split(first.path)[1].lower():
        if not spec:
            raise ConfigError("Only feature columns say how to parse TFRecord. Use CSV or Parquet.")
        features = dict.fromkeys(keep, FixedLenFeature((), str)) | spec
        return _call(Dataset.from_tfrecord, path, {"features": features}, options)
    reader = Dataset.from_parquet if first.head(4) == b"PAR1" else Dataset.from_csv
    # A cross takes a plain key of any type and hashes each differently, so that is left as read.
    dtypes = {name: feature.dtype for name, feature in spec.items() if name in encoder._typed}
    defaults = {name: getattr(feature, "default_value", None) for name, feature in spec.items()}
    settings: dict[str, Any] = {
        "dtypes": dtypes,
        "defaults": {name: v for name, v in defaults.items() if isinstance(v, int | float)},
    }
    if isinstance(job.estimator, CannedEstimator):  # any other may read more than its columns do
        copied = [name for name in dict.fromkeys(keep) if name not in spec]
        settings["columns"] = [*spec, *copied]
        dtypes.update(dict.fromkeys(copied if reader is Dataset.from_csv else (), str))
    return _call(reader, path, settings, options)


def _call(
    reader: Callable[..., Dataset], path: str, settings: dict[str, Any], options: Sequence[str]
) -> Dataset:
    taken = inspect.signature(reader).parameters
    known = [name for name in taken if not name.startswith(("files", "features", "label"))]
    for option in options:
        name, equals, text = option.partition("=")
        if not equals or name not in known:
            raise ConfigError(f"--read takes OPTION=VALUE, not {option!r}. {suggest(name, known)}")
        value = _value(name, text)
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return reader(path, **settings)


def _value(name: str, text: str) -> Any:
    if name in _TEXT_OPTIONS:
        return text.replace("\\t", "\t")
    if name in _LIST_OPTIONS:
        return [item.strip().strip("'\"") for item in text.strip("[]").split(",")]
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        raise ConfigError(f"--read {name} must be YAML, such as {{a: 1}}, not {text!r}.") from None
