"""Training an intercept beside the weights, out of the optimizer's sight."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.types import OptState, PyTree
from implicit_norms.losses.base import Objective
from implicit_norms.transforms import conventions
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


def _weights(params: PyTree) -> PyTree:
    """A pytree, since `optax.lookahead` carries two sets of parameters."""
    return jax.tree.map(lambda leaf: leaf[:-1], params)


def _for_weights(extra: dict[str, ExtraArgument], intercept: jax.Array) -> dict[str, ExtraArgument]:
    """The extra arguments of an update, with the intercept held fixed."""
    join = functools.partial(_joined, intercept=intercept)
    restricted = {
        "grad": _weights,
        "value_fn": lambda objective: _OfWeights(objective, join),
        "obj_fn": lambda objective: _OfWeights(objective, join),
        "grad_fn": lambda grad_fn: lambda weights, step: grad_fn(join(weights), step)[:-1],
    }
    return extra | {name: restricted[name](extra[name]) for name in restricted if name in extra}


def with_intercept(optimizer: Optimizer, for_intercept: Optimizer) -> Transformation:
    """For parameters whose last row is the intercept, which no norm, decay or span then touches."""
    inner, last = as_transformation(optimizer), as_transformation(for_intercept)

    def init(params: jax.Array) -> OptState:
        return inner.init(params[:-1]), last.init(params[-1:])

    def update(updates: jax.Array, state: OptState, params: PyTree, **extra: ExtraArgument) -> Step:
        intercept = conventions.training_point(params)[-1:]
        slope, own = updates[-1:], updates[:-1]
        if conventions.needs_each_example(state[0]):
            slope, own = updates[:, -1:].mean(0), updates[:, :-1]
        step, first = inner.update(
            own, state[0], _weights(params), **_for_weights(extra, intercept)
        )
        shift, second = last.update(slope, state[1], intercept)
        return jax.tree.map(lambda part: _joined(part, shift), step), (first, second)

    return optax.GradientTransformationExtraArgs(init, update)


def scored_with_intercept(state: OptState, params: PyTree) -> jax.Array:
    """The parameters to keep after `with_intercept`, such as a schedule-free average."""
    weights = conventions.evaluation_point(state[0], _weights(params))
    return _joined(weights, conventions.training_point(params)[-1:])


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
