"""Gradient descent with a fixed preconditioner."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import safe_divide, safe_power
from implicit_norms.core.flatten import ravel
from implicit_norms.geometry.preconditioners import Preconditioner, as_preconditioner
from implicit_norms.transforms.base import (
    Covariant,
    HeavyBall,
    Transformation,
    check_rate,
    rate_at,
    transformation,
)


def scale_by_preconditioner(preconditioner: Any) -> Transformation:
    """g -> P g, with no change of sign, for a gradient of d entries or a (d, k) matrix.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> scale = inorm.scale_by_preconditioner([2.0, 3.0])
    >>> scale.update(jnp.ones(2), scale.init(jnp.zeros(2)))[0].tolist()
    [2.0, 3.0]
    """
    P = as_preconditioner(preconditioner)

    def init(params: Any) -> optax.EmptyState:
        require_same_size(P, params)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any, **extra: Any) -> Any:
        return P.apply(updates), state

    return transformation(init, update)


def require_same_size(P: Preconditioner, params: Any) -> None:
    if P.size is not None:
        P.columns.matrix(params, "The preconditioner")


def pgd(
    learning_rate: Any, preconditioner: Any = None, *, momentum: Any = None, nesterov: bool = False
) -> Transformation:
    """Preconditioned gradient descent, w <- w - η P g. Without P it is `optax.sgd`.

    On an underdetermined squared loss it ends at the interpolant nearest w0 in the P⁻¹ norm.

    Args:
        learning_rate: η, a scalar (which may be traced) or a schedule.
        preconditioner: P, over all d parameters, or over the rows of a (d, k) matrix.
        momentum, nesterov: as in `optax.sgd`.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer = inorm.pgd(0.5, [2.0, 4.0])
    >>> optimizer.update(jnp.ones(2), optimizer.init(jnp.zeros(2)))[0].tolist()
    [-1.0, -2.0]
    """
    check_rate(learning_rate)
    if nesterov and momentum is None:
        raise ValueError("nesterov=True needs a momentum, such as momentum=0.9.")
    P = as_preconditioner(preconditioner)
    steps = optax.chain(
        optax.identity() if preconditioner is None else scale_by_preconditioner(P),
        optax.sgd(learning_rate, momentum, nesterov),
    )
    description = Covariant(
        P,
        lambda _: pgd(learning_rate, momentum=momentum, nesterov=nesterov),
        linear=None if callable(learning_rate) else HeavyBall(learning_rate, momentum, nesterov),
    )
    return transformation(steps.init, steps.update, description)


class NormalizedState(NamedTuple):
    step: jax.Array


def normalized_pgd(learning_rate: Any, preconditioner: Any = None) -> Transformation:
    """Normalised descent, w <- w - η P g / sqrt(g'Pg): each step has length η in the P⁻¹ norm.

    On an exponential tail it keeps moving as the gradient vanishes, and so nears the maximum
    margin far sooner than PGD. `train` and `sweep` take its direction from the logarithm of the
    loss once the gradient underflows; in your own loop, pass the gradient of that logarithm.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer = inorm.normalized_pgd(5.0)
    >>> tiny = jnp.array([3e-30, 4e-30])
    >>> optimizer.update(tiny, optimizer.init(tiny))[0].round(4).tolist()
    [-3.0, -4.0]
    """
    check_rate(learning_rate)
    P = as_preconditioner(preconditioner)

    def init(params: Any) -> NormalizedState:
        require_same_size(P, params)
        return NormalizedState(jnp.zeros((), jnp.int32))

    def update(updates: Any, state: NormalizedState, params: Any, **extra: Any) -> Any:
        gradient, restore = ravel(updates)
        log_loss = getattr(extra.get("value_fn"), "logarithm", None)
        if log_loss is not None and params is not None:
            underflowing = jnp.max(jnp.abs(gradient)) < jnp.finfo(gradient.dtype).tiny ** 0.5
            gradient = jnp.where(underflowing, ravel(jax.grad(log_loss)(params))[0], gradient)
        gradient = safe_divide(gradient, jax.lax.stop_gradient(jnp.max(jnp.abs(gradient))))
        direction = ravel(P.apply(restore(gradient)))[0]
        rate = rate_at(learning_rate, state.step, gradient.dtype)
        step = -rate * safe_power(jnp.sum(gradient * direction), -0.5) * direction
        return restore(step), NormalizedState(optax.safe_increment(state.step))

    return transformation(init, update, Covariant(P, lambda _: normalized_pgd(learning_rate)))
