"""The built-in losses, and `LOSSES`, the one list of their names for problems and configs.

Each writes its gradient out, in a form that keeps its direction at very large margins. There the
loss is near zero, and the implicit bias is decided by terms that the usual formulas round away. The
margin of an example is y f, for a label y of -1 or +1.
"""

import math

import jax
import jax.numpy as jnp

from implicit_norms.losses.base import Loss


class Squared(Loss):
    """(f - y)² / 2."""

    quadratic = True

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return (predictions - targets) ** 2 / 2

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return predictions - targets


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
        """In the tail this is minus the margin, long after the loss itself has underflowed."""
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
        """For the Hessian diag(p) - p p', which is the covariance of a one-hot draw from p."""
        log_p = jax.nn.log_softmax(predictions)
        mean = jnp.sum(jnp.exp(log_p) * vectors, axis=1, keepdims=True)
        return jnp.exp(log_p / 2) * (vectors - mean)

    def log_value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        """Once the true class leads by far, the loss is the sum of the others' exp(-gap)."""
        top, gaps = _gaps(predictions)
        tail = jax.nn.logsumexp(-gaps, axis=1, where=~top)
        in_tail = (tail < -TAIL_MARGIN) & jnp.all(top | (targets == 0), axis=1)
        near = jnp.log(self.value(jnp.where(in_tail[:, None], 0, predictions), targets))
        return jnp.where(in_tail, tail, near)


LOSSES: dict[str, Loss] = {
    "squared": Squared(),
    "logistic": Logistic(),
    "exponential": Exponential(),
    "squared_hinge": SquaredHinge(),
    "softmax": Softmax(),
}
