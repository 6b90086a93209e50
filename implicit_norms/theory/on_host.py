"""The library's solutions for NumPy tables, in float64, without compiling for each shape.

The estimators, `diagnose` and `compare` all fit through this module. It holds no method of its own,
but brings each table to a shape that is compiled already, as `linalg.host` explains.

`Paths` gives ridge, early stopping and their leave-one-out errors. LAPACK decomposes the rows, and
only the padded factors reach the formulas that `pgd_iterate` and `leave_one_out` use.

`nearest_solution` and `widest_separator` call the solvers, which take seconds to compile. Each
problem is padded in a way that leaves its answer as it was: with repeated rows, and with columns or
equations of zeros.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from implicit_norms.core.compiler import jit
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.potentials import Potential
from implicit_norms.linalg.host import (
    Factors,
    factorise,
    float64_on_cpu,
    mean_row,
    pad,
    shared_size,
)
from implicit_norms.solutions.equations import Equations, with_constant, without_constant
from implicit_norms.solutions.interpolants import least_move
from implicit_norms.solutions.least_squares import descent_filter, min_norm_solution
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.solutions.solvers.least_norm import is_accurate, solvable, warn_if_inaccurate
from implicit_norms.theory.held_out import descent_residuals, modes_of, ridge_residuals

# Ridges are multiples of the mean eigenvalue, so that units do not matter.
RIDGES = np.geomspace(1e3, 1e-6, 28)
STEPS = np.unique(np.geomspace(1, 1e6, 31).round())

_descent_filter, _modes_of = jit(descent_filter), jit(modes_of)


def _centred_factors(X: np.ndarray, roots: np.ndarray, eps: float) -> Factors:
    """The SVD of the centred rows, each times the root of its share of the loss."""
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
        """For P = vectors diag(roots²) vectors'. Without `vectors`, they are the rows' own.

        It reuses the rows' SVD, and needs at most one more of a small matrix.
        """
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
        """The best intercepts (..., k) for weights (..., d, k)."""
        return self.level - self.centre @ W

    def _filtered(self, gains: np.ndarray) -> np.ndarray:
        """The weights for a filter's values, of shape (settings, rank)."""
        coordinates = (gains * self.s)[:, :, None] * (self.U.T @ self._targets)
        return np.tensordot(self.basis, coordinates, (1, 1)).transpose(1, 0, 2)

    def ridge(self, ridges: np.ndarray) -> np.ndarray:
        return self._filtered(1 / (self.s**2 + ridges[:, None]))

    def min_norm(self) -> np.ndarray:
        """Shape (d, k)."""
        return self.ridge(np.zeros(1))[0]

    def descent(self, rate: float, steps: np.ndarray) -> np.ndarray:
        """The weights after each number of steps from zero."""
        eigenvalues = pad(self.s**2, shared_size(len(self.s), 1024))
        with float64_on_cpu():
            gains = _descent_filter(eigenvalues, float(rate), steps[:, None])
        return self._filtered(np.asarray(gains)[:, : len(self.s)])

    def _residuals(self, formula: Callable[..., jax.Array], *settings: np.ndarray) -> np.ndarray:
        """A formula of `held_out` on padded factors. Rows and modes of zeros affect no others."""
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


# Up to this many columns, a step of a margin solver is cheap however many rows there are.
_NARROW = 128
_WORKING_ROWS, _LARGEST_KERNEL = 512, 5000


def nearest_solution(basis: np.ndarray, W: np.ndarray, norm: Norm | Potential) -> np.ndarray:
    """The least weights in `norm` that equal W (d, k) along the orthonormal `basis` (d, rank).

    That is, among all weights with W's predictions on the rows that `basis` spans.
    """
    d, rank = basis.shape
    if isinstance(norm, Potential) or norm.depends_on != "entries":
        equations = pad(basis.T, min(shared_size(rank), d), d)
        with float64_on_cpu():
            return np.array(min_norm_solution(equations, equations @ W, norm=norm))
    # An entry that the equations fix, or ignore, is the same in every lp norm.
    leverage = np.sum(basis**2, axis=1)
    fixed = leverage >= 1 - 1e-13
    free, rank, norm = (leverage > 1e-28) & ~fixed, rank - int(fixed.sum()), solvable(norm, None)
    if rank in (0, size := int(free.sum())):
        return W
    # Orthonormal equations for the remaining entries.
    A = np.linalg.svd(basis[free], full_matrices=False)[0][:, :rank].T
    rows, columns = shared_size(rank, _NARROW), shared_size(size, _NARROW)
    b, kept = pad(A @ W[free], rows, W.shape[1]), np.arange(rows) < rank
    with float64_on_cpu():
        equations = jax.device_put(Equations(pad(A, rows, columns), b, kept, 1.0))  # type: ignore[arg-type]
        found, _, gap = least_move(equations, norm)
        warn_if_inaccurate(is_accurate(gap, norm))
    solution = W.copy()
    solution[free] = np.asarray(found)[:size]
    return solution


