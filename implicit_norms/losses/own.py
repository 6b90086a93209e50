"""A user's own loss, as a function or a `Loss`, in a form that passes through jit."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.pytrees import Node
from implicit_norms.losses.base import Loss
from implicit_norms.tracing.functions import Live, UserFunction

LossFunction: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]
LossLike: TypeAlias = str | Loss | LossFunction
# The shapes of predictions and targets.
_Batch: TypeAlias = tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]


def _per_example(function: LossFunction, weighted: bool, f: jax.Array, y: jax.Array) -> jax.Array:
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
    """`given`'s methods, as functions that a sweep can detach from their closures."""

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
