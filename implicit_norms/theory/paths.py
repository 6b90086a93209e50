"""Ridge, early stopping and their leave-one-out errors for one table, in float64 on the CPU.

Every fold has a shape of its own. So LAPACK decomposes it, which needs no compilation, and only
the padded factors reach the compiled formulas that `pgd_iterate` and `leave_one_out` use.
"""

import copy
import functools
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from implicit_norms.core.compiler import jit
from implicit_norms.linalg.host import float64_on_cpu, mean_row, pad, shared_size
from implicit_norms.linalg.host_svd import Factors, factorise
from implicit_norms.solutions.intercepts import with_constant, without_constant
from implicit_norms.solutions.least_squares import descent_filter
from implicit_norms.theory.folds import descent_residuals, modes_of, ridge_residuals

# Ridges are multiples of the mean eigenvalue, so that units do not matter.
RIDGES = np.geomspace(1e3, 1e-6, 28)
STEPS = np.unique(np.geomspace(1, 1e6, 31).round())

_descent_filter, _modes_of = jit(descent_filter), jit(modes_of)


def _centred_factors(X: np.ndarray, roots: np.ndarray, eps: float) -> Factors:
    # Differences from the least row span what the centred rows do. Unlike those, they keep each
    # row's own size, and leave a constant column exactly zero.
    sizes = np.abs(X)
    least = np.argmin(np.sum(sizes / np.maximum(sizes.max(0), np.finfo(float).tiny), axis=1))
    differences = roots[:, None] * (X - X[least])
    # The entries were rounded before they were subtracted, and equal ones were rounded alike.
    sizes = roots[:, None] * np.maximum(sizes, sizes[least]) * (differences != 0)
    centre = functools.partial(without_constant, constant=roots)
    found = factorise(differences, eps, sizes=sizes, project=centre)
    return found._replace(U=with_constant(found.U, roots))


class Paths:
    """Least squares from rows X (n, d) to targets Y (n, k). Weights come as (settings, d, k).

    The rows, centred if there is an intercept and times the root of their `shares` of the loss,
    are U diag(s) V' in the coordinates of the norm. `basis` takes those coordinates to weights.

    Args:
        sample_weight: positive, of shape (n,).
        eps: the relative rounding of X's entries, which no kept direction is due to.
    """

    def __init__(
        self,
        X: np.ndarray,
        Y: np.ndarray,
        *,
        intercept: bool = False,
        sample_weight: np.ndarray | None = None,
        eps: float = 0.0,
    ) -> None:
        weight = np.ones(len(X)) if sample_weight is None else sample_weight
        self.shares = weight / weight.sum()
        self._roots = roots = np.sqrt(self.shares)
        self._constant = intercept * roots
        self.centre, self.level = (intercept * mean_row(each, weight) for each in (X, Y))
        self._targets = roots[:, None] * (Y - self.level)
        if intercept:
            self.U, self.s, self.basis, self.lost = _centred_factors(X, roots, eps)
        else:
            self.U, self.s, self.basis, self.lost = factorise(roots[:, None] * X, eps)

    @property
    def features(self) -> np.ndarray:
        """The rows, (X - centre) basis, whose Euclidean norm is the chosen one."""
        return self.U * self.s / self._roots[:, None]

    def in_norm(self, vectors: np.ndarray | None, roots: np.ndarray) -> Self:
        """For P = vectors diag(roots²) vectors'. Without `vectors`, they are the rows' own."""
        paths = copy.copy(self)
        if vectors is None:
            paths.s, paths.basis = self.s * roots, self.basis * roots
        else:
            turn, paths.s, V, _ = factorise(self.s[:, None] * (self.basis.T @ vectors) * roots)
            paths.U, paths.basis = self.U @ turn, (vectors * roots) @ V
        return paths

    def ridges(self) -> np.ndarray:
        """A grid of λ in |Xw - y|²/2n + λ|w|²/2, from strong to weak."""
        return RIDGES * (np.mean(self.s**2) if len(self.s) else 1)

    @property
    def curvature(self) -> float:
        return float(self.s.max(initial=0) ** 2) or 1.0

    @property
    def usual_rate(self) -> float:
        """A step size at which descent never overshoots."""
        return 0.5 / self.curvature

    def intercepts(self, W: np.ndarray) -> np.ndarray:
        return self.level - self.centre @ W

    def _filtered(self, gains: np.ndarray) -> np.ndarray:
        coordinates = (gains * self.s)[:, :, None] * (self.U.T @ self._targets)
        return np.tensordot(self.basis, coordinates, (1, 1)).transpose(1, 0, 2)

    def ridge(self, ridges: np.ndarray) -> np.ndarray:
        return self._filtered(1 / (self.s**2 + ridges[:, None]))

    def min_norm(self) -> np.ndarray:
        """Shape (d, k)."""
        return self.ridge(np.zeros(1))[0]

    def descent(self, rate: float, steps: np.ndarray) -> np.ndarray:
        eigenvalues = pad(self.s**2, shared_size(len(self.s), 1024))
        with float64_on_cpu():
            gains = _descent_filter(eigenvalues, float(rate), steps[:, None])
        return self._filtered(np.asarray(gains)[:, : len(self.s)])

    def _residuals(self, formula: Callable[..., jax.Array], *settings: np.ndarray) -> np.ndarray:
        (n, rank), k = self.U.shape, self._targets.shape[1]
        rows, columns = shared_size(n, 128), shared_size(rank, 64)
        with float64_on_cpu():
            modes = _modes_of(
                pad(self.U, rows, columns), pad(self.s**2, columns), pad(self._constant, rows)
            )
            found = formula(modes, pad(self._targets, rows, k), *settings)
        return np.asarray(found)[:, :n] / self._roots[:, None]

    def ridge_residuals(self, ridges: np.ndarray) -> np.ndarray:
        """Each row's leave-one-out residual, of shape (settings, n, k)."""
        return self._residuals(ridge_residuals, ridges)

    def descent_residuals(self, rate: float, steps: np.ndarray) -> np.ndarray:
        return self._residuals(descent_residuals, np.full(len(steps), rate), steps)
