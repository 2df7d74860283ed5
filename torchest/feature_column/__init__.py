"""Feature columns: from raw values to tensors, with TensorFlow's ids."""

from torchest.feature_column.builders import (
    bucketized_column,
    categorical_column_with_dynamic_ids,
    categorical_column_with_hash_bucket,
    categorical_column_with_identity,
    categorical_column_with_vocabulary_file,
    categorical_column_with_vocabulary_list,
    crossed_column,
    embedding_column,
    indicator_column,
    numeric_column,
    shared_embeddings,
    weighted_categorical_column,
)
from torchest.feature_column.columns import FeatureColumn
from torchest.feature_column.encoder import FeatureEncoder
from torchest.feature_column.layers import DenseFeatures, LinearModel
from torchest.feature_column.normalizers import Standardize
from torchest.feature_column.parsing import (
    classifier_parse_example_spec,
    make_parse_example_spec,
    regressor_parse_example_spec,
)
from torchest.feature_column.sequence_builders import (
    sequence_categorical_column_with_dynamic_ids,
    sequence_categorical_column_with_hash_bucket,
    sequence_categorical_column_with_identity,
    sequence_categorical_column_with_vocabulary_file,
    sequence_categorical_column_with_vocabulary_list,
    sequence_numeric_column,
)
from torchest.feature_column.sequence_features import SequenceFeatures

__all__ = [
    "DenseFeatures",
    "FeatureColumn",
    "FeatureEncoder",
    "LinearModel",
    "SequenceFeatures",
    "Standardize",
    "bucketized_column",
    "categorical_column_with_dynamic_ids",
    "categorical_column_with_hash_bucket",
    "categorical_column_with_identity",
    "categorical_column_with_vocabulary_file",
    "categorical_column_with_vocabulary_list",
    "classifier_parse_example_spec",
    "crossed_column",
    "embedding_column",
    "indicator_column",
    "make_parse_example_spec",
    "numeric_column",
    "regressor_parse_example_spec",
    "sequence_categorical_column_with_dynamic_ids",
    "sequence_categorical_column_with_hash_bucket",
    "sequence_categorical_column_with_identity",
    "sequence_categorical_column_with_vocabulary_file",
    "sequence_categorical_column_with_vocabulary_list",
    "sequence_numeric_column",
    "shared_embeddings",
    "weighted_categorical_column",
]
