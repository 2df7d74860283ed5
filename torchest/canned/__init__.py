"""Heads, and ready-made estimators on feature columns."""

from torchest.canned.classification import BinaryClassHead, MultiClassHead, MultiLabelHead
from torchest.canned.combined import (
    DNNLinearCombinedClassifier,
    DNNLinearCombinedEstimator,
    DNNLinearCombinedRegressor,
)
from torchest.canned.dnn import DNNClassifier, DNNEstimator, DNNRegressor
from torchest.canned.head import Head
from torchest.canned.linear import LinearClassifier, LinearEstimator, LinearRegressor
from torchest.canned.multi_head import MultiHead
from torchest.canned.regression import LogisticRegressionHead, PoissonRegressionHead, RegressionHead

__all__ = [
    "BinaryClassHead",
    "DNNClassifier",
    "DNNEstimator",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedEstimator",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "Head",
    "LinearClassifier",
    "LinearEstimator",
    "LinearRegressor",
    "LogisticRegressionHead",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "PoissonRegressionHead",
    "RegressionHead",
]
