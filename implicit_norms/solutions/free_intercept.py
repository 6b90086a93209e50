"""The shortest w that has the margin 1 with some intercept, from the solver that has none.

A constant column gives a penalised intercept. But if the origin is a mixture of the support
vectors that weighs both classes alike, the intercept is 0, and its penalty changes nothing. So the
origin moves to such a mixture until the support stays the same, which takes two or three solves.
"""

import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, safe_divide, safe_norm
from implicit_norms.solutions.active_set import SOLVED, Outcome
from implicit_norms.solutions.least_distance import least_distance

_MOST_SOLVES = 12


def balanced(duals: Array, signs: Array) -> Array:
    """The duals, with those of each class scaled to sum to a half."""
    positive, negative = (jnp.sum(jnp.where(signs == sign, duals, 0)) for sign in (1, -1))
    return safe_divide(duals, 2 * jnp.where(signs > 0, positive, negative))


def least_distance_with_intercept(rows: Array, signs: Array) -> Outcome:
    """As `least_distance` on the rows times their signs. The duals are `balanced`."""

    def solve(mixture: Array) -> Outcome:
        shifted = rows - (mixture @ rows)[None, :]
        # With a shorter column, one class alone could hold all the support.
        size = jnp.max(safe_norm(shifted, axis=1))
        column = jnp.full((len(rows), 1), jnp.where(size == 0, 1, size))
        found = least_distance(jnp.hstack([shifted, column]) * signs[:, None])
        return found._replace(duals=balanced(found.duals, signs))

    def unsettled(found: Outcome) -> Array:
        tilted = jnp.abs(found.point[-1]) > 16 * epsilon(rows) * safe_norm(found.point)
        return (found.status == SOLVED) & tilted & (found.steps < _MOST_SOLVES)

    def again(before: Outcome) -> Outcome:
        found = solve(before.duals)
        same = (before.steps > 0) & jnp.all((found.duals > 0) == (before.duals > 0))
        return found._replace(steps=jnp.where(same, _MOST_SOLVES, before.steps + 1))

    point = jnp.ones(rows.shape[1] + 1, rows.dtype)
    start = Outcome(point, balanced(jnp.ones_like(signs), signs), jnp.int32(SOLVED), jnp.int32(0))
    found = lax.while_loop(unsettled, again, start)
    return found._replace(point=found.point[:-1])
