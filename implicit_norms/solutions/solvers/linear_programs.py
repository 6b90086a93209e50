"""The least ℓ1 or ℓ∞ norm, by Mehrotra's predictor-corrector interior-point method.

Both minimise the sum of the bounds τ in -τ <= w <= τ: one for each entry in ℓ1, and one for all in
ℓ∞. The room below and above w, and a margin's slack, each pair with a price.

At the optimum each such product is zero. A step first aims straight at that, to see how far it
would get. It then aims at products that are as much smaller as that trial allows, and stops just
short of the boundary. Both solves share one factorisation.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import epsilon
from implicit_norms.geometry.lp import LpNorm
from implicit_norms.linalg.leaves import total
from implicit_norms.solutions.solvers import certificates
from implicit_norms.solutions.solvers.certificates import Certificate, Limits, step_to_boundary
from implicit_norms.solutions.solvers.rows import (
    BorderedRows,
    NewtonSolve,
    Rows,
    System,
    newton_solver,
)

Triple = tuple[Array, Array, Array]


class Point(NamedTuple):
    """`room` is τ - w, τ + w and the slack. `prices` are their duals, the last of which is ν."""

    room: Triple
    prices: Triple

    @property
    def w(self) -> Array:
        return (self.room[1] - self.room[0]) / 2


# From the residuals of stationarity in w, of A w - s = b and of stationarity in τ, and the wanted
# changes in room times price, to the change in the point.
_Direction = Callable[[Array, Array, Array, Triple], Point]


def _linearise(system: System, shared: bool, point: Point, refine: bool = False) -> _Direction:
    """Factorises the Newton system, after eliminating τ, the room and the prices.

    `shared` is true for ℓ∞, whose entries all have the same bound.
    """
    (above, below, slack), (upper, lower, duals) = point
    # Each bound acts on w as a spring, whose stiffness is its price over its room.
    a, c = upper / above, lower / below
    tilt, stiffness = (c - a) / (a + c), 4 / (1 / a + 1 / c)
    softness = system.softness(slack, duals)
    rows: Rows
    if shared:  # τ is one more column, once its pull on w has been taken out of w
        rows = BorderedRows(system.A, -system.A.times(tilt)[:, None], system.A.intercepts)
        compliance = jnp.append(1 / (a + c), 1 / jnp.sum(stiffness))
    else:
        rows, compliance = system.A, 1 / stiffness
    solve = newton_solver(rows, compliance, softness, refine=refine)

    def direction(in_w: Array, unmet: Array, in_bound: Array, wanted: Triple) -> Point:
        up, down = wanted[0] / above, wanted[1] / below
        r, spare = in_w - up + down, in_bound + up + down
        t = unmet + wanted[2] / duals if system.has_slack else unmet
        if shared:
            x, change = solve(jnp.append(r, jnp.sum(spare - tilt * r)), t)
            x, bound = x[:-1], x[-1]
            room = 2 * c / (a + c) * bound - x, 2 * a / (a + c) * bound + x
        else:
            w, change = solve(r - tilt * spare, t)
            room = (spare - 2 * c * w) / (a + c), (spare + 2 * a * w) / (a + c)
        freed = (wanted[2] - slack * change) / duals if system.has_slack else jnp.zeros_like(slack)
        return Point((*room, freed), (up - a * room[0], down - c * room[1], change))

    return direction


def _step(system: System, shared: bool, point: Point) -> Point:
    """One predictor and corrector. The room and the prices take step lengths of their own."""
    (A, b, _), (room, prices) = system, point
    paired = 3 if system.has_slack else 2
    count = sum(part.size for part in room[:paired])

    def products(point: Point) -> Triple:
        return jax.tree.map(jnp.multiply, point.room, point.prices)

    def mean(parts: Triple) -> Array:
        return total(parts[:paired]) / count

    def moved(change: Point, fraction: float | Array) -> Point:
        def along(values: Triple, changes: Triple) -> Triple:
            limits = jnp.stack(list(map(step_to_boundary, values[:paired], changes[:paired])))
            length = jnp.minimum(fraction * jnp.min(limits), 1)
            return jax.tree.map(lambda x, dx: x + length * dx, values, changes)

        return Point(along(room, change.room), along(prices, change.prices))

    direction = _linearise(system, shared, point)
    # Of stationarity in w, of the constraints, and of stationarity in τ.
    residuals = (
        A.transposed(prices[2]) - prices[0] + prices[1],
        b + room[2] - A.times(point.w),
        prices[0] + prices[1] - (1 / A.shape[1] if shared else 1),
    )
    now = products(point)
    guess = direction(*residuals, jax.tree.map(jnp.negative, now))
    ratio = mean(products(moved(guess, 1.0))) / mean(now)
    target = jnp.minimum(ratio, 1) ** 3 * mean(now)
    # The corrector also cancels the second-order term that the predictor's step would leave.
    wanted = jax.tree.map(lambda x, curve: target - x - curve, now, products(guess))
    return moved(direction(*residuals, wanted), 1 - jnp.clip(ratio / 10, 1e-4, 1e-2))


def solve(system: System, norm: LpNorm, gap: float = 1e-9) -> tuple[Point, Certificate]:
    """From w = 0, until the relative `gap`. The start need not meet the constraints."""
    (rows, columns), shared, dtype = system.A.shape, norm.p > 1, system.b.dtype
    price = 0.5 / columns if shared else 0.5
    ones, paired = jnp.ones(columns, dtype), jnp.full(rows, system.has_slack, dtype)
    duals = system.A.admissible(price * paired)
    start = Point((ones, ones, paired), (price * ones, price * ones, duals))
    return certificates.iterate(
        lambda point: _step(system.beyond_rounding(point.w), shared, point),
        lambda point: certificates.certify(system, norm, point.w, point.prices[2]),
        start,
        Limits(gap=max(gap, 16 * epsilon(dtype)), steps=150),
    )


def rough_solution(system: System, norm: LpNorm) -> Certificate:
    """A feasible start for another norm's solver, or the proof that no w has a margin."""
    if not system.has_slack:
        return certificates.certify(system, LpNorm(2), system.A.transposed(system.b), system.b)
    return solve(system, norm, gap=0.5)[1]


def sensitivity(system: System, norm: LpNorm, point: Point) -> NewtonSolve:
    """How w and the certificate's duals move with the residuals of their optimality conditions."""
    direction = _linearise(system, norm.p > 1, point, refine=True)

    def respond(in_w: Array, unmet: Array) -> tuple[Array, Array]:
        nothing = jax.tree.map(jnp.zeros_like, point.room)
        change = direction(in_w, unmet, nothing[0], nothing)
        return change.w, change.prices[2]

    return respond
