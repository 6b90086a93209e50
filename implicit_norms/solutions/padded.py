"""Least norms and maximum margins of NumPy tables, in float64 on the CPU.

A solver takes seconds to compile. So each problem is padded to a shape that others share, in a way
that leaves its answer as it was: with repeated rows, and with columns or equations of zeros.
"""

import warnings
from typing import NamedTuple

import jax
import numpy as np

from implicit_norms.geometry.lp import LpNorm
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.potentials import Potential
from implicit_norms.geometry.schatten import SchattenNorm
from implicit_norms.linalg.host import float64_on_cpu, pad, shared_size
from implicit_norms.solutions.equations import Equations
from implicit_norms.solutions.general_interpolant import least_move
from implicit_norms.solutions.least_norm import is_accurate, solvable, warn_if_inaccurate
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.max_margin import max_margin_solution

# Up to this many columns, a step of a margin solver is cheap however many rows there are.
_NARROW = 128
_WORKING_ROWS, _LARGEST_KERNEL = 512, 5000


def nearest_solution(basis: np.ndarray, W: np.ndarray, norm: Norm | Potential) -> np.ndarray:
    """The least weights in `norm` that equal W (d, k) along the orthonormal `basis` (d, rank)."""
    d, rank = basis.shape
    if not isinstance(norm, LpNorm):
        equations = pad(basis.T, min(shared_size(rank), d), d)
        with float64_on_cpu():
            return np.array(min_norm_solution(equations, equations @ W, norm=norm))
    # An entry that the equations fix, or ignore, is the same in every lp norm.
    leverage = np.sum(basis**2, axis=1)
    fixed = leverage >= 1 - 1e-13
    free, rank, norm = (leverage > 1e-28) & ~fixed, rank - int(fixed.sum()), solvable(norm, None)
    if rank in (0, size := int(free.sum())):
        return W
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
    """Weights (d, k) and intercepts (k,), with k = 1 for two classes."""

    weights: np.ndarray
    intercept: np.ndarray
    margin: float


def widest_separator(
    X: np.ndarray, labels: np.ndarray, classes: int, norm: Norm | None, intercept: bool
) -> Separator | None:
    """For class numbers from 0, each of which occurs. None if the classes are inseparable."""
    n, d = X.shape
    rows = shared_size(n)
    if norm is not None and not isinstance(norm, LpNorm | SchattenNorm):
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
    """Solves on the rows that are likely to be support vectors, until the others agree."""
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
