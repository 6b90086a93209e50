"""What `min_norm_solution` says about its result."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import (
    epsilon,
    safe_norm,
)


class _Status(NamedTuple):
    rank: jax.Array
    relative_residual: jax.Array
    ok: jax.Array


class SolutionStatus(_Status):
    """The rank of X, |Xw - y| / |y - X w0|, and whether the solution is finite and certified.

    Attributes:
        value: its distance from w0, in the norm or the divergence.
        gap: the relative duality gap. No solution is nearer than `value` (1 - gap). It is 0 for a
            closed form.
        consistent: whether some w meets X w = y, to rounding.
    """

    value: jax.Array
    gap: jax.Array
    consistent: jax.Array

    def _replace(self, **changes: jax.Array) -> Self:  # type: ignore[misc, override]
        status = type(self)(*(changes.pop(name, getattr(self, name)) for name in self._fields))
        vars(status).update(vars(self), **changes)
        return status


def _flatten_status(
    status: SolutionStatus,
) -> tuple[list[tuple[object, jax.Array]], tuple[str, ...]]:
    names = (*status._fields, *sorted(vars(status)))
    return [(jax.tree_util.GetAttrKey(name), getattr(status, name)) for name in names], names


def _unflatten_status(names: tuple[str, ...], values: Iterable[jax.Array]) -> SolutionStatus:
    named = dict(zip(names, values, strict=True))
    return SolutionStatus(*map(named.pop, _Status._fields))._replace(**named)


jax.tree_util.register_pytree_with_keys(SolutionStatus, _flatten_status, _unflatten_status)


def fits(rows: jax.Array, weights: jax.Array, targets: jax.Array) -> jax.Array:
    """Whether rows @ weights equals the targets, to the rounding of a stable solve."""
    sizes = safe_norm(rows, axis=1)[:, None] * safe_norm(weights, axis=0)[None, :] + jnp.abs(
        targets
    )
    return safe_norm(rows @ weights - targets) <= 32 * epsilon(rows) * safe_norm(sizes)
