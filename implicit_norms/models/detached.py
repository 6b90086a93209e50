"""A snapshot of a model, which is safe in a cache and can leave the trace that made it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.checks import require
from implicit_norms.core.compiler import jit
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Inputs, Key, ModelState
from implicit_norms.models.network import Leaves, Model, count_examples
from implicit_norms.tracing.functions import Detached

# So many examples are run together and apart, to see whether they interact.
_PROBE_EXAMPLES = 8


def batch_shaped(x: Inputs, examples: int) -> Inputs:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((examples, *a.shape[1:]), a.dtype), x)


class DetachedModel(Node):
    """A model traced on one example, on a small batch, and on batches shaped like `inputs`.

    It has `Model`'s methods for outputs. Batches of other sizes go one example at a time.
    """

    _static = ("_probe_size", "_types", "_training_size")
    _training_size = 0

    def __init__(
        self,
        model: "Model | DetachedModel",
        leaves: Leaves,
        state: ModelState,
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
        given, structure = jax.tree.flatten((leaves, x))
        typed = [jnp.asarray(a, dtype) for a, dtype in zip(given, self._types, strict=True)]
        return jax.tree.unflatten(structure, typed)

    def one_at_a_time(self, leaves: Leaves, state: ModelState, x: Inputs) -> jax.Array:
        def one(example: Inputs) -> jax.Array:
            return self._evaluate(leaves, state, jax.tree.map(lambda a: a[None], example))[0]

        leaves, x = self._in_traced_types(leaves, x)
        return jax.vmap(one)(x)

    def examples_interact(self, leaves: Leaves, state: ModelState, x: Inputs) -> jax.Array:
        """Whether an example's outputs depend on the others in its batch."""
        rows = jnp.arange(self._probe_size) * count_examples(x) // self._probe_size
        leaves, probe = self._in_traced_types(leaves, jax.tree.map(lambda a: a[rows], x))
        together = self._evaluate(leaves, state, probe)
        apart = self.one_at_a_time(leaves, state, probe).reshape(together.shape)
        tolerance = 10 * epsilon(together) ** 0.5 * jnp.max(jnp.abs(together))
        return jnp.all(jnp.isfinite(together)) & ~jnp.all(jnp.abs(together - apart) <= tolerance)

    def outputs(self, leaves: Leaves, state: ModelState, x: Inputs) -> jax.Array:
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
        self, leaves: Leaves, state: ModelState, x: Inputs, key: Key
    ) -> tuple[jax.Array, ModelState]:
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

    def count_outputs(self, x: Inputs) -> int:
        return jax.eval_shape(self.__call__, self.leaves, x).shape[1]


@jit
def _examples_interact(model: DetachedModel, leaves: Leaves, x: Inputs) -> jax.Array:
    return model.examples_interact(jax.lax.stop_gradient(leaves), None, x)
