"""A fitted linear model with its preprocessing, on raw or NTK features."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from implicit_norms import ntk
from implicit_norms.diagnostics.families import pad

_BLOCK = 128


@functools.cache
def _kernel_fn() -> Callable[[np.ndarray, np.ndarray], jax.Array]:
    # Saved models depend on this network: changing it needs a new format version.
    layers = ntk.stax.Dense(1, 1.0, 1.0), ntk.stax.Relu(), ntk.stax.Dense(1, 1.0, 1.0)
    kernel_fn = ntk.stax.serial(*layers)[2]
    return jax.jit(lambda a, b: kernel_fn(a, b, "ntk"))


def kernel(rows: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """The infinite-width NTK of a ReLU network with one hidden layer."""
    d = rows.shape[1]
    padded = pad(anchors, -(-len(anchors) // _BLOCK) * _BLOCK, d)
    with jax.enable_x64(True):
        blocks = [
            np.asarray(_kernel_fn()(pad(rows[start : start + _BLOCK], _BLOCK, d), padded))
            for start in range(0, len(rows), _BLOCK)
        ]
    return np.concatenate(blocks)[: len(rows), : len(anchors)]


class Preprocessing(NamedTuple):
    """Fills in and scales columns. With `anchors`, the result is the kernel against them."""

    mean: np.ndarray
    scale: np.ndarray
    anchors: np.ndarray | None = None

    def __call__(self, X: np.ndarray) -> np.ndarray:
        rows = np.where(np.isnan(X), 0, X - self.mean) * self.scale
        return rows if self.anchors is None else kernel(rows, self.anchors)


def fit_inputs(X: np.ndarray, features: str, standardize: bool) -> Preprocessing:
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
