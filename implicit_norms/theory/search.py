"""Minima in one variable, with implicit derivatives."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.linalg.eigen import first_tangent_only

Function = Callable[[Array], Array]


def grid_minimum(function: Function, low: Array, high: Array, points: int) -> Array:
    """The lowest point of a grid, refined by finer ones around it. It has no derivative."""

    def zoom(bracket: tuple[Array, Array], count: int) -> tuple[tuple[Array, Array], Array]:
        grid = jnp.linspace(*bracket, count, dtype=low.dtype)
        values = lax.map(function, grid)
        best = jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))
        around = grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, count - 1)]
        return around, grid[best]

    bracket, _ = zoom((low, high), points)
    return lax.scan(lambda bracket, _: zoom(bracket, 9), bracket, length=10)[1][-1]


def stationary(x: Array, slope: Array, curvature: Array, interior: Array) -> Array:
    """A minimiser `x` that moves as the implicit function theorem says, given f' and f'' there."""
    curvature = lax.stop_gradient(curvature)
    interior &= curvature > 0
    return x - first_tangent_only(jnp.where(interior, slope, 0)) / jnp.where(interior, curvature, 1)
