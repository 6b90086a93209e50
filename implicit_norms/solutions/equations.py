"""X w = y in the form that the solvers want: without an intercept, and with orthonormal rows.

Orthonormal equations always have a solution, and theirs are the least-squares solutions of the
given ones. So no solver has to cope with repeated rows, inconsistent targets or poor scaling.

Least squares with an unpenalised intercept is least squares without one on n - 1 rows. Centred rows
sum to zero only up to rounding, which a rank decision can mistake for a direction. A reflection
that takes the constant vector to the first axis removes that direction exactly.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from implicit_norms.core.arrays import any_lane, as_float, epsilon, precise, safe_divide, safe_norm
from implicit_norms.core.checks import namespace
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered, gathered_data, is_array_like
from implicit_norms.core.types import ArrayLike, Inputs, Params
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.linalg.eigen import tangent_only


class Equations(NamedTuple):
    """A w = b, for (min(n, d), d) rows that are orthonormal where `kept`, and else zero.

    Attributes:
        A: the rows, which span those of X.
        b: the right-hand sides, shape (min(n, d), k).
        kept: a boolean for each row of A. Their sum is X's rank.
        condition: the condition number to warn of.
    """

    A: Array
    b: Array
    kept: Array
    condition: Array


@jit
@precise
def reduced_least_squares(features: Array, targets: Array, kept: Array) -> Array:
    """Least squares on features whose `kept` columns are independent, and whose others are 0.

    Features are (n, m) and targets (n, k), and the result is (m, k).
    """

    def solve(features: Array, targets: Array) -> Array:
        # Extra rows pin the dropped coordinates at zero. Householder QR is accurate row by row
        # when the long rows come first.
        matrix = jnp.vstack([features, jnp.diag((~kept).astype(features.dtype))])
        padded = jnp.pad(targets, ((0, len(kept)), (0, 0)))
        order = jnp.argsort(-jnp.max(jnp.abs(lax.stop_gradient(matrix)), axis=1))
        Q, R = jnp.linalg.qr(matrix[order])
        return solve_triangular(R, Q.T @ padded[order])

    # Where the equations can be met, their scale is irrelevant, and unit rows solve them best.
    scale = safe_divide(1, safe_norm(lax.stop_gradient(features), axis=1))[:, None]
    unit_rows, unit_targets = lax.stop_gradient((features * scale, targets * scale))
    exact = solve(unit_rows, unit_targets)
    misfit = safe_norm(unit_rows @ exact - unit_targets, axis=0)
    consistent = misfit <= 32 * epsilon(features) * safe_norm(unit_targets, axis=0)
    weighted = solve(features, targets)
    value = jnp.where(consistent[None, :], exact, lax.stop_gradient(weighted))
    return value + tangent_only(weighted)


def _by_svd(X: Array, targets: Array) -> Equations:
    (basis, _, kept), condition = conditioned_bases(X, Scalar(1.0))
    return Equations(basis.T, reduced_least_squares(X @ basis, targets, kept), kept, condition)


@jit
@precise
def orthonormal_equations(X: Array, targets: Array) -> Equations:
    """For (n, k) targets. Well-conditioned wide rows need only Cholesky, which is far quicker."""
    n, d = X.shape
    if n > d:
        return _by_svd(X, targets)
    fixed, identity = lax.stop_gradient(X), jnp.eye(n, dtype=X.dtype)
    # If L L' is the Gram matrix of the unit rows, L⁻¹ makes them orthonormal.
    scale = safe_divide(1, safe_norm(fixed, axis=1))
    unit = fixed * scale[:, None]
    inverse = solve_triangular(jnp.linalg.cholesky(unit @ unit.T), identity, lower=True)
    # This bounds the Gram matrix's inverse, which multiplies its rounding.
    doubtful = ~(jnp.sum(inverse**2) < epsilon(X) ** -0.5)
    whiten = jnp.where(doubtful, 0, inverse) * scale[None, :]
    quick = Equations(whiten @ X, whiten @ targets, jnp.ones(n, bool), jnp.ones((), X.dtype))

    def careful() -> Equations:
        return jax.tree.map(lambda a, b: jnp.where(doubtful, a, b), _by_svd(X, targets), quick)

    return lax.cond(any_lane(doubtful), careful, lambda: quick)


# NumPy arrays stay on the host.
_Matrix = TypeVar("_Matrix", jax.Array, np.ndarray)


def without_constant(matrix: _Matrix, constant: _Matrix) -> _Matrix:
    """The n - 1 coordinates of each column that are orthogonal to a positive unit vector.

    `matrix` is (n, k) and `constant` (n,). They may be JAX's arrays or NumPy's.
    """
    centred = matrix - constant[:, None] * (constant @ matrix)[None, :]
    return centred[1:] - constant[1:, None] * centred[:1] / (1 + constant[0])


def with_constant(coordinates: _Matrix, constant: _Matrix) -> _Matrix:
    """The columns of n entries that have these coordinates from `without_constant`."""
    overlap = (constant[1:] @ coordinates)[None, :]
    rest = coordinates - constant[1:, None] * overlap / (1 + constant[0])
    return namespace(rest).concatenate([-overlap, rest])


@jit
@precise
def _reflected(array: jax.Array) -> jax.Array:
    """The n - 1 rows that are left without the constant, scaled to keep the mean of squares."""
    n, matrix = len(array), array.reshape(len(array), -1)
    if n == 1:
        return 0 * array
    # Subtracting a row first leaves a constant column exactly zero.
    reduced = without_constant(matrix - matrix[:1], jnp.full(n, n**-0.5, array.dtype))
    return (reduced * ((n - 1) / n) ** 0.5).reshape(n - 1, *array.shape[1:])


def centred(
    X: Inputs, y: ArrayLike, intercept: bool
) -> tuple[Inputs, ArrayLike, Callable[[Params], Params]]:
    """X and y for a problem without an intercept, and a map from its weights to the result.

    Its mean loss is that at the best intercept, and the result is (weights, that intercept).
    Without an intercept it changes nothing, so callers need no branch of their own.
    """
    if not intercept:
        return X, y, lambda weights: weights
    rows, targets, columns = gathered_data(X, y)

    def result(weights: Params) -> tuple[Params, jax.Array]:
        fitted = jnp.mean(rows, axis=0) @ columns.matrix(weights, "X")[0]
        return weights, jnp.mean(targets, axis=0) - fitted.reshape(targets.shape[1:])

    leaves = rows if is_array_like(X) else gathered(X)
    reflected = jax.tree.map(lambda leaf: _reflected(as_float(leaf, "X")), leaves)
    return reflected, _reflected(targets), result
