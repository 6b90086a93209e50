"""scikit-learn estimators. They compute in float64 on the CPU, whatever JAX's settings.

`MinNormRegressor` and `MaxMarginClassifier` solve for the weights that are optimal in a chosen
norm. `OptaxRegressor` and `OptaxClassifier` run an optimizer, which chooses the norm itself.
`NTKFeatures` before any of them makes it an infinitely wide network.

A fitted model is plain NumPy arrays. Tables are padded to a few shared shapes, so the folds of a
cross-validation reuse each other's compiled programs.

Each keeps a data frame's column names, and can be pickled. A sparse X is fitted as a dense one; if
that would not fit in memory, the error gives its size. With default arguments, each passes
scikit-learn's `check_estimator`. These settings cannot pass one check each:

- `batch_size`, or a list or "auto" for `ridge` or `steps`: a weight of 2 does not equal two copies
  of a row, since a batch draws a row, and leave-one-out leaves it out, with all its weight.
- A classifier with `fit_intercept=False`: a heavy class cannot take nearly all predictions.
- A built optimizer: the check uses the standard `pickle`, which cannot store Optax's closures.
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
