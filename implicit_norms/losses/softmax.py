"""Softmax cross-entropy, in a form that does not cancel at large margins."""

import jax
import jax.numpy as jnp

from implicit_norms.losses.base import Loss
from implicit_norms.losses.margin import TAIL_MARGIN


def _gaps(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A mask of each row's largest logit, and how far every logit lies below that one."""
    top = jnp.arange(logits.shape[1])[None, :] == jnp.argmax(logits, axis=1, keepdims=True)
    largest = jnp.sum(jnp.where(top, logits, 0), axis=1, keepdims=True)
    return top, jnp.where(top, 0, largest - logits)


class Softmax(Loss):
    """-Σ y log softmax(f), for rows y of probabilities.

    The usual softmax(f) - y rounds to zero in the true class from a margin of 17 in float32. Here
    the top class's terms come from those of the other classes, which stay accurate.
    """

    targets = "classes"
    has_exponential_tail = True

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        top, gaps = _gaps(predictions)
        others = jnp.sum(jnp.where(top, 0, jnp.exp(-gaps)), axis=1, keepdims=True)
        return jnp.sum(jnp.where(targets > 0, targets * (gaps + jnp.log1p(others)), 0), axis=1)

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        top, _ = _gaps(predictions)
        mass = jnp.sum(targets, axis=1, keepdims=True)
        others = jnp.where(top, 0, mass * jax.nn.softmax(predictions) - targets)
        return jnp.where(top, -jnp.sum(others, axis=1, keepdims=True), others)

    def hessian_root(self, predictions: jax.Array, vectors: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(predictions)
        mean = jnp.sum(jnp.exp(log_p) * vectors, axis=1, keepdims=True)
        return jnp.exp(log_p / 2) * (vectors - mean)

    def log_value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        top, gaps = _gaps(predictions)
        tail = jax.nn.logsumexp(-gaps, axis=1, where=~top)
        in_tail = (tail < -TAIL_MARGIN) & jnp.all(top | (targets == 0), axis=1)
        near = jnp.log(self.value(jnp.where(in_tail[:, None], 0, predictions), targets))
        return jnp.where(in_tail, tail, near)
