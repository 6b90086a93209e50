"""Preconditioned gradient descent with a backtracking line search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from implicit_norms.core.arrays import epsilon, safe_divide, working_dtype
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.types import (
    Params,
    ScalarLike,
    ScalarOrSchedule,
    Updates,
)
from implicit_norms.geometry.preconditioners import PreconditionerLike, as_preconditioner
from implicit_norms.geometry.sets import Ball
from implicit_norms.linalg.counts import as_limit
from implicit_norms.linalg.leaves import in_common_type, inner, largest_entry, scaled
from implicit_norms.transforms.base import (
    Covariant,
    ExtraArgument,
    Step,
    Transformation,
    check_rate,
    log_objective,
    objective,
    rate_at,
    require_params,
    transformation,
)
from implicit_norms.transforms.preconditioned import require_same_size


class ArmijoState(NamedTuple):
    step: jax.Array
    step_size: jax.Array


def armijo_pgd(
    max_learning_rate: ScalarOrSchedule,
    preconditioner: PreconditionerLike = None,
    *,
    sufficient_decrease: ScalarLike = 0.5,
    max_halvings: int | jax.Array = 60,
) -> Transformation:
    """PGD that chooses each step size by a backtracking line search.

    It takes a step size η <= max_learning_rate such that f(w - η P g) <= f(w) - c η g'Pg.

    Each search starts at twice the last step and halves it. A trial that overflows is only
    rejected, and a search that fails takes no step and resumes at the next update. `update` needs
    the parameters and `value_fn=`; `value=` saves one evaluation.

    Args:
        max_learning_rate: the bound on η, a scalar or a schedule.
        preconditioner: P, as in `pgd`.
        sufficient_decrease: c, between 0 and 1.
        max_halvings: the most halvings in one update.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Armijo (1966), Minimization of Functions Having Lipschitz Continuous First Partial
    Derivatives; Vaswani et al. (2020), Appendix B.1.

    >>> import jax, jax.numpy as jnp, implicit_norms as inorm
    >>> loss, w = lambda w: jnp.sum(w**2), jnp.ones(1)
    >>> optimizer = inorm.armijo_pgd(64.0)
    >>> optimizer.update(jax.grad(loss)(w), optimizer.init(w), w, value_fn=loss)[0].tolist()
    [-1.0]
    """
    check_rate(max_learning_rate, "max_learning_rate")
    if isinstance(max_halvings, jax.Array):  # as optax.inject_hyperparams passes it
        count = namespace(max_halvings).asarray(max_halvings)
        require((count >= 0) & (count % 1 == 0), "max_halvings must be a whole number.")
    else:
        max_halvings = as_limit(max_halvings, "max_halvings")
    fraction = namespace(sufficient_decrease).asarray(sufficient_decrease)
    require((fraction > 0) & (fraction < 1), "sufficient_decrease must lie between 0 and 1.")
    P = as_preconditioner(preconditioner)

    def init(params: Params) -> ArmijoState:
        require_same_size(P, params)
        return ArmijoState(jnp.zeros((), jnp.int32), jnp.zeros((), working_dtype(params)))

    def update(
        updates: Updates, state: ArmijoState, params: Params, **extra: ExtraArgument
    ) -> Step:
        require_params(params, "armijo_pgd")
        loss = objective(extra, params, "armijo_pgd")
        log_loss = log_objective(extra, params)
        gradient = in_common_type(updates)
        direction = P.apply(gradient)
        value = extra["value"] if "value" in extra else loss(params)
        # g'Pg may overflow or underflow where η g'Pg does not, so it is kept in two factors.
        scale = largest_entry(gradient)
        unit = jax.tree.map(lambda leaf: safe_divide(leaf, scale), gradient)
        slope = sufficient_decrease * inner(unit, direction)
        bound = rate_at(max_learning_rate, state.step, scale.dtype)
        first = jnp.where(state.step_size > 0, jnp.minimum(2 * state.step_size, bound), bound)

        def rate(halvings: jax.Array) -> jax.Array:
            return jnp.ldexp(jnp.ones_like(first), -halvings) * first

        def accepts(halvings: jax.Array) -> jax.Array:
            point = optax.tree.add(params, scaled(-rate(halvings), direction))
            trial = stop_gradient(loss(point))
            target = value - rate(halvings) * scale * slope + epsilon(trial) * jnp.abs(value)
            # From a loss that has already overflowed, any decrease will do.
            escapes = jnp.isfinite(trial)
            if log_loss is not None:
                escapes = log_loss(point) < log_loss(params)
            return jnp.where(jnp.isposinf(value), escapes, jnp.isfinite(trial) & (trial <= target))

        halvings, accepted = jax.lax.while_loop(
            lambda search: ~search[1] & (search[0] < max_halvings),
            lambda search: (search[0] + 1, accepts(search[0] + 1)),
            (jnp.int32(-1), jnp.bool_(False)),
        )
        step = scaled(-jnp.where(accepted, rate(halvings), 0), direction)
        return step, ArmijoState(optax.safe_increment(state.step), rate(halvings))

    def whitened(_: Ball | None) -> Transformation:
        return armijo_pgd(
            max_learning_rate, sufficient_decrease=sufficient_decrease, max_halvings=max_halvings
        )

    return transformation(init, update, Covariant(P, whitened))
