"""Descent in a fixed norm. The methods differ in how long a step is.

| Method | Step |
|---|---|
| `pgd` | η P g, which shrinks with the gradient |
| `normalized_pgd` | of length η in P's norm |
| `steepest_descent` | of length η in any norm |
| `armijo_pgd` | P g times a size that is halved until the loss falls enough |

On separable data the gradient falls exponentially with the margin, and soon underflows. A step of
fixed length needs only its direction, which is also that of the gradient of the loss's logarithm.
`usable_gradient` changes over to that, so these methods keep moving.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from implicit_norms.core.arrays import epsilon, safe_divide, working_dtype
from implicit_norms.core.checks import as_limit, namespace, require
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.types import Params, PyTree, ScalarLike, ScalarOrSchedule
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.preconditioners import (
    NormLike,
    PreconditionerLike,
    Scalar,
    as_norm,
    as_preconditioner,
)
from implicit_norms.geometry.sets import Ball
from implicit_norms.linalg.leaves import direction_of, in_common_type, inner, largest_entry, scaled
from implicit_norms.tracing.marks import owned_call
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Covariant, Step, Transformation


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

    def update(updates: Params, state: PyTree, params: Params, **extra: Any) -> Step:
        if isinstance(P, Scalar):
            return P.apply(updates), state
        # A sweep can then run any linear chain around it in P's own basis.
        return owned_call("preconditioned_vector", P, P.apply, updates), state

    return base.transformation(init, update)


def require_same_size(P: Norm, params: Params) -> None:
    """Raise in `init`, and not in the first step, if the norm does not fit the parameters."""
    if P.columns.size is not None and not base.is_placeholder(params):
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
    base.check_rate(learning_rate)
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
    return base.transformation(steps.init, steps.update, description)


class NormalizedState(NamedTuple):
    step: jax.Array


def usable_gradient(
    gradient: Params, params: Params, extra: dict[str, Any]
) -> tuple[Params, jax.Array]:
    """g and c such that the gradient is exp(c) g. Once it underflows, g is that of the log loss.

    That needs a `value_fn` that offers the logarithm, as `train`'s does. Otherwise c is 0.
    """
    gradient, log_loss = in_common_type(gradient), base.log_objective(extra, params)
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
    base.check_rate(learning_rate)
    P = as_preconditioner(preconditioner)

    def init(params: Params) -> NormalizedState:
        require_same_size(P, params)
        return NormalizedState(jnp.zeros((), jnp.int32))

    def update(updates: Params, state: NormalizedState, params: Params, **extra: Any) -> Step:
        direction = P.steepest_direction(usable_gradient(updates, params, extra)[0])
        rate = base.rate_at(learning_rate, state.step, working_dtype(direction))
        return scaled(-rate, direction), NormalizedState(optax.safe_increment(state.step))

    return base.transformation(init, update, Covariant(P, lambda _: normalized_pgd(learning_rate)))


class SteepestState(NamedTuple):
    """With momentum, the sum of past gradients is exp(`log_length`) times the unit `trace`."""

    step: jax.Array
    trace: Params | None
    log_length: jax.Array | None


def steepest_descent(
    learning_rate: ScalarOrSchedule, norm: NormLike, *, momentum: ScalarLike | None = None
) -> Transformation:
    """Takes steps of length η in a norm, each in the direction that lowers the loss fastest.

    The step is w <- w - η u, where u maximises <m, u> over |u| <= 1 and m is the gradient.

    It is sign descent for ℓ∞, coordinate descent for ℓ1, an exact Muon for the spectral norm, and
    `normalized_pgd` for a preconditioner. On the logistic or exponential loss, with a step such as
    c/sqrt(t), it tends to the maximum margin in its norm. `train` and `sweep` take the direction
    from the logarithm of the loss once the gradient underflows; in your own loop, pass that
    gradient.

    Args:
        learning_rate: η, a scalar or a schedule.
        norm: an `inorm.Norm`, or a preconditioner in any form.
        momentum: β, for m <- β m + g. The direction and the length of m are stored separately, so
            it never underflows.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Gunasekar et al. (2018), Characterizing Implicit Bias in Terms of Optimization
    Geometry.

    >>> import math, jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, g = inorm.steepest_descent(0.5, inorm.lp_norm(math.inf)), jnp.array([3.0, -4.0])
    >>> optimizer.update(g, optimizer.init(g))[0].tolist()
    [-0.5, 0.5]
    """
    base.check_rate(learning_rate)
    chosen = as_norm(norm)
    if momentum is not None:
        decay = namespace(momentum).asarray(momentum)
        require((decay >= 0) & (decay < 1), "momentum must be at least 0 and less than 1.")
    elif isinstance(chosen, Preconditioner):
        return normalized_pgd(learning_rate, chosen)

    def init(params: Params) -> SteepestState:
        require_same_size(chosen, params)
        step = jnp.zeros((), jnp.int32)
        if momentum is None:
            return SteepestState(step, None, None)
        nothing = jnp.full((), -jnp.inf, working_dtype(params))
        return SteepestState(step, optax.tree.zeros_like(params), nothing)

    def update(updates: Params, state: SteepestState, params: Params, **extra: Any) -> Step:
        gradient, log_factor = usable_gradient(updates, params, extra)
        trace, log_length = state.trace, state.log_length
        if momentum is not None and log_length is not None:
            trace, log_length = _accumulate(trace, log_length, momentum, gradient, log_factor)
            gradient = trace
        rate = base.rate_at(learning_rate, state.step, working_dtype(gradient))
        step = scaled(-rate, chosen.steepest_direction(gradient))
        return step, SteepestState(optax.safe_increment(state.step), trace, log_length)

    def whitened(_: object) -> Transformation:
        return steepest_descent(learning_rate, None, momentum=momentum)

    description = Covariant(chosen, whitened) if isinstance(chosen, Preconditioner) else None
    return base.transformation(init, update, description)


def _unit_and_log_length(tree: Params) -> tuple[Params, jax.Array]:
    """The length counts as a constant: the unit carries all derivatives."""
    unit = direction_of(tree)
    return unit, jnp.log(inner(*jax.lax.stop_gradient((unit, tree))))


def _accumulate(
    trace: Params,
    log_length: jax.Array,
    momentum: ScalarLike,
    gradient: Params,
    log_factor: jax.Array,
) -> tuple[Params, jax.Array]:
    """β exp(log_length) trace + exp(log_factor) gradient, as a unit and a log length."""
    unit, log_size = _unit_and_log_length(gradient)
    decay, log_size = jnp.asarray(momentum, log_size.dtype), log_size + log_factor
    fixed = jax.lax.stop_gradient(decay)
    log_past = log_length + jnp.log(fixed)
    # Both terms are taken relative to the larger, as in logsumexp.
    top = jax.lax.stop_gradient(jnp.maximum(log_past, log_size))
    top = jnp.where(jnp.isneginf(top), 0, top)
    past, present = jnp.exp(log_past - top) * safe_divide(decay, fixed), jnp.exp(log_size - top)
    total = jax.tree.map(lambda old, new: past * old + present * new, in_common_type(trace), unit)
    unit, log_total = _unit_and_log_length(total)
    return unit, top + log_total


class ArmijoState(NamedTuple):
    """`step_size` is the last one tried, and 0 before the first search."""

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
    base.check_rate(max_learning_rate, "max_learning_rate")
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

    def update(updates: Params, state: ArmijoState, params: Params, **extra: Any) -> Step:
        base.require_params(params, "armijo_pgd")
        loss = base.objective(extra, "armijo_pgd", params)
        log_loss = base.log_objective(extra, params)
        gradient = in_common_type(updates)
        direction = P.apply(gradient)
        value = extra["value"] if "value" in extra else loss(params)
        # g'Pg may overflow or underflow where η g'Pg does not, so it is kept in two factors.
        scale = largest_entry(gradient)
        unit = jax.tree.map(lambda leaf: safe_divide(leaf, scale), gradient)
        slope = sufficient_decrease * inner(unit, direction)
        bound = base.rate_at(max_learning_rate, state.step, scale.dtype)
        first = jnp.where(state.step_size > 0, jnp.minimum(2 * state.step_size, bound), bound)

        def rate(halvings: jax.Array) -> jax.Array:
            return jnp.ldexp(jnp.ones_like(first), -halvings) * first

        def accepts(halvings: jax.Array) -> jax.Array:
            """Armijo's condition, with slack for rounding, so that a converged run passes."""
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

    return base.transformation(init, update, Covariant(P, whitened))
