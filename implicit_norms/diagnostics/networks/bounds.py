"""Proven bounds on min{|u| : J u >= b} / |θ|, from products with J and J'.

Both bounds are certificates, so they hold however badly the solver does:

- Any multipliers λ >= 0 prove that |u| >= b'λ / |J'λ|*, where |.|* is the dual norm.
- Any u that meets the conditions proves its own length.

To find good ones, the problem is turned round: the largest t with J u >= t b and |u| <= |θ| is one
over the share. Its dual has corners. Each round therefore adds a pull towards the last u and t,
which makes the dual smooth, and minimises that over λ by L-BFGS-B. This is the proximal point
method. One step costs a product with J', a projection onto the norm's ball, and a product with J.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

from implicit_norms.core.arrays import precise, safe_divide
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import Params
from implicit_norms.diagnostics.networks.constraints import Constraints, Rows, length_in
from implicit_norms.geometry.norm import Norm, is_smooth
from implicit_norms.linalg.leaves import inner

_STEPS_IN_A_ROUND = 40
# How far a round may move u and t, as multiples of their own sizes.
_REACH_OF_U, _REACH_OF_T = 6.0, 4.0
# L-BFGS-B's first step has length 1, so the multipliers are scaled to this length.
_SCALED_LENGTH = 30.0
_MEMORY = 20


class _Pull(NamedTuple):
    """The penalty |u - centre|² / (2 reach), on the ball of this radius."""

    centre: Params
    reach: float
    radius: float


@jit(static_argnums=4)
@precise
def _best_reply(
    rows: Rows, norm: Norm, multipliers: jax.Array, pull: _Pull, is_pulled: bool
) -> tuple[Params, jax.Array, jax.Array | float]:
    """The u in the ball with the largest λ'J u less the penalty, J u, and that penalty."""
    z = rows.transposed(multipliers)
    if not is_pulled:
        u = optax.tree.scale(pull.radius, norm.steepest_direction(z))
        return u, rows.times(u), 0.0
    u = norm.project_to_ball(optax.tree.add_scale(pull.centre, pull.reach, z), pull.radius)
    move = optax.tree.sub(u, pull.centre)
    return u, rows.times(u), inner(move, move) / (2 * pull.reach)


@jit
@precise
def _measured(
    rows: Rows, norm: Norm, multipliers: jax.Array, centre: Params
) -> tuple[jax.Array, jax.Array]:
    """The dual norm of J'λ, and the Euclidean length of `centre` over that of J'λ."""
    z = rows.transposed(multipliers)
    return norm.dual_norm(z), safe_divide(optax.tree.norm(centre), optax.tree.norm(z))


class _Solver:
    def __init__(self, constraints: Constraints, norm: Norm) -> None:
        self._constraints, self._norm = constraints, norm
        self._length = float(length_in(norm, constraints.params))
        self._dtype = jax.tree.leaves(constraints.params)[0].dtype
        # A ball without corners has a smooth dual as it is.
        self._is_pulled = norm.euclidean_projection and not is_smooth(norm, constraints.params)
        self._u, self._t, self._reach = constraints.params, 1.0, 0.0
        self._round = constraints.first_round()
        self.steps = 0

    def _spread(self, multipliers: np.ndarray) -> np.ndarray:
        everywhere = np.zeros(self._round.shape, self._dtype)
        everywhere.flat[self._round.chosen] = multipliers
        return everywhere

    def lower_bound(self) -> float:
        """Also scales the multipliers to b'λ = 1, and sets the next round's reach by them."""
        now = self._round
        if not (total := now.targets @ now.multipliers) > 0:
            return 0.0
        self._round = now = now._replace(multipliers=now.multipliers / total)
        dual, ratio = _measured(now.rows, self._norm, self._spread(now.multipliers), self._u)
        self._reach = _REACH_OF_U * float(ratio)
        return 1 / (float(dual) * self._length) if dual > 0 else 0.0

    def upper_bound(self, steps: int) -> float:
        """Runs a round of about this many steps."""
        from scipy import optimize

        now, pull = self._round, _Pull(self._u, self._reach, self._length)
        unit = np.linalg.norm(now.multipliers) / _SCALED_LENGTH
        latest: dict[str, Params] = {}

        def dual(x: np.ndarray) -> tuple[float, np.ndarray]:
            multipliers, self.steps = unit * x, self.steps + 1
            spread = self._spread(multipliers)
            u, values, penalty = _best_reply(now.rows, self._norm, spread, pull, self._is_pulled)
            values = np.asarray(values, float).ravel()[now.chosen]
            move = _REACH_OF_T * (1 - now.targets @ multipliers)
            t = self._t * (1 + move)
            excess = values - t * now.targets
            value = (
                t + multipliers @ excess - float(penalty) - self._t * move**2 / (2 * _REACH_OF_T)
            )
            if not latest or value <= latest["value"]:
                latest.update(value=value, u=u, t=t, multipliers=multipliers)
            return value, unit * excess

        optimize.minimize(
            dual,
            now.multipliers / unit,
            jac=True,
            method="L-BFGS-B",
            bounds=None if self._constraints.are_equations else optimize.Bounds(0, np.inf),
            options={"maxfun": steps, "maxcor": _MEMORY, "ftol": 0, "gtol": 0},
        )
        self._u, self._t = latest["u"], max(float(latest["t"]), 1.0)
        self._round, upper = self._constraints.next_round(
            now._replace(multipliers=latest["multipliers"]),
            optax.tree.scale(1 / self._t, self._u),
            self._norm,
            self._length,
        )
        return upper


def share_bounds(
    constraints: Constraints, norm: Norm, steps: int, gap: float, show: Callable[[int], object]
) -> tuple[float, float]:
    """The lower and upper bound, after about `steps` steps or once 1 - lower / upper <= `gap`."""
    solver = _Solver(constraints, norm)
    lower, upper = solver.lower_bound(), 1.0
    while lower > 0 and solver.steps < steps and lower < (1 - gap) * upper:
        upper = min(upper, solver.upper_bound(min(_STEPS_IN_A_ROUND, steps - solver.steps)))
        lower = max(lower, solver.lower_bound())
        show(min(solver.steps, steps))
    # Rounding may cross them. So may sampling, by which θ itself can just miss a condition.
    return min(lower, upper), upper
