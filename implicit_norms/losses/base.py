"""The `Loss` interface, and means of a loss over a batch."""

import abc
import math
from typing import Literal, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp

from implicit_norms.core.types import Params

TargetKind: TypeAlias = Literal["any", "signs", "classes"]


class Loss(abc.ABC):
    """The base class of losses of predictions f against targets y. Only `value` is required.

    A plain function such as `optax.huber_loss` serves wherever a `Loss` does. Subclass this to say
    more about it: the other methods and attributes let a sweep take more shortcuts, let
    `natural_gradient` use the loss, and let normalised descent continue after the gradient
    underflows.

    Attributes:
        targets: `any` leaves the targets as given; `signs` turns two label values into -1 and +1;
            `classes` turns class numbers into one-hot rows.
        quadratic: true only if the loss is exactly |f - y|² / 2.
        has_exponential_tail: true if the loss falls like exp(-margin), and `log_value` is accurate
            where `value` underflows.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> class Pinball(inorm.Loss):
    ...     def value(self, predictions, targets):
    ...         return jnp.maximum(0.75 * (targets - predictions), 0.25 * (predictions - targets))
    >>> problem = inorm.LinearProblem([[1.0], [2.0]], [4.0, -4.0], loss=Pinball())
    >>> float(problem.train_loss(problem.w0))
    2.0
    """

    targets: TargetKind = "any"
    quadratic: bool = False
    has_exponential_tail: bool = False

    @abc.abstractmethod
    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the loss of each example, shape (n,). Any further axes are summed."""

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns each example's derivative in its predictions, shaped like them."""
        return jax.grad(lambda f: jnp.sum(self.value(f, targets)))(predictions)

    def hessian_root(self, predictions: jax.Array, vectors: jax.Array) -> jax.Array:
        """Returns L'v for each example, where L L' is the Hessian in the predictions.

        Both arguments have shape (n, outputs). There are no targets, so a loss whose curvature
        depends on them gives its mean curvature, the Fisher information.
        """
        if self.quadratic:
            return vectors
        raise ValueError(
            "A Fisher matrix needs the loss's curvature: pass a Loss with a "
            "hessian_root method, or name the `squared`, `logistic` or `softmax` loss."
        )

    def log_value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the logarithm of `value`, shape (n,)."""
        return jnp.log(self.value(predictions, targets))

    @property
    def signed_labels(self) -> bool:
        return self.targets == "signs"


@runtime_checkable
class Objective(Protocol):
    """The `value_fn` that `train` and `sweep` pass to an optimizer."""

    has_exponential_tail: bool

    def __call__(self, params: Params) -> jax.Array: ...

    def log_value(self, params: Params) -> jax.Array:
        """The objective's logarithm. With an exponential tail it stays finite and accurate."""


def _weighted(values: jax.Array, weight: jax.Array | None) -> jax.Array:
    if weight is None:
        return values
    weight = weight.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    # An example without weight counts for nothing, even if its loss is infinite.
    return weight * jnp.where((weight > 0) | jnp.isfinite(values), values, 0)


def mean_value(loss: Loss, f: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    """The mean over examples. `weight` has mean 1 over the whole training set."""
    return jnp.sum(_weighted(loss.value(f, y), weight)) / len(y)


def mean_gradient(loss: Loss, f: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    return (_weighted(loss.gradient(f, y), weight) / len(y)).astype(f.dtype)


def log_mean_value(loss: Loss, f: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    terms = loss.log_value(f, y)
    if weight is None:
        return jax.nn.logsumexp(terms) - math.log(len(y))
    # The weights stay outside the logarithm, which has no derivative at a weight of zero.
    weight = weight.astype(terms.dtype).reshape(-1, *[1] * (terms.ndim - 1))
    largest = jax.lax.stop_gradient(jnp.max(terms, where=weight > 0, initial=-jnp.inf))
    largest = jnp.where(jnp.isfinite(largest), largest, 0)
    ceiling = 0.5 * math.log(jnp.finfo(terms.dtype).max)  # only a weightless example can reach it
    total = jnp.sum(weight * jnp.exp(jnp.minimum(terms - largest, ceiling)))
    return largest + jnp.log(total / len(y))
