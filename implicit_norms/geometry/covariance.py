"""Powers of a damped sample covariance."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from implicit_norms.core.arrays import precise, safe_divide, safe_power
from implicit_norms.core.checks import (
    is_concrete,
    namespace,
    require,
    require_finite,
    require_nonnegative,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered_rows
from implicit_norms.core.types import Inputs, ScalarLike
from implicit_norms.geometry.bases import conditioned_bases, escaping
from implicit_norms.geometry.low_rank import LowRank, from_parts, reorthonormalised
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.linalg.eigen import in_eigenbasis
from implicit_norms.linalg.rank import is_resolved, singular_floor, warn_if_ill_conditioned
from implicit_norms.linalg.svd import scaled_svd


def inverse_covariance(
    X: Inputs, *, power: ScalarLike = 1.0, damping: ScalarLike = 0.0, pseudo: bool = False
) -> LowRank:
    """The preconditioner of natural gradient for a linear model, estimated from the rows of X.

    It is (X'X/n + damping I) ** -power, and takes O(n² d) time and O(n d) memory for n < d.

    The rows are not centred. Built from the training rows, it leads regression to GD's own
    solution; a different solution takes other (unlabeled) rows.

    Args:
        X: shape (n, d), or a pytree shaped like the parameters with a leading example axis.
        power: 1 is natural gradient, 0 is GD, and values between interpolate geometrically.
        damping: added to every eigenvalue; it interpolates additively.
        pseudo: without damping, allow rank-deficient rows, and be zero outside their span.
            Otherwise they are an error, or NaN under a trace.

    Returns:
        A `LowRank` preconditioner of size d.

    Reference: Amari et al. (2021), slide "Stationary Solution of Preconditioned Regression".

    >>> import implicit_norms as inorm
    >>> P = inorm.inverse_covariance([[1.0, 0.0]], damping=1.0)
    >>> P.apply([1.0, 1.0]).round(4).tolist()
    [0.5, 1.0]
    """
    rows, columns = gathered_rows(X)
    require_finite(power, "power")
    require_finite(damping, "damping")
    require_nonnegative(damping, "damping")
    n, d = rows.shape
    advice = "Pass damping > 0, or pseudo=True for the pseudo-inverse."
    xp = namespace(damping, power)
    invertible = pseudo | (xp.asarray(damping) > 0) | (xp.asarray(power) <= 0)
    if n < d:
        require(invertible, f"{n} rows give a singular covariance in {d} dimensions. {advice}")
    basis, core, rest, rank, condition, spread = _decompose(rows, power, damping)
    valid = (invertible | (rank == d)) & (jnp.asarray(damping) >= 0)
    shown = f" {rank}" if is_concrete(rank) else ""
    require(valid, f"X has rank{shown} less than {d}, so its covariance is singular. {advice}")
    warn_if_ill_conditioned(condition, "The rows of X")
    require(
        is_resolved(spread),
        f"So little damping amplifies {rows.dtype} rounding to over 1% of the result. Raise "
        "damping, or use float64.",
        fatal=False,
    )
    return from_parts(basis, jnp.where(valid, core, jnp.nan), rest, columns)


@jit
@precise
def _decompose(rows: jax.Array, power: ScalarLike, damping: ScalarLike) -> tuple[jax.Array, ...]:
    n, d = rows.shape
    power, damping = jnp.asarray(power, rows.dtype), jnp.asarray(damping, rows.dtype)
    bases, condition = conditioned_bases(rows, Scalar(1.0))
    basis, _, kept = bases
    inside = rows @ basis / n**0.5
    U, singular, rotation = scaled_svd(stop_gradient(inside))
    mask = kept.astype(rows.dtype)  # both are sorted, so the dropped directions come last
    rotation = rotation.T * mask[None, :]
    inside = inside @ rotation

    def inverse_power(eigenvalues: jax.Array) -> jax.Array:
        damped = eigenvalues + damping
        return jnp.where((power == 0) & (damped <= 0), 1, safe_power(damped, -power))

    core = in_eigenbasis(inverse_power, singular**2 * mask, inside.T @ inside)
    rest = inverse_power(jnp.zeros((), rows.dtype))
    rank = jnp.sum(kept)
    # Enough damping hides the directions that rounding leaves in doubt.
    condition = jnp.where(damping > 100 * singular_floor(singular[0]) ** 2, 1, condition)
    spread = jnp.where(rank < d, rest / core[0, 0], 1)
    duals = U * safe_divide(mask, singular * n**0.5)[None, :]
    basis = basis @ rotation + escaping(rows, Scalar(1.0), bases, duals, rotation)
    return reorthonormalised(basis), core, rest, rank, condition, spread
