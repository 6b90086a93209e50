"""Losses of the margin y f, for labels y of -1 and +1."""

import math

import jax
import jax.numpy as jnp

from implicit_norms.losses.base import Loss

# Beyond this margin log(1 + exp(-margin)) is exp(-margin), even in float64.
TAIL_MARGIN = 40


class Logistic(Loss):
    """log(1 + exp(-y f))."""

    targets = "signs"
    has_exponential_tail = True

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.nn.softplus(-targets * predictions)

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return -targets * jax.nn.sigmoid(-targets * predictions)

    def hessian_root(self, predictions: jax.Array, vectors: jax.Array) -> jax.Array:
        log_variance = jax.nn.log_sigmoid(predictions) + jax.nn.log_sigmoid(-predictions)
        return jnp.exp(log_variance / 2) * vectors

    def log_value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        margins = targets * predictions
        in_tail = margins > TAIL_MARGIN
        near = jnp.log(jax.nn.softplus(-jnp.where(in_tail, 0, margins)))
        return jnp.where(in_tail, -margins, near)


class Exponential(Loss):
    """exp(-y f)."""

    targets = "signs"
    has_exponential_tail = True

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.exp(-targets * predictions)

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        # Past a loss of e^35 (in float32) the direction stays exact but the length stops growing,
        # so that adaptive optimizers can square it.
        exponents = -targets * predictions
        ceiling = 0.4 * math.log(jnp.finfo(predictions.dtype).max)
        return -targets * jnp.exp(exponents - jnp.maximum(jnp.max(exponents) - ceiling, 0))

    def log_value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return -targets * predictions


class SquaredHinge(Loss):
    """max(0, 1 - y f)²."""

    targets = "signs"

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.nn.relu(1 - targets * predictions) ** 2

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return -2 * targets * jax.nn.relu(1 - targets * predictions)
