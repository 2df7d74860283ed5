"""What to parse out of a `tf.Example` for a set of columns."""

from collections.abc import Iterable
from typing import Any

import torch

from torchest.core.errors import ConfigError
from torchest.data.features import Feature, FixedLenFeature
from torchest.feature_column.builders import numeric_column
from torchest.feature_column.columns import FeatureColumn, NumericColumn
from torchest.feature_column.table_layout import as_columns


def make_parse_example_spec(feature_columns: Iterable[FeatureColumn]) -> dict[str, Feature]:
    """The features that the columns read, each with how to parse it."""
    spec: dict[str, Feature] = {}
    for column in as_columns(feature_columns):
        for key, feature in column.needs():
            if spec.setdefault(key, feature) != feature:
                raise ConfigError(
                    f"Columns read {key!r} both as {spec[key]} and as {feature}. Make them agree. "
                    "A cross reads a plain key as text: give it the key's column instead."
                )
    return spec


def classifier_parse_example_spec(
    feature_columns: Iterable[FeatureColumn],
    label_key: str,
    label_dtype: Any = torch.int64,
    label_default: Any = None,
    weight_column: str | NumericColumn | None = None,
) -> dict[str, Feature]:
    """`make_parse_example_spec`, with a classifier's label and its weight."""
    label = FixedLenFeature((1,), label_dtype, label_default)
    return _with_label(feature_columns, label_key, label, weight_column)


def regressor_parse_example_spec(
    feature_columns: Iterable[FeatureColumn],
    label_key: str,
    label_dtype: Any = torch.float32,
    label_default: Any = None,
    label_dimension: int = 1,
    weight_column: str | NumericColumn | None = None,
) -> dict[str, Feature]:
    """`make_parse_example_spec`, with a regressor's label and its weight."""
    label = FixedLenFeature((label_dimension,), label_dtype, label_default)
    return _with_label(feature_columns, label_key, label, weight_column)


def _with_label(
    columns: Iterable[FeatureColumn],
    label_key: str,
    label: Feature,
    weight: str | NumericColumn | None,
) -> dict[str, Feature]:
    columns = as_columns(columns)
    if weight is not None:
        columns.append(numeric_column(weight) if isinstance(weight, str) else weight)
    spec = make_parse_example_spec(columns)
    if label_key in spec:
        raise ConfigError(f"{label_key!r} cannot be both the label and a feature.")
    return {**spec, label_key: label}
