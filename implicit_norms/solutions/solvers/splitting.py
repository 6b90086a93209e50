"""The least norm for any norm that can project onto its ball, by ADMM.

It maximises t subject to |v| <= 1, v = w, and A w >= t b or A w = t b. One factorisation serves
every step and every penalty ρ.

The copy v lets each step treat the two difficulties apart: a linear solve for the constraints, and
a projection for the norm. It takes many more steps than Newton's method and reaches fewer digits,
but it asks nothing else of the norm. So it serves the Schatten norms and a user's own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.types import PyTree
from implicit_norms.geometry.lp import LpNorm
from implicit_norms.geometry.norm import Norm
from implicit_norms.linalg.iterative import least_squares
from implicit_norms.solutions.solvers import certificates, smooth_norms
from implicit_norms.solutions.solvers.certificates import Certificate, Limits
from implicit_norms.solutions.solvers.rows import System, newton_solver

_STEPS_A_ROUND = 20
_RELAXATION = 1.6
# Measured on Gaussian rows and digits, where the steps needed change little from 0.2 to 5.
_BALANCE = 0.3
# The start clears every row by at least this fraction of the largest bound.
_LEAST_ROOM = 0.05


class Point(NamedTuple):
    """`inside` and `image` copy w and A w, and each has a multiplier."""

    inside: Array
    image: Array
    pull: Array
    duals: Array
    penalty: Array


def _onto_duals(system: System, target: Array) -> Array:
    """The nearest ν with b'ν = 1, which for margins is not negative."""
    b = system.b
    if not system.has_slack:
        return target + b * (1 - b @ target) / (b @ b)
    # A weighted simplex: ν = max(target - θ b, 0), for the largest θ that any leading set gives.
    order = jnp.argsort(-target / b)
    levels = (jnp.cumsum((b * target)[order]) - 1) / jnp.cumsum(b[order] ** 2)
    return jnp.maximum(target - jnp.max(levels) * b, 0)


def _descend(system: System, norm: Norm, rough: Certificate) -> tuple[Point, Certificate]:
    """Rounds of ADMM steps from a feasible start. Each ends by tuning ρ and certifying."""
    A, (rows, columns), dtype = system.A, system.A.shape, system.b.dtype
    w = rough.point / norm.norm(rough.point)
    # The two penalties are in the ratio of each multiplier's length to its copy's, at the start.
    stretch = jnp.linalg.norm(A.transposed(rough.duals)) / jnp.linalg.norm(rough.duals)
    balance = _BALANCE * stretch * jnp.linalg.norm(A.image(w)) / jnp.linalg.norm(w)
    solve = newton_solver(A, jnp.ones(columns, dtype), jnp.full(rows, balance, dtype))

    def step(_: Array, point: Point) -> Point:
        inside, image, pull, duals, penalty = point
        give = balance / penalty
        # The w nearest to both copies, over-relaxed. Then each copy is projected onto its own set,
        # and its multiplier takes up the difference.
        w, change = solve(inside - pull / penalty, image + give * duals)
        moved = A.times(w) if A.intercepts is None else image + give * duals - balance * change
        w, moved = inside + _RELAXATION * (w - inside), image + _RELAXATION * (moved - image)
        inside = norm.project_to_ball(w + pull / penalty)
        new_duals = _onto_duals(system, duals - moved / give)
        image = moved + give * (new_duals - duals)
        return Point(inside, image, pull + penalty * (w - inside), new_duals, penalty)

    def one_round(before: Point) -> Point:
        after = lax.fori_loop(0, _STEPS_A_ROUND, step, before)
        inside, image, pull, duals, _ = jax.tree.map(
            lambda a, b: jnp.sum((a - b) ** 2), after, before
        )
        # The penalty drifts to where the copies and their multipliers move equally far.
        ratio = jnp.sqrt((pull + balance * duals) / (inside + image / balance)) / after.penalty
        change = jnp.where(jnp.isnan(ratio), 1, jnp.clip(ratio, 0.1, 10) ** 0.3)
        return after._replace(penalty=after.penalty * change)

    def check(point: Point) -> Certificate:
        w, b = point.inside, system.b
        if not system.has_slack:
            return certificates.certify(system, norm, w * (b @ b) / (b @ point.image), point.duals)
        # Scaling w would make up for a long row's shortfall only at a great cost. The start is
        # well inside every constraint, so a little of it does.
        short = (point.duals @ point.image) * b + 3 * A.rounding(w) - A.image(w)
        w += jnp.max(short / A.image(rough.point), initial=0) * rough.point
        return certificates.certify(system, norm, w, point.duals)

    duals = rough.duals / (system.b @ rough.duals)
    pull = A.transposed(duals)
    start = Point(w, A.image(w), pull, duals, jnp.linalg.norm(pull) / jnp.linalg.norm(w))
    gap = max(1e-8 if norm.smooth else 1e-4, 100 * epsilon(dtype))
    return certificates.iterate(one_round, check, start, Limits(gap, steps=500, patience=40))