class Separator(NamedTuple):
    """Weights (d, k) and intercepts (k,), with k = 1 for two classes.

    `margin` is 1 over the weights' norm, with each row's lead at least 1.
    """

    weights: np.ndarray
    intercept: np.ndarray
    margin: float


def widest_separator(
    X: np.ndarray, labels: np.ndarray, classes: int, norm: Norm | None, intercept: bool
) -> Separator | None:
    """For class numbers from 0, each of which occurs. None if the classes are inseparable.

    The shape to pad to is a trade: a larger one is shared by more tables, but slower to solve.
    Narrow tables are cheap at any length, so they are padded the most.
    """
    n, d = X.shape
    rows = shared_size(n)
    if norm is not None and norm.depends_on is None:
        width = d  # a user's norm may have a size of its own
    elif (width := shared_size(d, 16)) == 16:
        rows = max(rows, _WORKING_ROWS)
    elif norm is None and classes == 2 and d > _NARROW:
        if _WORKING_ROWS < n <= _LARGEST_KERNEL:
            return _by_working_set(X, labels, intercept)
        # The solver for wide rows is several times quicker than that for tall ones.
        rows = 1 << (rows - 1).bit_length() if n <= _WORKING_ROWS else rows
        width = max(width, rows) if n <= _WORKING_ROWS else width
    elif classes == 2:
        rows = max(rows, _NARROW)
    return _solve(X, labels, classes, norm, intercept, (rows, width))


def _solve(
    X: np.ndarray,
    labels: np.ndarray,
    classes: int,
    norm: Norm | None,
    intercept: bool,
    shape: tuple[int, int],
) -> Separator | None:
    """Solves with the rows repeated, and columns of zeros added, up to `shape`."""
    again = np.arange(shape[0]) % len(X)
    with float64_on_cpu():
        found = max_margin_solution(
            pad(X[again], *shape),
            labels[again],
            norm=norm,
            classes=classes if classes > 2 else None,
            intercept=intercept,
        )
    if not found.separable:
        return None
    weights = np.asarray(found.weights).reshape(shape[1], -1)[: X.shape[1]]
    return Separator(weights, np.array(found.intercept, ndmin=1), float(found.margin))


def _by_working_set(X: np.ndarray, labels: np.ndarray, intercept: bool) -> Separator | None:
    """Solves on the rows that are likely to be support vectors, until the others agree.

    A rough fit by scikit-learn's SVM ranks the rows. The answer is exact all the same: it stands
    only if no row outside the set has a smaller margin.
    """
    from sklearn import exceptions, svm

    signs = 2.0 * labels - 1
    unit = (X / (np.linalg.norm(X) / len(X) ** 0.5 or 1)).astype(np.float32)
    kernel = (unit @ unit.T).astype(float)
    rough = svm.SVC(kernel="precomputed", C=1e6, tol=0.1, max_iter=5 * len(X))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        margins = signs * rough.fit(kernel, labels).decision_function(kernel)
    size = _WORKING_ROWS
    while True:
        for _ in range(3):
            rows = np.argsort(margins)[:size]
            if np.ptp(signs[rows]) == 0:
                rows[-1] = np.argmin(np.where(signs == signs[rows[0]], np.inf, margins))
            shape = size, shared_size(X.shape[1], size)
            found = _solve(X[rows], labels[rows], 2, None, intercept, shape)
            if found is None or size >= len(X):
                return found
            margins = signs * (X @ found.weights[:, 0] + found.intercept)
            if margins.min() >= margins[rows].min() - 1e-10:
                return found
        size = min(2 * size, shared_size(len(X)))
