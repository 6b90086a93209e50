"""Products with a model's Jacobian and Fisher matrix, in bounded memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from implicit_norms.core.flatten import ravel
from implicit_norms.core.memory import choose_batch_size
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Inputs
from implicit_norms.losses.base import Loss
from implicit_norms.losses.named import LOSSES
from implicit_norms.models.detached import ExampleWise
from implicit_norms.models.network import Leaves, Model, count_entries, count_examples, map_blocks
from implicit_norms.tracing.functions import Staged

OutputFn = Callable[[Leaves, Inputs], jax.Array]
# The built-in losses that have a Fisher matrix.
HESSIAN_ROOTS = tuple(
    name
    for name, loss in LOSSES.items()
    if loss.quadratic or type(loss).hessian_root is not Loss.hessian_root
)


def _as_batch(example: Inputs) -> Inputs:
    return jax.tree.map(lambda leaf: leaf[None], example)


def dense_jacobian(outputs: OutputFn, leaves: Leaves, x: Inputs, size: int) -> jax.Array:
    """Returns the (examples * outputs, parameters) Jacobian, `size` examples at a time."""

    def gradients(example: Inputs) -> jax.Array:
        blocks = jax.jacrev(outputs)(leaves, _as_batch(example))
        return jnp.concatenate([block.reshape(block.shape[1], -1) for block in blocks], axis=1)

    return map_blocks(jax.vmap(gradients), x, size).reshape(-1, count_entries(leaves))


def _activations(model: ExampleWise, x: Inputs) -> int:
    """The scalars that differentiating one more example keeps alive."""

    def kept(count: int) -> int:
        def pullback(x: Inputs) -> Leaves:
            batch = jax.tree.map(lambda a: jnp.repeat(a[:1], count, axis=0), x)
            return jax.tree.leaves(jax.vjp(lambda leaves: model(leaves, batch), model.leaves)[1])

        return count_entries(jax.eval_shape(pullback, x))

    return max(1, kept(3) - kept(2))


class Jacobian(Node):
    """The Jacobian J of a model's outputs on x, in the trainable leaves, which it never stores.

    With a loss, it is that of L'f, where L L' is the loss's Hessian in the outputs f and is held
    constant. The Fisher matrix is then J'J / n. It is a snapshot of the model as it is now.

    Attributes:
        shape: (examples * outputs, parameters), in the order of `ntk.empirical_features`.
        width: how many vectors `times` and `transposed` have room for under vmap.
    """

    _static = ("shape", "width", "_batch")

    def __init__(
        self,
        model: Model,
        x: Inputs,
        batch_size: int | None,
        loss: str | Loss = "squared",
        width: int = 1,
    ) -> None:
        self.model, self._x = ExampleWise(model, x), x
        examples, outputs = count_examples(x), self.model.count_outputs(x)
        self.shape, itemsize = (
            (examples * outputs, count_entries(model.leaves)),
            self.dtype.itemsize,
        )
        self.width = choose_batch_size(None, min(width, self.shape[0]), self.shape[1] * itemsize)
        example_bytes = self.width * _activations(self.model, x) * itemsize
        self._batch = choose_batch_size(batch_size, examples, example_bytes)
        root = (LOSSES[loss] if isinstance(loss, str) else loss).hessian_root
        self._root = Staged(
            lambda f: root(jax.lax.stop_gradient(f)[None], f[None])[0],
            jax.ShapeDtypeStruct((outputs,), self.dtype),
        )

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.result_type(*self.model.leaves)

    def _outputs(self, leaves: Leaves, x: Inputs) -> jax.Array:
        return jax.vmap(self._root)(self.model(leaves, x).astype(self.dtype))

    def _pull(self, x: Inputs, cotangent: jax.Array) -> Leaves:
        return jax.vjp(lambda leaves: self._outputs(leaves, x), self.model.leaves)[1](cotangent)[0]

    def times(self, vector: jax.Array) -> jax.Array:
        """J v, for a flat v."""
        leaves = self.model.leaves
        parts = ravel(leaves)[1](vector)
        tangent = [part.astype(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]

        def push(x: Inputs) -> jax.Array:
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

            def add(total: Leaves, block: tuple[Inputs, jax.Array]) -> tuple[Leaves, None]:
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
