"""Snapshots of a model, and products with its Jacobian in bounded memory.

JAX knows a function by its identity. One that reads a variable which later changes would be served
stale from a cache, and a fresh closure would compile again. A `DetachedModel` holds the traced
computation instead, with whatever it closed over as leaves. So the jitted functions that take it
are shared by all models that compute the same.

The Jacobian J has a row for each output of each example, and a column for each parameter, which is
often too much to store. `Jacobian` gives J v and J'u by forward and reverse mode, over a block of
examples at a time. That needs examples that do not interact, which `ExampleWise` tests.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.checks import require
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import ravel
from implicit_norms.core.memory import choose_batch_size
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Inputs, Key, PyTree
from implicit_norms.losses.base import Loss
from implicit_norms.losses.named import LOSSES
from implicit_norms.models.network import Leaves, Model, count_entries, count_examples, map_blocks
from implicit_norms.tracing.functions import Detached, Staged

# So many examples are run together and apart, to see whether they interact.
_PROBE_EXAMPLES = 8


def batch_shaped(x: Inputs, examples: int) -> Inputs:
    """The shapes and types of a batch of this many examples like x."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((examples, *a.shape[1:]), a.dtype), x)


class DetachedModel(Node):
    """A model traced on one example, on a small batch, and on batches shaped like `inputs`.

    It has `Model`'s methods for outputs. Batches of other sizes go one example at a time.

    Args:
        leaves, state, x: give the shapes and types of the trainable leaves, the model's state and
            the examples.
        inputs, training_inputs: further batches to trace, in evaluation and in training mode.
    """

    _static = ("_probe_size", "_types", "_training_size")
    _training_size = 0

    def __init__(
        self,
        model: "Model | DetachedModel",
        leaves: Leaves,
        state: PyTree,
        x: Inputs,
        inputs: Sequence[Inputs] = (),
        training_inputs: Sequence[Inputs] = (),
    ) -> None:
        self._probe_size = min(count_examples(x), _PROBE_EXAMPLES)
        self._types = tuple(leaf.dtype for leaf in jax.tree.leaves((leaves, x)))
        batches = [batch_shaped(x, 1), batch_shaped(x, self._probe_size), *inputs]
        self._evaluate = Detached(model.outputs, [(leaves, state, batch) for batch in batches])
        key = jax.eval_shape(jax.random.key, 0)
        self._training_size = max(map(count_examples, training_inputs), default=0)
        self._train = Detached(
            model.training_outputs, [(leaves, state, batch, key) for batch in training_inputs]
        )

    def _in_traced_types(self, leaves: Leaves, x: Inputs) -> tuple[Leaves, Inputs]:
        """A snapshot takes only the types that it was traced for."""
        given, structure = jax.tree.flatten((leaves, x))
        typed = [jnp.asarray(a, dtype) for a, dtype in zip(given, self._types, strict=True)]
        return jax.tree.unflatten(structure, typed)

    def one_at_a_time(self, leaves: Leaves, state: PyTree, x: Inputs) -> jax.Array:
        """The outputs for a batch of any size, from the trace of a single example."""

        def one(example: Inputs) -> jax.Array:
            return self._evaluate(leaves, state, _as_batch(example))[0]

        leaves, x = self._in_traced_types(leaves, x)
        return jax.vmap(one)(x)

    def examples_interact(self, leaves: Leaves, state: PyTree, x: Inputs) -> jax.Array:
        """Whether an example's outputs depend on the others in its batch."""
        rows = jnp.arange(self._probe_size) * count_examples(x) // self._probe_size
        leaves, probe = self._in_traced_types(leaves, jax.tree.map(lambda a: a[rows], x))
        together = self._evaluate(leaves, state, probe)
        apart = self.one_at_a_time(leaves, state, probe).reshape(together.shape)
        tolerance = 10 * epsilon(together) ** 0.5 * jnp.max(jnp.abs(together))
        return jnp.all(jnp.isfinite(together)) & ~jnp.all(jnp.abs(together - apart) <= tolerance)

    def outputs(self, leaves: Leaves, state: PyTree, x: Inputs) -> jax.Array:
        """On a batch of a size that was not traced, they are NaN if the examples interact."""
        leaves, x = self._in_traced_types(leaves, x)
        if self._evaluate.accepts(leaves, state, x):
            return self._evaluate(leaves, state, x)
        interact = self.examples_interact(leaves, state, x)
        return jnp.where(interact, jnp.nan, self.one_at_a_time(leaves, state, x))

    def as_training_batch(self, x: Inputs) -> Inputs:
        """Evenly spaced examples of x, as many as the model was traced for in training mode."""
        rows = np.linspace(0, count_examples(x), self._training_size, endpoint=False).astype(int)
        return jax.tree.map(lambda leaf: leaf[rows], x)

    def training_outputs(
        self, leaves: Leaves, state: PyTree, x: Inputs, key: Key
    ) -> tuple[jax.Array, PyTree]:
        """A model without state falls back on evaluation mode for a batch that was not traced."""
        if self._train.accepts(leaves, state, x, key) or jax.tree.leaves(state):
            return self._train(leaves, state, x, key)
        return self.outputs(leaves, state, x), state


