"""Gradient descent with a fixed preconditioner."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import working_dtype
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.types import (
    OptState,
    Params,
    ScalarLike,
    ScalarOrSchedule,
    Updates,
)
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.preconditioners import (
    PreconditionerLike,
    Scalar,
    as_preconditioner,
)
from implicit_norms.linalg.leaves import in_common_type, inner, scaled
from implicit_norms.tracing.marks import owned_call
from implicit_norms.transforms.base import (
    Covariant,
    ExtraArgument,
    Step,
    Transformation,
    check_rate,
    is_placeholder,
    log_objective,
    rate_at,
    transformation,
)


def scale_by_preconditioner(preconditioner: PreconditionerLike) -> Transformation:
    """Multiplies the gradient by P, with no change of sign, as one link of an `optax.chain`.

    The gradient has d entries, or is a (d, k) matrix.

    Returns:
        An Optax transformation that maps g to P g, shaped like g.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> scale = inorm.scale_by_preconditioner([2.0, 3.0])
    >>> scale.update(jnp.ones(2), scale.init(jnp.zeros(2)))[0].tolist()
    [2.0, 3.0]
    """
    P = as_preconditioner(preconditioner)

    def init(params: Params) -> optax.EmptyState:
        require_same_size(P, params)
        return optax.EmptyState()

    def update(updates: Updates, state: OptState, params: Params, **extra: ExtraArgument) -> Step:
        if isinstance(P, Scalar):
            return P.apply(updates), state
        # A sweep can then run any linear chain around it in P's own basis.
        return owned_call("preconditioned_vector", P, P.apply, updates), state

    return transformation(init, update)


def require_same_size(P: Norm, params: Params) -> None:
    if P.columns.size is not None and not is_placeholder(params):
        P.columns.select(params, "The preconditioner")


def pgd(
    learning_rate: ScalarOrSchedule,
    preconditioner: PreconditionerLike = None,
    *,
    momentum: ScalarLike | None = None,
    nesterov: bool = False,
) -> Transformation:
    """Preconditioned gradient descent (PGD), w <- w - η P g. Without P it is `optax.sgd`.

    On an underdetermined squared loss it ends at the interpolant nearest w0 in the P⁻¹ norm.

    Args:
        learning_rate: η, a scalar (which may be traced) or a schedule.
        preconditioner: P, over all d parameters, or over the rows of a (d, k) matrix.
        momentum, nesterov: as in `optax.sgd`.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Vaswani et al. (2020), Section 2.1 and Lemma 8.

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
        linear=not callable(learning_rate),
    )
    return transformation(steps.init, steps.update, description)


class NormalizedState(NamedTuple):
    step: jax.Array


def usable_gradient(
    gradient: Updates, params: Params, extra: dict[str, ExtraArgument]
) -> tuple[Updates, jax.Array]:
    """g and c such that the gradient is exp(c) g. Once it underflows, g is that of the log loss."""
    gradient, log_loss = in_common_type(gradient), log_objective(extra, params)
    if log_loss is None:
        return gradient, jnp.zeros((), working_dtype(gradient))
    squares = inner(gradient, gradient)
    underflowing = squares < jnp.finfo(squares.dtype).tiny
    log_value, rescued = jax.value_and_grad(log_loss)(params)
    usable = optax.tree.where(underflowing, cast_like(rescued, gradient), gradient)
    return usable, jnp.where(underflowing, log_value, 0).astype(squares.dtype)


def normalized_pgd(
    learning_rate: ScalarOrSchedule, preconditioner: PreconditionerLike = None
) -> Transformation:
    """Normalised descent, w <- w - η P g / sqrt(g'Pg): each step has length η in the P⁻¹ norm.

    On the logistic or exponential loss it keeps moving as the gradient vanishes, and so nears the
    maximum margin far sooner than PGD. `train` and `sweep` take its direction from the logarithm of
    the loss once the gradient underflows; in your own loop, pass the gradient of that logarithm.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Nacson et al. (2018), Convergence of Gradient Descent on Separable Data.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer = inorm.normalized_pgd(5.0)
    >>> tiny = jnp.array([3e-30, 4e-30])
    >>> optimizer.update(tiny, optimizer.init(tiny))[0].round(4).tolist()
    [-3.0, -4.0]
    """
    check_rate(learning_rate)
    P = as_preconditioner(preconditioner)

    def init(params: Params) -> NormalizedState:
        require_same_size(P, params)
        return NormalizedState(jnp.zeros((), jnp.int32))

    def update(
        updates: Updates, state: NormalizedState, params: Params, **extra: ExtraArgument
    ) -> Step:
        direction = P.steepest_direction(usable_gradient(updates, params, extra)[0])
        rate = rate_at(learning_rate, state.step, working_dtype(direction))
        return scaled(-rate, direction), NormalizedState(optax.safe_increment(state.step))

    return transformation(init, update, Covariant(P, lambda _: normalized_pgd(learning_rate)))
