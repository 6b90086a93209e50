"""Projected gradient descent with Nesterov's acceleration (FISTA).

The method has two points: the iterate w, and a point v ahead of it where the gradient is taken.
Only w lies in the sets, so w is what the user holds and scores. The state keeps v - w, and `update`
uses `value_fn` to move the caller's gradient from one to the other.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import working_dtype
from implicit_norms.core.checks import require
from implicit_norms.core.types import Params, ScalarOrSchedule
from implicit_norms.geometry.preconditioners import PreconditionerLike, as_preconditioner
from implicit_norms.geometry.sets import Ball, Span
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Covariant, Step, Transformation
from implicit_norms.transforms.preconditioned import require_same_size
from implicit_norms.transforms.projections import Constraint


class AcceleratedState(NamedTuple):
    """`weight` is Nesterov's t, and `lookahead` is v - w, shaped like the parameters."""

    step: jax.Array
    weight: jax.Array
    lookahead: Params


@base.injectable
def accelerated_pgd(
    learning_rate: ScalarOrSchedule, preconditioner: PreconditionerLike = None, *sets: Span | Ball
) -> Transformation:
    """PGD with Nesterov's acceleration (FISTA), optionally kept in a span or a ball.

    The step is w⁺ = project(v - η P ∇f(v)), v⁺ = w⁺ + (t - 1)/t⁺ (w⁺ - w), with t⁺ = ½ + sqrt(¼ +
    t²).

    The parameters are w, so they always lie in the sets. `update` needs them and `value_fn=`,
    with which it moves the given gradient from w to v. The sets must be in P's own norm,
    or project by the Euclidean distance if there is no P.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Beck and Teboulle (2009), A Fast Iterative Shrinkage-Thresholding Algorithm.

    >>> import jax, jax.numpy as jnp, implicit_norms as inorm
    >>> loss, w = lambda w: jnp.sum((w - 3) ** 2) / 2, jnp.zeros(1)
    >>> optimizer = inorm.accelerated_pgd(1.0, None, inorm.norm_ball(2.0))
    >>> optimizer.update(jax.grad(loss)(w), optimizer.init(w), w, value_fn=loss)[0].tolist()
    [2.0]
    """
    base.check_rate(learning_rate)
    P, constraint = as_preconditioner(preconditioner), Constraint.of(sets)
    if constraint.ball is not None:
        require(
            constraint.shares_norm(P),
            "accelerated_pgd converges only if its sets share its norm: build the ball and the "
            "span with the same preconditioner. An ℓp or Schatten ball takes no preconditioner.",
        )

    def init(params: Params) -> AcceleratedState:
        require_same_size(P, params)
        constraint.check_fits(params)
        weight = jnp.ones((), working_dtype(params))
        return AcceleratedState(jnp.zeros((), jnp.int32), weight, optax.tree.zeros_like(params))

    def update(updates: Params, state: AcceleratedState, params: Params, **extra: Any) -> Step:
        base.require_params(params, "accelerated_pgd")
        gradient = jax.grad(base.objective(extra, "accelerated_pgd", params))
        ahead = optax.tree.add(params, state.lookahead)
        # Only the difference is added, so what earlier links contributed (weight decay) stays.
        moved = optax.tree.add(optax.tree.sub(updates, gradient(params)), gradient(ahead))
        rate = base.rate_at(learning_rate, state.step, state.weight.dtype)
        target = constraint.project(optax.tree.add_scale(ahead, -rate, P.apply(moved)))
        step = optax.tree.sub(target, params)
        weight = 0.5 + jnp.sqrt(0.25 + state.weight**2)
        lookahead = optax.tree.scale((state.weight - 1) / weight, step)
        return step, AcceleratedState(optax.safe_increment(state.step), weight, lookahead)

    def whitened(ball: Ball | None) -> Transformation:
        return accelerated_pgd(learning_rate, None, *([] if ball is None else [ball]))

    description = Covariant(P, whitened, span=constraint.span, ball=constraint.ball)
    return base.transformation(init, update, description if constraint.is_quadratic else None)
