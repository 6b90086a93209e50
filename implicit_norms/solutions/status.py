"""What `min_norm_solution` says about its result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import (
    epsilon,
    safe_norm,
)
from implicit_norms.solutions.extended import Extended


class _Status(NamedTuple):
    rank: jax.Array
    relative_residual: jax.Array
    ok: jax.Array


class SolutionStatus(Extended, _Status):  # type: ignore[misc]
    """What `min_norm_solution(..., full_output=True)` returns beside the weights.

    It unpacks as (rank, relative_residual, ok).

    Attributes:
        rank: the rank of X.
        relative_residual: |Xw - y| / |y - X w0|.
        ok: whether the solution is finite, and its duality gap small.
        value: the solution's distance from w0, in the norm or the divergence.
        gap: the relative duality gap. No solution is nearer than `value` (1 - gap). It is 0 for a
            closed form.
        consistent: whether some w meets X w = y, to rounding.
    """

    value: jax.Array
    gap: jax.Array
    consistent: jax.Array


def fits(rows: jax.Array, weights: jax.Array, targets: jax.Array) -> jax.Array:
    """Whether rows @ weights equals the targets, to the rounding of a stable solve."""
    sizes = safe_norm(rows, axis=1)[:, None] * safe_norm(weights, axis=0)[None, :] + jnp.abs(
        targets
    )
    return safe_norm(rows @ weights - targets) <= 32 * epsilon(rows) * safe_norm(sizes)
