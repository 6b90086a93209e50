"""Normalised steepest descent in any norm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import safe_divide, working_dtype
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.types import Params, ScalarLike, ScalarOrSchedule, Updates
from implicit_norms.geometry.preconditioners import NormLike, as_norm
from implicit_norms.geometry.quadratic import Preconditioner
from implicit_norms.linalg.leaves import direction_of, in_common_type, inner, scaled
from implicit_norms.transforms.base import (
    Covariant,
    ExtraArgument,
    Step,
    Transformation,
    check_rate,
    rate_at,
    transformation,
)
from implicit_norms.transforms.preconditioned import (
    normalized_pgd,
    require_same_size,
    usable_gradient,
)


class SteepestState(NamedTuple):
    """With momentum, the sum of past gradients is exp(`log_length`) times the unit `trace`."""

    step: jax.Array
    trace: Updates | None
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
    check_rate(learning_rate)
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

    def update(
        updates: Updates, state: SteepestState, params: Params, **extra: ExtraArgument
    ) -> Step:
        gradient, log_factor = usable_gradient(updates, params, extra)
        trace, log_length = state.trace, state.log_length
        if momentum is not None and log_length is not None:
            trace, log_length = _accumulate(trace, log_length, momentum, gradient, log_factor)
            gradient = trace
        rate = rate_at(learning_rate, state.step, working_dtype(gradient))
        step = scaled(-rate, chosen.steepest_direction(gradient))
        return step, SteepestState(optax.safe_increment(state.step), trace, log_length)

    def whitened(_: object) -> Transformation:
        return steepest_descent(learning_rate, None, momentum=momentum)

    description = Covariant(chosen, whitened) if isinstance(chosen, Preconditioner) else None
    return transformation(init, update, description)


def _unit_and_log_length(tree: Updates) -> tuple[Updates, jax.Array]:
    """The length counts as a constant: the unit carries all derivatives."""
    unit = direction_of(tree)
    return unit, jnp.log(inner(*jax.lax.stop_gradient((unit, tree))))


def _accumulate(
    trace: Updates,
    log_length: jax.Array,
    momentum: ScalarLike,
    gradient: Updates,
    log_factor: jax.Array,
) -> tuple[Updates, jax.Array]:
    """β exp(log_length) trace + exp(log_factor) gradient, as a unit and a log length."""
    unit, log_size = _unit_and_log_length(gradient)
    decay, log_size = jnp.asarray(momentum, log_size.dtype), log_size + log_factor
    fixed = jax.lax.stop_gradient(decay)
    log_past = log_length + jnp.log(fixed)
    top = jax.lax.stop_gradient(jnp.maximum(log_past, log_size))
    top = jnp.where(jnp.isneginf(top), 0, top)
    past, present = jnp.exp(log_past - top) * safe_divide(decay, fixed), jnp.exp(log_size - top)
    total = jax.tree.map(lambda old, new: past * old + present * new, in_common_type(trace), unit)
    unit, log_total = _unit_and_log_length(total)
    return unit, top + log_total
