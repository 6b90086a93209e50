"""The squared loss."""

import jax

from implicit_norms.losses.base import Loss


class Squared(Loss):
    """(f - y)² / 2."""

    quadratic = True

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return (predictions - targets) ** 2 / 2

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return predictions - targets
