"""A user's `apply_fn(params, x)`, seen as a map from its trainable leaves to a matrix."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require_finite
from implicit_norms.core.pytrees import Node

ApplyFn = Callable[[Any, Any], Any]
Leaves = list[jax.Array]


def count_examples(x: Any, name: str = "x") -> int:
    """Returns the length of the leading axis that all leaves of `x` share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(x)]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"{name} must be an array, or a pytree of arrays, with one or more examples along "
            f"the first axis; got shapes {shapes[:4]}."
        )
    return lengths.pop()


def as_inputs(x: Any, name: str = "x") -> Any:
    """Returns `x` with JAX arrays for leaves, after checking what can be checked."""
    count_examples(x, name)
    require_finite(x, name)
    return jax.tree.map(jnp.asarray, x)


def _is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def widen(leaf: Any) -> jax.Array:
    """Returns a floating array in at least float32."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf


def trainable_part(params: Any, trainable: Any = None) -> Any:
    """Returns `params` with None for each frozen leaf.

    `trainable` is None for all leaves, a pytree prefix of booleans, or a function from `params`
    to one. Leaves that are not floating arrays, such as an Equinox activation, are always frozen.
    """
    # A mask shaped like an Equinox model is itself callable, but it is not a single leaf.
    if callable(trainable) and jax.tree_util.all_leaves([trainable]):
        trainable = trainable(params)
    leaves, structure = jax.tree.flatten(params)
    try:
        mask = jax.tree.broadcast(True if trainable is None else trainable, params)
    except ValueError as error:
        raise ValueError(
            "trainable must be a pytree of booleans shaped like params, or like its upper "
            f"levels; got {jax.tree.structure(trainable)} for {structure}."
        ) from error
    pairs = zip(leaves, jax.tree.leaves(mask), strict=True)
    kept = [leaf if flag and _is_float_array(leaf) else None for leaf, flag in pairs]
    if all(leaf is None for leaf in kept):
        raise ValueError("params has no trainable leaf: each is frozen or not a floating array.")
    return jax.tree.unflatten(structure, kept)


class Model(Node):
    """`apply_fn` at given parameters. Its arrays pass through jit as data, not as constants.

    Attributes:
        leaves: the trainable leaves, in at least float32.
    """

    _static = ("_apply_fn", "_structure", "_chosen", "_constants")
    _structure: Any

    def __init__(self, apply_fn: ApplyFn, params: Any, trainable: Any = None) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        kept = self._structure.flatten_up_to(trainable_part(params, trainable))
        leaves = [widen(leaf) if _is_float_array(leaf) else leaf for leaf in leaves]
        self._apply_fn = apply_fn
        self._chosen = tuple(i for i, leaf in enumerate(kept) if leaf is not None)
        self.leaves = [leaves[i] for i in self._chosen]
        frozen = {i: leaf for i, leaf in enumerate(leaves) if i not in self._chosen}
        self._frozen = {i: leaf for i, leaf in frozen.items() if hasattr(leaf, "dtype")}
        self._constants = tuple(item for item in frozen.items() if item[0] not in self._frozen)

    def parameters(self, leaves: Leaves) -> Any:
        """Returns the whole pytree, with `leaves` for its trainable ones."""
        parts = dict(zip(self._chosen, leaves, strict=True)) | self._frozen | dict(self._constants)
        return self._structure.unflatten([parts[i] for i in sorted(parts)])

    def select(self, tree: Any) -> Leaves:
        """Returns those leaves of a pytree like the parameters that sit at trainable places."""
        parts = self._structure.flatten_up_to(tree)
        return [parts[i] for i in self._chosen]

    def __call__(self, leaves: Leaves, x: Any) -> jax.Array:
        """Returns the (examples, outputs) matrix with `leaves` for the trainable leaves."""
        return output_matrix(self._apply_fn, self.parameters(leaves), x)


def output_matrix(apply_fn: ApplyFn, params: Any, x: Any) -> jax.Array:
    """Returns the model's outputs as (examples, outputs), at the highest matmul precision."""
    examples = count_examples(x)
    with jax.default_matmul_precision("highest"):
        outputs = apply_fn(params, x)
    if not hasattr(outputs, "shape"):
        raise TypeError(
            f"apply_fn must return one array, got {type(outputs).__name__}. Wrap it in a "
            "function that returns only the predictions."
        )
    # A model that ends in a bare squeeze() drops the example axis of a batch of one.
    if examples != 1 and outputs.shape[:1] != (examples,):
        raise ValueError(
            f"apply_fn returned shape {outputs.shape} for {examples} examples. It must take and "
            "return a leading example axis: wrap a model of one example in jax.vmap."
        )
    return jnp.reshape(outputs, (examples, -1))


def count_outputs(apply_fn: ApplyFn, params: Any, x: Any) -> int:
    """Returns the number of outputs per example, without running the model."""
    return jax.eval_shape(lambda: output_matrix(apply_fn, params, x)).shape[1]


def count_entries(tree: Any) -> int:
    """Returns the number of scalars in a pytree."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def map_blocks(function: Callable[[Any], jax.Array], x: Any, size: int) -> jax.Array:
    """Applies `function` to `size` examples at a time, and joins the results along axis 0."""
    examples = count_examples(x)
    if size >= examples:
        return function(x)

    def block(start: Any) -> jax.Array:
        return function(jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), x))

    def fill(index: Any, joined: jax.Array) -> jax.Array:
        # The last block overlaps the one before it, so that one program serves them all and
        # the result is written in place, with no padded copy.
        start = jnp.minimum(index * size, examples - size)
        return jax.lax.dynamic_update_slice_in_dim(joined, block(start), start, 0)

    like = jax.eval_shape(block, 0)
    empty = jnp.zeros((examples, *like.shape[1:]), like.dtype)
    return jax.lax.fori_loop(0, -(-examples // size), fill, empty)
