"""The `Loss` interface, its means over a batch, and a user's own loss in that form.

A `Loss` sees only predictions and targets, and gives a value for each example. Weights and the mean
are applied here, so that no loss has to know of them.

A problem stores a built-in loss by its name. Any other becomes an `OwnLoss`, a pytree whose
functions a sweep can replace by snapshots: arrays that a loss closes over then move with the
problem, and may differ from seed to seed.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, Self, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Params
from implicit_norms.tracing.functions import Live, UserFunction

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
    """Values of shape (n, ...) times each example's weight, if there are weights."""
    if weight is None:
        return values
    weight = weight.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    # An example without weight counts for nothing, even if its loss is infinite.
    return weight * jnp.where((weight > 0) | jnp.isfinite(values), values, 0)


class TokenSoftmax(Node, Loss):
    """-log softmax(f)[y], for logits (n, ..., classes) and class numbers (n, ...).

    Its mean is over the labels that count, and not over examples. No one-hot row is ever stored.
    """

    _static = ("_ignored",)

    def __init__(self, ignore_label: int | None) -> None:
        self._ignored = -1 if ignore_label is None else ignore_label

    def counts(self, labels: jax.Array) -> jax.Array:
        return labels != self._ignored

    def _log_probabilities(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        # The logits of padding may be anything, such as the NaN of attention to nothing.
        return jax.nn.log_softmax(jnp.where(self.counts(labels)[..., None], logits, 0))

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        counts, logs = self.counts(targets), self._log_probabilities(predictions, targets)
        own = jnp.take_along_axis(logs, jnp.where(counts, targets, 0)[..., None], axis=-1)
        return jnp.where(counts, -own[..., 0], 0)

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        logs = self._log_probabilities(predictions, targets)
        slopes = jnp.exp(logs) - jax.nn.one_hot(targets, logs.shape[-1], dtype=logs.dtype)
        return jnp.where(self.counts(targets)[..., None], slopes, 0)


def _divisor(loss: Loss, y: jax.Array) -> int | jax.Array:
    return jnp.maximum(jnp.sum(loss.counts(y)), 1) if isinstance(loss, TokenSoftmax) else len(y)


def mean_of(loss: Loss, values: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    """The mean of the loss's `values`. `weight` has mean 1 over the whole training set."""
    return jnp.sum(_weighted(values, weight)) / _divisor(loss, y)


def mean_value(loss: Loss, f: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    return mean_of(loss, loss.value(f, y), y, weight)


def mean_gradient(loss: Loss, f: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    """The derivative of `mean_value` in the predictions f, shaped like them."""
    return (_weighted(loss.gradient(f, y), weight) / _divisor(loss, y)).astype(f.dtype)


def log_mean_value(loss: Loss, f: jax.Array, y: jax.Array, weight: jax.Array | None) -> jax.Array:
    """The logarithm of `mean_value`, which stays finite after that has underflowed."""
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


LossFunction: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]
LossLike: TypeAlias = str | Loss | LossFunction
# The shapes of predictions and targets.
_Batch: TypeAlias = tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]


def _per_example(function: LossFunction, weighted: bool, f: jax.Array, y: jax.Array) -> jax.Array:
    """A user's loss with a leading example axis, even if it returns the batch's mean."""
    values = function(f, y)
    if not hasattr(values, "shape") or not jnp.issubdtype(values.dtype, jnp.floating):
        shown = getattr(values, "dtype", type(values).__name__)
        raise TypeError(f"The loss must return one array of floats, not {shown}.")
    if values.ndim == 0:
        if weighted:  # the mean of a batch of one is that example's own loss
            return jax.vmap(lambda *one: function(*(x[None] for x in one)))(f, y)
        return jnp.broadcast_to(values, y.shape[:1])
    if len(values) != len(y) or values.size > max(f.size, y.size):
        raise ValueError(
            f"The loss returned shape {values.shape} for predictions {f.shape} and targets "
            f"{y.shape}. It must return a value for each example, or the batch's mean."
        )
    return values


class OwnLoss(Node, Loss):
    """`given`'s methods, as functions that a sweep can detach from their closures.

    It holds only the methods that `given` overrides, and takes the others from `Loss`.

    Args:
        weighted: whether the examples have weights. A function that returns a batch's mean must
            then be called on each example alone.
    """

    _static = ("targets", "quadratic", "has_exponential_tail")

    def __init__(self, given: Loss | LossFunction, weighted: bool) -> None:
        if isinstance(given, type) or not (isinstance(given, Loss) or callable(given)):
            hint = " Call it first, to make an instance." if isinstance(given, type) else ""
            raise TypeError(
                "loss must be a name, a function of (predictions, targets) or an inorm.Loss, not "
                f"{given!r}.{hint}"
            )
        described = given if isinstance(given, Loss) else Loss
        self.targets, self.quadratic = described.targets, described.quadratic
        self.has_exponential_tail = described.has_exponential_tail
        value = given.value if isinstance(given, Loss) else given
        self.given: Live | None = Live(given)
        self._methods: dict[str, UserFunction] = {
            "value": Live(functools.partial(_per_example, value, weighted))
        }
        for name in ("gradient", "log_value", "hessian_root"):
            if isinstance(given, Loss) and getattr(type(given), name) is not getattr(Loss, name):
                self._methods[name] = Live(getattr(given, name))

    def value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return self._methods["value"](predictions, targets)

    def gradient(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return self._methods.get("gradient", super().gradient)(predictions, targets)

    def log_value(self, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        return self._methods.get("log_value", super().log_value)(predictions, targets)

    def hessian_root(self, predictions: jax.Array, vectors: jax.Array) -> jax.Array:
        return self._methods.get("hessian_root", super().hessian_root)(predictions, vectors)

    def require_mean_of_examples(self, like: jax.ShapeDtypeStruct, targets: jax.Array) -> None:
        """Weights need each example's own loss, which only a plain mean over the batch reveals."""
        given = None if self.given is None else self.given.function
        if given is None or isinstance(given, Loss) or jax.eval_shape(given, like, targets).shape:
            return
        # Gradients show each example's share, which unequal shares could hide in the value.
        # These predictions serve as logits and as probabilities.
        probe = np.random.default_rng(0).uniform(0.1, 0.9, like.shape).astype(like.dtype)
        whole = jax.grad(lambda f: given(f, targets))(probe)
        apart = jax.grad(lambda f: jnp.mean(self.value(f, targets)))(probe)
        agree = jnp.abs(whole - apart) <= 1e-3 * jnp.max(jnp.abs(whole))
        require(
            jnp.all(agree) | jnp.any(jnp.isnan(whole)),
            "With sample_weight, the loss must return a value for each example, or their plain "
            "mean. This one returns a sum, or lets the examples interact, as a mean over unmasked "
            "labels does. Return one value for each example.",
        )

    def detached(self, batches: Sequence[_Batch]) -> Self:
        """The same loss, traced for batches of these shapes."""
        like = batches[0][0]
        one = jax.ShapeDtypeStruct((1, math.prod(like.shape[1:])), like.dtype)
        methods = {
            name: method.detached([(one, one)] if name == "hessian_root" else batches)
            for name, method in self._methods.items()
        }
        return self._replace(given=None, _methods=methods)
