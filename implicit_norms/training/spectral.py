"""The eigenbasis of a linear problem, and linear optimizers solved in it."""

from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import any_lane, epsilon, precise
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import Preconditioner, Scalar
from implicit_norms.solutions.least_squares import descent_filter


@jax.jit
@precise
def eigenbasis(X: jax.Array, P: Preconditioner) -> tuple[jax.Array, ...]:
    """A P⁻¹-orthonormal basis B of span(P X'), the features X B, and whether B is complete.

    The columns of X B are orthogonal.
    """

    def from_rows() -> tuple[jax.Array, ...]:
        (basis, _, kept), condition = conditioned_bases(X, P)
        U, singular, Vt = jnp.linalg.svd(X @ basis, full_matrices=False)
        singular = jnp.where(jnp.arange(len(kept)) < jnp.sum(kept), singular, 0)
        # U s, not X B: each column is then accurate relative to its own length.
        return basis @ Vt.T, U * singular[None, :], ~jnp.isinf(condition)

    if X.shape[0] > X.shape[1]:
        return from_rows()
    # A scalar is applied to the small product, which saves a copy of X.
    gram = P.matmul(X @ X.T) if isinstance(P, Scalar) else X @ P.matmul(X.T)
    eigenvalues, U = jnp.linalg.eigh(gram)

    def from_gram() -> tuple[jax.Array, ...]:
        singular = jnp.sqrt(eigenvalues)[None, :]
        return P.matmul(X.T @ (U / singular)), U * singular, jnp.bool_(True)

    # X P X' is several times cheaper than an SVD of X, but loses eps times its condition number.
    accurate = eigenvalues[0] > epsilon(X) ** 0.45 * eigenvalues[-1]
    return jax.lax.cond(any_lane(~accurate), from_rows, from_gram)


def response(
    eigenvalues: jax.Array, rate: Any, momentum: Any, steps: jax.Array, nesterov: bool, most: int
) -> jax.Array:
    """Each mode's coordinate after `steps` <= `most` steps, per unit of initial descent."""
    dtype = eigenvalues.dtype
    rate = jnp.asarray(rate, dtype)
    if momentum is None:
        return descent_filter(eigenvalues, rate, steps.astype(dtype))
    # A step maps x = (coordinate, velocity) to x + E x + u. Squaring I + E as E -> 2E + E², and
    # never forming the sum, keeps slow modes accurate.
    momentum, one = jnp.asarray(momentum, dtype), jnp.ones_like(eigenvalues)
    gain, memory = (1 + momentum, momentum**2) if nesterov else (1, momentum)
    a, b = -rate * gain * eigenvalues, -rate * memory * one
    c, d = eigenvalues, (momentum - 1) * one
    u, v = rate * gain * one, -one

    def double(bit: jax.Array, carry: Any) -> Any:
        (a, b, c, d), (u, v), (x, y) = carry
        due = (steps >> bit) & 1 == 1
        position = (
            jnp.where(due, x + (a * x + b * y) + u, x),
            jnp.where(due, y + (c * x + d * y) + v, y),
        )
        shift = (2 * u + (a * u + b * v), 2 * v + (c * u + d * v))
        trace = 2 + a + d
        return (a * (2 + a) + b * c, b * trace, c * trace, d * (2 + d) + b * c), shift, position

    start = ((a, b, c, d), (u, v), (0 * one, 0 * one))
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(most.bit_length()), double, start)[2][0]
