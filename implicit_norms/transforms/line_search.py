"""Preconditioned gradient descent with a backtracking line search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from implicit_norms.core.arrays import epsilon, safe_divide, working_dtype
from implicit_norms.core.checks import namespace, require, require_count
from implicit_norms.core.flatten import ravel
from implicit_norms.geometry.preconditioners import as_preconditioner
from implicit_norms.transforms.base import (
    Covariant,
    Transformation,
    check_rate,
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
    max_learning_rate: Any,
    preconditioner: Any = None,
    *,
    sufficient_decrease: Any = 0.5,
    max_halvings: int = 60,
) -> Transformation:
    """PGD with steps η <= max_learning_rate such that f(w - η P g) <= f(w) - c η g'Pg.

    Each search starts at twice the last step and halves it. A trial that overflows is only
    rejected, and a search that fails takes no step and resumes at the next update. `update` needs
    the parameters and `value_fn=`; `value=` saves one evaluation.

    Args:
        max_learning_rate: the bound on η, a scalar or a schedule.
        preconditioner: P, as in `pgd`.
        sufficient_decrease: c, between 0 and 1.
        max_halvings: the most halvings in one update.

    >>> import jax, jax.numpy as jnp, implicit_norms as inorm
    >>> loss, w = lambda w: jnp.sum(w**2), jnp.ones(1)
    >>> optimizer = inorm.armijo_pgd(64.0)
    >>> optimizer.update(jax.grad(loss)(w), optimizer.init(w), w, value_fn=loss)[0].tolist()
    [-1.0]
    """
    check_rate(max_learning_rate, "max_learning_rate")
    require_count(max_halvings, "max_halvings")
    fraction = namespace(sufficient_decrease).asarray(sufficient_decrease)
    require((fraction > 0) & (fraction < 1), "sufficient_decrease must lie between 0 and 1.")
    P = as_preconditioner(preconditioner)

    def init(params: Any) -> ArmijoState:
        require_same_size(P, params)
        return ArmijoState(jnp.zeros((), jnp.int32), jnp.zeros((), working_dtype(params)))

    def update(updates: Any, state: ArmijoState, params: Any, **extra: Any) -> Any:
        require_params(params, "armijo_pgd")
        loss = objective(extra, "armijo_pgd")
        log_loss = getattr(extra["value_fn"], "logarithm", None)
        (start, restore), gradient = ravel(params), ravel(updates)[0]
        direction = ravel(P.apply(updates))[0]
        value = extra["value"] if "value" in extra else loss(params)
        # g'Pg may overflow or underflow where η g'Pg does not, so it is kept in two factors.
        scale = jnp.max(jnp.abs(gradient))
        slope = sufficient_decrease * jnp.sum(safe_divide(gradient, scale) * direction)
        bound = rate_at(max_learning_rate, state.step, start.dtype)
        first = jnp.where(state.step_size > 0, jnp.minimum(2 * state.step_size, bound), bound)

        def rate(halvings: jax.Array) -> jax.Array:
            return jnp.ldexp(jnp.ones_like(first), -halvings) * first

        def accepts(halvings: jax.Array) -> jax.Array:
            point = restore(start - rate(halvings) * direction)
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
        step = -jnp.where(accepted, rate(halvings), 0) * direction
        return restore(step), ArmijoState(optax.safe_increment(state.step), rate(halvings))

    def whitened(_: Any) -> Transformation:
        return armijo_pgd(
            max_learning_rate, sufficient_decrease=sufficient_decrease, max_halvings=max_halvings
        )

    return transformation(init, update, Covariant(P, whitened))
