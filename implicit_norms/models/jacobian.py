"""Products with a model's Jacobian and Fisher matrix, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms.core.flatten import ravel
from implicit_norms.core.memory import choose_batch_size
from implicit_norms.core.pytrees import Node
from implicit_norms.models.network import (
    Leaves,
    Model,
    count_entries,
    count_examples,
    count_outputs,
    map_blocks,
)

Outputs = Callable[[Leaves, Any], jax.Array]


def _as_batch(example: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], example)


def dense_jacobian(outputs: Outputs, leaves: Leaves, x: Any, size: int) -> jax.Array:
    """Returns the (examples * outputs, parameters) Jacobian, `size` examples at a time."""

    def gradients(example: Any) -> jax.Array:
        blocks = jax.jacrev(outputs)(leaves, _as_batch(example))
        return jnp.concatenate([block.reshape(block.shape[1], -1) for block in blocks], axis=1)

    return map_blocks(jax.vmap(gradients), x, size).reshape(-1, count_entries(leaves))


def _squared(f: jax.Array) -> jax.Array:
    return f


def _logistic(f: jax.Array) -> jax.Array:
    fixed = jax.lax.stop_gradient(f)
    return jnp.exp((jax.nn.log_sigmoid(fixed) + jax.nn.log_sigmoid(-fixed)) / 2) * f


def _softmax(f: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(jax.lax.stop_gradient(f))
    return jnp.exp(log_p / 2) * (f - jnp.sum(jnp.exp(log_p) * f, axis=1, keepdims=True))


# Each maps outputs f to L'f, where L L' is the loss's Hessian in f and is held constant. The
# Fisher matrix is then G'G / n, for the Jacobian G of L'f.
HESSIAN_ROOTS = {"squared": _squared, "logistic": _logistic, "softmax": _softmax}


def _activations(model: Model, x: Any) -> int:
    """The scalars that differentiating one more example keeps alive."""

    def kept(count: int) -> int:
        def pullback(x: Any) -> Any:
            batch = jax.tree.map(lambda a: jnp.repeat(a[:1], count, axis=0), x)
            return jax.tree.leaves(jax.vjp(lambda leaves: model(leaves, batch), model.leaves)[1])

        return count_entries(jax.eval_shape(pullback, x))

    return max(1, kept(3) - kept(2))


class Jacobian(Node):
    """The Jacobian J of a model's outputs on x, in the trainable leaves, which it never stores.

    Attributes:
        shape: (examples * outputs, parameters), in the order of `ntk.empirical_features`.
        width: how many vectors `times` and `transposed` have room for under vmap.
    """

    _static = ("shape", "width", "_loss", "_batch")

    def __init__(
        self, model: Model, x: Any, batch_size: int | None, loss: str = "squared", width: int = 1
    ) -> None:
        self.model, self._x, self._loss = model, x, loss
        examples, itemsize = count_examples(x), self.dtype.itemsize
        self.shape = (examples * count_outputs(model, model.leaves, x), count_entries(model.leaves))
        self.width = choose_batch_size(None, min(width, self.shape[0]), self.shape[1] * itemsize)
        example_bytes = self.width * _activations(model, x) * itemsize
        self._batch = choose_batch_size(batch_size, examples, example_bytes)

    @property
    def dtype(self) -> Any:
        return jnp.result_type(*self.model.leaves)

    def _outputs(self, leaves: Leaves, x: Any) -> jax.Array:
        return HESSIAN_ROOTS[self._loss](self.model(leaves, x)).astype(self.dtype)

    def _pull(self, x: Any, cotangent: jax.Array) -> Leaves:
        return jax.vjp(lambda leaves: self._outputs(leaves, x), self.model.leaves)[1](cotangent)[0]

    def times(self, vector: jax.Array) -> jax.Array:
        """J v, for a flat v."""
        leaves = self.model.leaves
        parts = ravel(leaves)[1](vector)
        tangent = [part.astype(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]

        def push(x: Any) -> jax.Array:
            return jax.jvp(lambda leaves: self._outputs(leaves, x), (leaves,), (tangent,))[1]

        return map_blocks(push, self._x, self._batch).ravel()

    def transposed(self, vector: jax.Array) -> jax.Array:
        """J'u, for a flat u."""
        examples, size = count_examples(self._x), self._batch
        pairs = (self._x, vector.astype(self.dtype).reshape(examples, -1))
        # The first block takes the remainder, so that the others are of one size.
        first = examples % size or size
        total = self._pull(*jax.tree.map(lambda a: a[:first], pairs))
        if first < examples:
            blocks = jax.tree.map(lambda a: a[first:].reshape(-1, size, *a.shape[1:]), pairs)

            def add(total: Leaves, block: Any) -> tuple[Leaves, None]:
                return jax.tree.map(jnp.add, total, self._pull(*block)), None

            total, _ = jax.lax.scan(add, total, blocks)
        return ravel(total)[0]

    def row(self, index: jax.Array) -> jax.Array:
        """One row of J, at the cost of one example."""
        outputs = self.shape[0] // count_examples(self._x)
        example = jax.tree.map(lambda a: a[index // outputs], self._x)
        cotangent = jax.nn.one_hot(index % outputs, outputs, dtype=self.dtype)
        return ravel(self._pull(_as_batch(example), cotangent[None]))[0]

    def dense(self) -> jax.Array:
        """J itself."""
        examples = count_examples(self._x)
        example_bytes = self.shape[0] // examples * self.shape[1] * self.dtype.itemsize
        size = choose_batch_size(None, self._batch, example_bytes)
        return dense_jacobian(self._outputs, self.model.leaves, self._x, size)
