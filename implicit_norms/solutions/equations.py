"""X w = y as orthonormal equations, whose solutions are its least-squares solutions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from implicit_norms.core.arrays import any_lane, epsilon, precise, safe_divide, safe_norm
from implicit_norms.core.compiler import jit
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.linalg.eigen import tangent_only


class Equations(NamedTuple):
    """A w = b, for (min(n, d), d) rows that are orthonormal where `kept`, and else zero."""

    A: Array
    b: Array
    kept: Array
    condition: Array


@jit
@precise
def reduced_least_squares(features: Array, targets: Array, kept: Array) -> Array:
    """Least squares on features whose `kept` columns are independent, and whose others are 0."""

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
    return jnp.where(consistent[None, :], exact, lax.stop_gradient(weighted)) + tangent_only(
        weighted
    )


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
