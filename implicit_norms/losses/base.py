"""Losses of predictions f against targets y: means over examples, summed over outputs."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

_OfPredictions = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss, its gradient in the predictions and, for exponential tails, its logarithm."""

    value: _OfPredictions
    gradient: _OfPredictions
    logarithm: _OfPredictions | None = None
    signed_labels: bool = True


def _log_exponential(f: jax.Array, y: jax.Array) -> jax.Array:
    return logsumexp(-y * f) - math.log(len(y))


def _exponential_gradient(f: jax.Array, y: jax.Array) -> jax.Array:
    # Past a loss of e^35 (in float32) the direction stays exact but the length stops growing,
    # so that adaptive optimizers can square it.
    ceiling = 0.4 * math.log(jnp.finfo(f.dtype).max)
    return -y * jnp.exp(-y * f - jnp.maximum(jnp.max(-y * f) - ceiling, 0)) / len(y)


def _log_logistic(f: jax.Array, y: jax.Array) -> jax.Array:
    in_tail = y * f > 40  # where log(1 + x) is x, even in float64
    terms = jnp.log(jax.nn.softplus(-jnp.where(in_tail, 0, y * f)))
    return logsumexp(jnp.where(in_tail, -y * f, terms)) - math.log(len(y))


LOSSES = {
    "squared": Loss(
        lambda f, y: jnp.sum((f - y) ** 2) / (2 * len(y)),
        lambda f, y: (f - y) / len(y),
        signed_labels=False,
    ),
    "logistic": Loss(
        lambda f, y: jnp.sum(jax.nn.softplus(-y * f)) / len(y),
        lambda f, y: -y * jax.nn.sigmoid(-y * f) / len(y),
        _log_logistic,
    ),
    "exponential": Loss(
        lambda f, y: jnp.sum(jnp.exp(-y * f - math.log(len(y)))),
        _exponential_gradient,
        _log_exponential,
    ),
    "squared_hinge": Loss(
        lambda f, y: jnp.sum(jax.nn.relu(1 - y * f) ** 2) / len(y),
        lambda f, y: -2 * y * jax.nn.relu(1 - y * f) / len(y),
    ),
}
