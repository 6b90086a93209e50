"""Training an intercept beside the weights, out of the optimizer's sight."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.types import OptState
from implicit_norms.losses.base import Objective
from implicit_norms.transforms.base import (
    ExtraArgument,
    Optimizer,
    Step,
    Transformation,
    as_transformation,
)


class _OfWeights:
    """An objective with its intercept held fixed."""

    def __init__(self, objective: Objective, join: Callable[[jax.Array], jax.Array]) -> None:
        self._objective, self._join = objective, join
        self.has_exponential_tail = objective.has_exponential_tail

    def __call__(self, weights: jax.Array) -> jax.Array:
        return self._objective(self._join(weights))

    def log_value(self, weights: jax.Array) -> jax.Array:
        return self._objective.log_value(self._join(weights))


def _joined(weights: jax.Array, intercept: jax.Array) -> jax.Array:
    return jnp.concatenate([weights, intercept])


def with_intercept(optimizer: Optimizer, for_intercept: Optimizer) -> Transformation:
    """For parameters whose last row is the intercept, which no norm, decay or span then touches."""
    inner, last = as_transformation(optimizer), as_transformation(for_intercept)

    def init(params: jax.Array) -> OptState:
        return inner.init(params[:-1]), last.init(params[-1:])

    def update(
        updates: jax.Array, state: OptState, params: jax.Array, **extra: ExtraArgument
    ) -> Step:
        objective = _OfWeights(extra["value_fn"], lambda weights: _joined(weights, params[-1:]))
        extra |= {"grad": extra["grad"][:-1], "value_fn": objective}
        step, first = inner.update(updates[:-1], state[0], params[:-1], **extra)
        shift, second = last.update(updates[-1:], state[1], params[-1:])
        return _joined(step, shift), (first, second)

    return optax.GradientTransformationExtraArgs(init, update)


def sign_search(first_step: float) -> optax.GradientTransformation:
    """Steps against the gradient's sign, which grow while it holds and halve when it turns.

    This is Rprop. It follows the best intercept on any scale, even as the loss tends to zero, where
    the product of two gradients by which Optax's own tells a turn would underflow.
    """

    def init(params: jax.Array) -> OptState:
        return jnp.full_like(params, first_step), jnp.zeros_like(params)

    def update(updates: jax.Array, state: OptState, params: jax.Array | None = None) -> Step:
        (size, before), sign = state, jnp.sign(updates)
        size *= jnp.where(sign * before > 0, 1.2, jnp.where(sign * before < 0, 0.5, 1))
        size = jnp.maximum(size, 1e-12 * first_step)
        return -sign * size, (size, jnp.where(sign * before < 0, 0, sign))

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
