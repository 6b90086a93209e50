"""Ridge regression in the norm of a preconditioner, along a whole path."""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, precise, safe_divide
from implicit_norms.core.checks import require_nonnegative
from implicit_norms.core.types import ArrayLike, Inputs, Params, ScalarLike
from implicit_norms.geometry.preconditioners import PreconditionerLike
from implicit_norms.solutions.least_squares import filtered, reduce_problem


def _ridge_filter(eigenvalues: jax.Array, ridge: ScalarLike) -> jax.Array:
    """1 / (λ + ridge), and 0 where both are 0."""
    return jnp.where(ridge >= 0, safe_divide(1, eigenvalues + ridge), jnp.nan)


@precise
def ridge_solution(
    X: Inputs,
    y: ArrayLike,
    ridge: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    intercept: bool = False,
) -> Params:
    """Solves ridge regression, with the penalty in a preconditioner's norm.

    It minimises |Xw - y|²/2n + ridge (w - w0)'P⁻¹(w - w0)/2.

    The solution is w0 + P X'(X P X' + n ridge)⁻¹(y - X w0), so scikit-learn's `alpha` is n times
    `ridge`. At 0 it is `min_norm_solution`, which describes the other arguments. X may be wide or
    tall.

    `ridge` may be an array, whose entries all share one decomposition. The result has first
    derivatives in X, y, `ridge`, P and w0.

    Returns:
        Weights as from `min_norm_solution`, with the shape of `ridge` as leading axes.

    Reference: Hoerl and Kennard (1970), Ridge Regression: Biased Estimation for Nonorthogonal
    Problems.

    >>> import implicit_norms as inorm
    >>> inorm.ridge_solution([[1.0, 0.0]], [4.0], [0.0, 1.0, 3.0]).round(4).tolist()
    [[4.0, 0.0], [2.0, 0.0], [1.0, 0.0]]
    """
    ridge = as_float(ridge, "ridge")
    require_nonnegative(ridge, "ridge")
    return filtered(reduce_problem(X, y, preconditioner, w0, intercept), _ridge_filter, ridge)