class ExampleWise(Node):
    """A model whose examples do not interact, as a map to an (examples, outputs) matrix.

    Attributes:
        leaves: the trainable leaves, in at least float32.
    """

    @precise
    def __init__(self, model: Model, x: Inputs) -> None:
        self.leaves = model.leaves
        self._model = DetachedModel(model, model.leaves, None, x)
        require(
            ~_examples_interact(self._model, self.leaves, x),
            "The model's examples interact: an example's outputs change with the others in its "
            "batch, so it has no Jacobian of its own. Put batch normalisation and dropout in "
            "evaluation mode, and normalise the inputs outside the model.",
        )

    def __call__(self, leaves: Leaves, x: Inputs) -> jax.Array:
        return self._model.one_at_a_time(leaves, None, x).reshape(count_examples(x), -1)

    def output_shape(self, x: Inputs) -> tuple[int, ...]:
        return jax.eval_shape(self._model.one_at_a_time, self.leaves, None, x).shape[1:]

    def count_outputs(self, x: Inputs) -> int:
        return math.prod(self.output_shape(x))


@jit
def _examples_interact(model: DetachedModel, leaves: Leaves, x: Inputs) -> jax.Array:
    return model.examples_interact(jax.lax.stop_gradient(leaves), None, x)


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
    """Returns the (examples * outputs, parameters) Jacobian, `size` examples at a time.

    Each example is differentiated alone, so the cost is linear in their number. The Jacobian of a
    whole batch would take a pass over all its examples for each row.
    """

    def gradients(example: Inputs) -> jax.Array:
        blocks = jax.jacrev(outputs)(leaves, _as_batch(example))
        return jnp.concatenate([block.reshape(block.shape[1], -1) for block in blocks], axis=1)

    return map_blocks(jax.vmap(gradients), x, size).reshape(-1, count_entries(leaves))


def _activations(model: ExampleWise, x: Inputs) -> int:
    """The scalars that differentiating one more example keeps alive.

    It is read from the shapes of what the reverse pass stores, so nothing is computed.
    """

    def kept(count: int) -> int:
        def pullback(x: Inputs) -> Leaves:
            batch = jax.tree.map(lambda a: jnp.repeat(a[:1], count, axis=0), x)
            return jax.tree.leaves(jax.vjp(lambda leaves: model(leaves, batch), model.leaves)[1])

        return count_entries(jax.eval_shape(pullback, x))

    # The difference leaves out what does not grow with the batch, such as the parameters.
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
        self.shape = examples * outputs, count_entries(model.leaves)
        itemsize = self.dtype.itemsize
        self.width = choose_batch_size(None, min(width, self.shape[0]), self.shape[1] * itemsize)
        example_bytes = self.width * _activations(self.model, x) * itemsize
        self._batch = choose_batch_size(batch_size, examples, example_bytes)
        root = (LOSSES[loss] if isinstance(loss, str) else loss).hessian_root
        shape = self.model.output_shape(x)
        # A token model has a softmax at each position.
        positions = math.prod(shape[:-1]) if loss == "softmax" and shape[-1:] > (1,) else 1

        def whitened(f: jax.Array) -> jax.Array:
            if positions == 1:
                return root(jax.lax.stop_gradient(f)[None], f[None])[0]
            rows = f.reshape(positions, -1)
            return root(jax.lax.stop_gradient(rows), rows).ravel()

        self._root = Staged(whitened, jax.ShapeDtypeStruct((outputs,), self.dtype))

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
