"""The linear methods that `diagnose` and `compare` weigh against each other, on one set of rows.

A family is a method at each of its settings: ridge at every strength, or descent at every stop. All
come from one SVD of the rows, in `Paths`. A covariance norm only rescales its singular values,
unless unlabeled rows bring other eigenvectors.

Classes are fitted as targets of ±1, so the same families serve regression and classification.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from implicit_norms.geometry.lp import lp_norm
from implicit_norms.linalg.host import factorise
from implicit_norms.theory.on_host import STEPS, Paths, nearest_solution, widest_separator

RIDGE, STOPPING = "ridge", "early stopping"
COVARIANCE, COVARIANCE_STOPPING = "covariance norm", "covariance norm + early stopping"
# Dampings are multiples of the mean eigenvalue, so that units do not matter.
NORMS = tuple((power, damping) for power in (0.5, 1.0) for damping in (1.0, 0.01))
_MARGIN_NORM = (1.0, 0.01)


class Linear(NamedTuple):
    """Weights (..., d, k) and intercepts (..., k). A leading axis runs over a method's settings."""

    weights: np.ndarray
    intercept: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return X @ self.weights + self.intercept[..., None, :]

    def at(self, setting: int) -> "Linear":
        return Linear(self.weights[setting], self.intercept[setting])


class Families:
    """For rows X (n, d) and targets Y (n, k). `eps` is the relative rounding of X's entries.

    Args:
        unlabeled: more rows (m, d) for the covariance, or None.
        intercept: whether every method also fits one, unpenalised.
    """

    def __init__(
        self,
        X: np.ndarray,
        Y: np.ndarray,
        unlabeled: np.ndarray | None,
        intercept: bool,
        eps: float = 0.0,
    ) -> None:
        self.X, self.Y, self.unlabeled, self.intercept, self.eps = X, Y, unlabeled, intercept, eps
        self.paths = Paths(X, Y, intercept=intercept, eps=eps)

    @functools.cached_property
    def _covariance(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Eigenvalues over their mean; and eigenvectors, unless they are the training rows' own."""
        s, V = self.paths.s, None
        if self.unlabeled is not None:
            rows = np.vstack([self.X, self.unlabeled]) - self.paths.centre
            _, s, V, _ = factorise(rows, self.eps)
        return s**2 * len(s) / max(np.sum(s**2), np.finfo(float).tiny), V

    def _whitened(self, power: float, damping: float) -> Paths:
        """The paths for P = (covariance + damping) ** -power."""
        values, vectors = self._covariance
        return self.paths.in_norm(vectors, (values + damping) ** (-power / 2))

    @functools.cached_property
    def _norms(self) -> list[Paths]:
        return [self._whitened(*norm) for norm in NORMS]

    def fitted(self, W: np.ndarray) -> Linear:
        """With the intercepts of least squares."""
        return Linear(W, self.paths.intercepts(W))

    def min_norm(self) -> Linear:
        return self.fitted(self.paths.min_norm())

    def min_l1_norm(self) -> Linear:
        return self.fitted(nearest_solution(self.paths.basis, self.paths.min_norm(), lp_norm(1)))

    def project(self, model: Linear) -> Linear:
        """Onto the span of the rows, with the same outputs on them."""
        W = self.paths.basis @ (self.paths.basis.T @ model.weights)
        return Linear(W, model.intercept + self.paths.centre @ (model.weights - W))

    def family(self, name: str) -> Linear:
        """A tuned method, at each of its `settings`.

        The settings are the leading axis of the result, in the order in which `settings` names
        them.
        """
        if name == RIDGE:
            return self.fitted(self.paths.ridge(self.paths.ridges()))
        if name == COVARIANCE:
            return self.fitted(np.stack([paths.min_norm() for paths in self._norms]))
        norms = [self.paths] if name == STOPPING else self._norms
        return self.fitted(
            np.concatenate([paths.descent(paths.usual_rate, STEPS) for paths in norms])
        )

    def settings(self, name: str) -> Sequence[str]:
        """Ridge's is scikit-learn's α in |Xw - y|² + α|w|²."""
        steps = [f"steps={count:.0f}" for count in STEPS]
        norms = [f"power={power:g} damping={damping:g}" for power, damping in NORMS]
        return {
            RIDGE: [f"alpha={len(self.X) * ridge:.9g}" for ridge in self.paths.ridges()],
            STOPPING: steps,
            COVARIANCE: norms,
            COVARIANCE_STOPPING: list(map(" ".join, itertools.product(norms, steps))),
        }[name]

    def left_out(self) -> np.ndarray:
        """Each row's outputs from all the others, at each setting of ridge."""
        return self.Y - self.paths.ridge_residuals(self.paths.ridges())

    def margin(self, *, relative: bool = False, jointly: bool = False) -> Linear | None:
        """For targets of ±1: each class against the rest, or all `jointly`. None if inseparable."""
        paths = self._whitened(*_MARGIN_NORM) if relative else self.paths
        if not len(paths.s):
            return None
        k, features = self.Y.shape[1], paths.features
        problems = [(1 * (signs > 0), 2) for signs in self.Y.T]
        found = []
        for labels, classes in [(self.Y.argmax(1), k)] if jointly and k > 1 else problems:
            separator = widest_separator(features, labels, classes, None, self.intercept)
            if separator is None:
                return None
            found.append(separator)
        W = paths.basis @ np.hstack([each.weights for each in found])
        return Linear(W, np.concatenate([each.intercept for each in found]) - paths.centre @ W)


def class_numbers(outputs: np.ndarray) -> np.ndarray:
    """The class that outputs (..., k) stand for. A single output decides between two."""
    return outputs.argmax(-1) if outputs.shape[-1] > 1 else 1 * (outputs[..., 0] > 0)


def errors(outputs: np.ndarray, Y: np.ndarray, classify: bool) -> np.ndarray:
    """Each example's squared error, or whether it is misclassified; outputs are (..., n, k)."""
    if not classify:
        return np.sum((outputs - Y) ** 2, -1)
    return 1.0 * (class_numbers(outputs) != class_numbers(Y))


def choose(outputs: np.ndarray, Y: np.ndarray, classify: bool) -> int:
    """The setting with the fewest held-out errors; the squared error breaks ties.

    `outputs` is (settings, n, k), each row from a fit that did not see it.
    """
    return int(np.lexsort([errors(outputs, Y, kind).mean(-1) for kind in (False, classify)])[0])
