"""scikit-learn estimators. They compute in float64 on the CPU, whatever JAX's settings."""

from implicit_norms.estimators.max_margin import MaxMarginClassifier
from implicit_norms.estimators.min_norm import MinNormRegressor
from implicit_norms.estimators.ntk_features import NTKFeatures
from implicit_norms.estimators.trained import OptaxClassifier, OptaxRegressor

__all__ = [
    "MaxMarginClassifier",
    "MinNormRegressor",
    "NTKFeatures",
    "OptaxClassifier",
    "OptaxRegressor",
]
