"""scikit-learn estimators. They compute in float64 on the CPU, whatever JAX's settings.

`MinNormRegressor` and `MaxMarginClassifier` solve for the weights that are optimal in a chosen
norm. `OptaxRegressor` and `OptaxClassifier` run an optimizer, which chooses the norm itself.
`NTKFeatures` before any of them makes it an infinitely wide network.

A fitted model is plain NumPy arrays. Tables are padded to a few shared shapes, so the folds of a
cross-validation reuse each other's compiled programs.
"""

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
