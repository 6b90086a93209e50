"""The least ℓp norm for 1 < p < inf, by Newton's method on whichever side is smooth.

Up to p = 2 that is the dual, and beyond it the primal. Margins add a primal-dual barrier.

The curvature of |x|^p at 0 is infinite for p < 2, where Newton's method fails. But the dual has the
conjugate exponent, which is then above 2. Either way the start is a rough solution of the nearer
linear program, which also finds out whether any w is feasible.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon
from implicit_norms.geometry.lp import LpNorm, conjugate_exponent, signed_power
from implicit_norms.solutions.solvers import certificates
from implicit_norms.solutions.solvers.certificates import Certificate, Limits, step_to_boundary
from implicit_norms.solutions.solvers.linear_programs import rough_solution
from implicit_norms.solutions.solvers.rows import NewtonSolve, System, newton_solver

_FRACTION = 0.99


class Point(NamedTuple):
    """`barrier` is μ, and `error` the last step's Newton decrement, relative to |w|.

    `estimate` is the w to certify. The dual method's own magnifies the duals' rounding.
    """

    w: Array
    estimate: Array
    duals: Array
    slack: Array
    barrier: Array
    error: Array


def _curvature(unit: Array, exponent: float, error: Array) -> Array:
    """The second derivative of |x|^p / p for p >= 2, at a point of length 1.

    Entries whose powers add up to less than the error count as that large. Otherwise Newton's
    step would throw them far out, and the line search would have to cut it to nothing.
    """
    least = (jnp.clip(error, epsilon(unit), 1) / unit.size) ** (1 - 2 / exponent)
    return (exponent - 1) * jnp.maximum(jnp.abs(unit) ** (exponent - 2), least)


def sensitivity(system: System, norm: LpNorm, point: Point) -> NewtonSolve:
    """The Newton system at a point, for duals that are scaled to |A'ν|* = 1."""
    length = norm.norm(point.w)
    if norm.p <= 2:
        pull = system.A.transposed(point.duals)
        compliance = length * _curvature(pull, conjugate_exponent(norm.p), point.error)
    else:
        compliance = length / _curvature(point.w / length, norm.p, point.error)
    return newton_solver(system.A, compliance, system.softness(point.slack, point.duals))


class _Step(NamedTuple):
    """Newton's changes in w, the duals and the slack, towards the barrier's new weight.

    They are full steps. The dual or the primal method then decides how much of each to take.
    """

    w: Array
    duals: Array
    slack: Array
    barrier: Array


def _newton_step(system: System, norm: LpNorm, point: Point, r: Array) -> _Step:
    """For the residual r of stationarity. A margin takes a second solve, for the barrier's push."""
    (A, b, _), (w, _, duals, slack, barrier, error) = system, point
    solve = sensitivity(system, norm, point)
    move, change = solve(r, b - A.times(w))
    if not system.has_slack:
        return _Step(move, change, jnp.zeros_like(slack), barrier)
    # As Mehrotra does, lower μ by how far a step without it would get; but not below the error.
    freed = -slack - slack * change / duals
    reach = jnp.minimum(step_to_boundary(duals, change), step_to_boundary(slack, freed))
    wanted = jnp.mean(duals * slack) * jnp.clip((1 - jnp.minimum(reach, 1)) ** 2, 0.02, 0.3)
    barrier = jnp.minimum(jnp.maximum(wanted, 0.1 * error * norm.norm(w) / len(b)), barrier)
    inward, relief = solve(jnp.zeros_like(r), barrier / duals)
    freed += (barrier - slack * relief) / duals
    return _Step(move + inward, change + relief, freed, barrier)


def _within(values: Array, changes: Array) -> Array:
    """The full change, or as much of it as keeps the values positive."""
    return values + jnp.minimum(_FRACTION * step_to_boundary(values, changes), 1) * changes