def solve(system: System, norm: Norm) -> tuple[None, Certificate]:
    """Starts from a rough ℓ2 solution. No iterate is returned, since `response` needs none."""
    roomy = system._replace(b=jnp.maximum(system.b, _LEAST_ROOM)) if system.has_slack else system
    rough = smooth_norms.solve(roomy, LpNorm(2), gap=0.05)[1]
    return None, lax.cond(
        jnp.isfinite(rough.upper), lambda: _descend(system, norm, rough)[1], lambda: rough
    )


@jax.custom_jvp
def response(
    system: System, norm: Norm, found: Certificate, r: Array, t: Array
) -> tuple[Array, Array]:
    """Zeros, whose derivatives are those of w and the duals as A'ν moves by r and b - A w by t.

    They follow the norm's own arrays too, and are traced only if they are asked for.
    """
    return jnp.zeros_like(r), jnp.zeros_like(t)


@response.defjvp
@precise
def _response_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    """From the fixed point v = Π(u), with u - v along A'ν and w = |w| v, for the projection Π.

    Unlike the steepest direction, Π has derivatives where the solution is in a corner of the ball.

    The linearised conditions may be singular, since the optimum need not be unique. So they are
    solved by least squares.
    """
    (system, norm, found, r, t), (_, reshaped, _, pulled, unmet) = primals, tangents
    system, norm, found = lax.stop_gradient((system, norm, found))
    A, active = system.A, found.duals > 0 if system.unused is None else system.unused == 0
    v, z = found.point / found.upper, A.transposed(found.duals)
    stretch = jnp.linalg.norm(v) / jnp.linalg.norm(z)
    u, along = v + stretch * z, v / jnp.linalg.norm(v)
    _, tangential = jax.linearize(norm.project_to_ball, u)
    _, drift = jax.jvp(lambda norm: norm.project_to_ball(u), (norm,), (reshaped,))

    def allowed(duals: Array) -> Array:
        duals = jnp.where(active, duals, 0)
        if A.intercepts is None:
            return duals
        free = jnp.where(active[:, None], A.intercepts.columns, 0)
        return duals - free @ (jnp.linalg.pinv(free) @ duals)

    def parts(x: Array) -> tuple[Array, Array, Array]:
        """The changes in w over |w|, in u - v, and in the duals. The last unknown is |w|'s."""
        moved = tangential(x[: len(u)])
        return moved + x[-1] * along, x[: len(u)] - moved, allowed(x[len(u) : -1])

    def conditions(x: Array) -> Array:
        move, turn, duals = parts(x)
        return jnp.hstack([turn - A.transposed(duals), allowed(A.times(move)), along @ turn])

    wanted = [
        stretch * pulled + drift,
        allowed(unmet / found.upper - A.times(drift)),
        along @ drift,
    ]
    move, _, duals = parts(least_squares(conditions, jnp.hstack(wanted)))
    return response(system, norm, found, r, t), (found.upper * (move + drift), duals / stretch)
