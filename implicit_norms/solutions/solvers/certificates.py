"""Bounds on a least norm from both sides, and the loop that every iterative solver shares.

Any w that meets the constraints bounds the least norm from above. Any duals ν (not negative, for
margins) bound it from below, by b'ν over the dual norm of A'ν.

So an answer's accuracy is proved from the answer itself, whatever the method did to reach it.
`iterate` keeps the best of each bound, which may come from different steps, and stops when their
gap is small or has stopped shrinking. The user sees that same gap.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import optax
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, safe_divide
from implicit_norms.core.types import PyTree
from implicit_norms.geometry.norm import Norm
from implicit_norms.solutions.solvers.rows import System

_State = TypeVar("_State")


class Certificate(NamedTuple):
    """A feasible `point` of norm `upper` (inf if none is known), and duals with |A'ν|* = 1.

    `refuted` says that the duals combine the rows to nothing, so that no w has a margin.
    """

    point: Array
    duals: Array
    upper: Array
    lower: Array
    refuted: Array

    @property
    def gap(self) -> Array:
        return jnp.where(jnp.isinf(self.upper), 1, jnp.maximum(1 - self.lower / self.upper, 0))


def certify(system: System, norm: Norm, w: Array, duals: Array) -> Certificate:
    """The bounds from any w and duals, once each has been made feasible.

    For margins w is scaled until its worst constraint holds. For equations it is projected.
    """
    A, b, _ = system
    duals = A.admissible(duals)
    image, pull = A.image(w), A.transposed(duals)
    if system.has_slack:
        worst = jnp.min((image - A.rounding(w)) / b)
        point, feasible = safe_divide(w, worst), worst > 0
        refuted = jnp.linalg.norm(pull) < epsilon(b) ** 0.75 * jnp.sum(duals)
    else:
        point, feasible, refuted = w + A.transposed(b - image), jnp.bool_(True), jnp.bool_(False)
    size = norm.dual_norm(pull)
    duals = duals / jnp.where(size > 0, size, 1)
    upper = jnp.where(feasible, norm.norm(point), jnp.inf)
    lower = jnp.where(size == 0, jnp.where(refuted, jnp.inf, 0), b @ duals)
    return Certificate(point, duals, upper, lower, refuted & ~feasible)


class Limits(NamedTuple):
    """Stop at this `gap`, after `steps`, or after `patience` steps without progress."""

    gap: float
    steps: int
    patience: int = 20


def _best_of(best: Certificate, new: Certificate) -> Certificate:
    """Each bound from the one that has it better. A tie goes to the newer, which is sharper."""
    slack = 1 + 4 * epsilon(new.upper)
    lower_norm, higher_bound = new.upper <= slack * best.upper, slack * new.lower >= best.lower
    higher_bound |= new.refuted
    upper = jnp.where(lower_norm, new.upper, best.upper)
    return Certificate(
        jnp.where(lower_norm, new.point, best.point),
        jnp.where(higher_bound, new.duals, best.duals),
        upper,
        jnp.where(higher_bound, new.lower, best.lower),
        new.refuted & jnp.isinf(upper),
    )


class _Search(NamedTuple):
    """What `iterate` carries. `idle` counts the steps since the bounds last improved by 1%."""

    state: PyTree
    best: Certificate
    nearest: tuple[PyTree, Array]  # the iterate with the least gap of its own, and that gap
    steps: Array
    idle: Array


def iterate(
    step: Callable[[_State], _State],
    check: Callable[[_State], Certificate],
    start: _State,
    limits: Limits,
) -> tuple[_State, Certificate]:
    """The best iterate and the best bounds met: near rounding, an interior method can get worse.

    Args:
        step: advances the solver's own state.
        check: gives a state's `Certificate`.
    """

    def unfinished(search: _Search) -> Array:
        gap = search.best.gap
        # Close to rounding, a step without progress is rarely followed by a better one.
        patience = jnp.where(gap < epsilon(gap) ** 0.6, 2, limits.patience)
        going = (search.steps < limits.steps) & (search.idle < patience)
        return going & (gap > limits.gap) & ~search.best.refuted

    def advance(search: _Search) -> _Search:
        state = step(search.state)
        found, before = check(state), search.best
        best = _best_of(before, found)
        nearer = found.gap <= search.nearest[1] + 4 * epsilon(found.gap)
        nearest = optax.tree.where(nearer, (state, found.gap), search.nearest)
        rising = jnp.isinf(best.upper) & (best.lower > 1.01 * before.lower)
        idle = jnp.where(rising | (best.gap < 0.99 * before.gap), 0, search.idle + 1)
        idle = jnp.where(jnp.isnan(found.lower), limits.patience, idle)
        return _Search(state, best, nearest, search.steps + 1, idle)

    first, zero = check(start), jnp.int32(0)
    end = lax.while_loop(unfinished, advance, _Search(start, first, (start, first.gap), zero, zero))
    return end.nearest[0], end.best


def step_to_boundary(values: Array, changes: Array) -> Array:
    """The longest t for which values + t changes is not negative."""
    return 1 / jnp.max(-changes / values, initial=0)


def line_search(slope: Callable[[Array], Array], longest: Array) -> tuple[Array, Array]:
    """A step in (0, `longest`] near the minimum of a convex function with this derivative.

    It is Newton's full step if that cuts the derivative tenfold, and else found by bisection.
    The second result is Newton's decrement, the fall of the function's tangent over that full step.
    """
    full, at_start = jnp.minimum(longest, 1), slope(jnp.zeros_like(longest))

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        falling = slope(jnp.exp2(middle)) < 0  # an overflow counts as rising
        return jnp.where(falling, middle, low), jnp.where(falling, high, middle)

    def bisect() -> Array:
        low = jnp.full_like(longest, jnp.finfo(longest.dtype).minexp)
        bracket = low, jnp.minimum(jnp.log2(longest), 10)
        return jnp.exp2(lax.fori_loop(0, 22, halve, bracket)[0])

    # A derivative that does not start negative is rounding, and then Newton's step knows better.
    trusted = (jnp.abs(slope(full)) <= jnp.abs(at_start) / 10) | (at_start >= 0)
    return lax.cond(trusted, lambda: full, bisect), jnp.abs(at_start)
