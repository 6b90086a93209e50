"""A fitted linear model with its preprocessing, on raw or NTK features.

Whichever method wins, it ends in this one form, so applying it needs none of the methods' code.
"""

from typing import NamedTuple

import numpy as np

from implicit_norms.estimators.ntk_features import kernel


class Preprocessing(NamedTuple):
    """Fills in and scales columns. With `anchors`, the result is the kernel against them.

    Attributes:
        mean: shape (d,). It centres a column, and so fills in its gaps as 0.
        scale: shape (d,), a factor. It is 0 for a column that was constant.
        anchors: the (n, d) scaled training rows, for NTK features.
    """

    mean: np.ndarray
    scale: np.ndarray
    anchors: np.ndarray | None = None

    def __call__(self, X: np.ndarray) -> np.ndarray:
        rows = np.where(np.isnan(X), 0, X - self.mean) * self.scale
        return rows if self.anchors is None else kernel(rows, self.anchors)


def fit_inputs(X: np.ndarray, features: str, standardize: bool) -> Preprocessing:
    """Returns the preprocessing that the (n, d) training rows X, which may hold NaN, determine.

    Without `standardize` all columns share one scale, which keeps their relative sizes.
    """
    present = ~np.isnan(X)
    mean = np.nansum(X, 0) / np.maximum(present.sum(0), 1)
    filled = np.where(present, X, mean)
    deviation = filled.std(0)
    varies = deviation > 1e-12 * np.abs(mean)
    if not standardize:
        deviation = np.full_like(deviation, np.sqrt(np.mean(deviation**2)))
    # A column that is constant here has taught nothing, whatever it holds later.
    inputs = Preprocessing(mean, varies / np.where(varies, deviation, 1))
    return inputs._replace(anchors=inputs(X)) if features == "ntk" else inputs


class FittedModel(NamedTuple):
    """Outputs inputs(X) weights + intercept: one for a number or two classes, else one a class."""

    inputs: Preprocessing
    weights: np.ndarray
    intercept: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.inputs(X) @ self.weights + self.intercept
