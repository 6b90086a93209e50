"""The root of a function of one variable, with implicit derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon

Function = Callable[[Array], Array]


def increasing_root(function: Function, low: Array, high: Array, guess: Array) -> Array:
    """The root of an increasing function in [low, high]: Newton's method, kept in a bracket."""

    def solve(function: Function, guess: Array) -> Array:
        def unfinished(state: tuple[Array, ...]) -> Array:
            x, _, _, moved, count = state
            return (moved > 4 * epsilon(x) * (1 + jnp.abs(x))) & (count < 200)

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x, low, high, moved, count = state
            value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
            low, high = jnp.where(value < 0, x, low), jnp.where(value < 0, high, x)
            newton = x - value / slope
            useful = (newton >= low) & (newton <= high) & (jnp.abs(newton - x) < moved)
            new = jnp.where(useful, newton, (low + high) / 2)
            return new, low, high, jnp.abs(new - x), count + 1

        start: tuple[Array, ...] = (guess, low, high, high - low, jnp.int32(0))
        return lax.while_loop(unfinished, step, start)[0]

    low, high, guess = lax.stop_gradient((low, high, guess))
    return lax.custom_root(function, guess, solve, lambda linear, y: y / linear(jnp.ones_like(y)))