def _with_weights(system: System, norm: LpNorm, point: Point) -> Point:
    """The w along the steepest direction of A'ν that meets the constraints on average."""
    pull = system.A.transposed(point.duals)
    duals = point.duals / norm.dual_norm(pull)
    length = duals @ system.b + len(duals) * point.barrier
    return point._replace(w=length * norm.steepest_direction(pull), duals=duals)


def _dual_step(system: System, norm: LpNorm, point: Point) -> Point:
    """For p <= 2: a line search in the duals, which then determine w."""
    (A, b, _), (w, _, duals, slack, _, _) = system, point
    move, change, freed, barrier = _newton_step(system, norm, point, jnp.zeros_like(w))
    pull, turn = A.transposed(duals), A.transposed(change)
    unmet, length = b - A.times(w), norm.norm(w)

    def slope(t: Array) -> Array:
        moved = length * signed_power(pull + t * turn, 1 / (norm.p - 1))
        push = barrier / (duals + t * change) if system.has_slack else 0
        return (moved - w) @ turn - (unmet + push) @ change

    longest = jnp.full_like(length, jnp.inf)
    if system.has_slack:
        longest = _FRACTION * step_to_boundary(duals, change)
        slack = _within(slack, freed)
    t, decrement = certificates.line_search(slope, longest)
    moved = Point(w, w + move, duals + t * change, slack, barrier, decrement / length)
    return _with_weights(system, norm, moved)


def _primal_step(system: System, norm: LpNorm, point: Point) -> Point:
    """For p > 2: a line search in w, which stays feasible."""
    (A, b, _), (w, _, duals, slack, _, _) = system, point

    def gradient(w: Array) -> Array:
        return signed_power(w / norm.norm(w), norm.p - 1)

    r = A.transposed(duals) - gradient(w)
    move, change, freed, barrier = _newton_step(system, norm, point, r)
    # With the new duals' part taken out of each term, what is left is not lost to rounding.
    pull, length = A.transposed(duals + change), norm.norm(w)

    def slope(t: Array) -> Array:
        push = barrier / (slack + t * freed) if system.has_slack else 0
        return (gradient(w + t * move) - pull) @ move + (duals + change - push) @ freed

    if system.has_slack:
        longest = jnp.minimum(_FRACTION * step_to_boundary(slack, freed), 1)
        t, decrement = certificates.line_search(slope, longest)
        w, duals = w + t * move, _within(duals, change)
    else:
        t, decrement = certificates.line_search(slope, jnp.full_like(length, jnp.inf))
        w, duals = w + t * move + A.transposed(b - A.times(w + t * move)), duals + change
    return Point(w, w, duals, slack + t * freed, barrier, decrement / length)


def solve(system: System, norm: LpNorm, gap: float = -1.0) -> tuple[Point, Certificate]:
    """By default it runs until it stalls: w still sharpens after the gap has reached rounding."""
    (A, b, _), rough = system, rough_solution(system, LpNorm(1 if norm.p < 1.5 else jnp.inf))
    duals = rough.duals / norm.dual_norm(A.transposed(rough.duals))
    start = Point(
        w=rough.point,
        estimate=rough.point,
        duals=duals,
        slack=jnp.zeros_like(b),
        barrier=jnp.zeros_like(b[0]),
        error=jnp.ones_like(b[0]),
    )
    if system.has_slack:
        # A barrier needs a start strictly inside the constraints. Its weight shares out the gap.
        w = 1.2 * rough.point
        barrier = (norm.norm(w) - b @ duals) / len(b)
        slack = barrier / duals if norm.p <= 2 else A.image(w) - b
        start = start._replace(w=w, slack=slack, barrier=barrier)
    step = _dual_step if norm.p <= 2 else _primal_step

    def refine() -> tuple[Point, Certificate]:
        return certificates.iterate(
            lambda point: step(system.beyond_rounding(point.w), norm, point),
            lambda point: certificates.certify(system, norm, point.estimate, point.duals),
            _with_weights(system, norm, start) if norm.p <= 2 else start,
            Limits(gap, steps=200, patience=30),
        )

    return lax.cond(jnp.isfinite(rough.upper), refine, lambda: (start, rough))
