"""A user's `apply_fn(params, x)`, seen as a map from its trainable leaves to its outputs.

A framework's parameters hold more than weights: frozen layers, running statistics, integers and, in
Equinox, settings such as an activation function. `Model` sorts them once. Trainable leaves are its
argument, other arrays travel with it as data, and the rest is structure.

No compiled program can take or return a setting, so a run holds None in its place. Settings are put
back into the parameters that a user gets, which can then be called.

Frameworks are looked up in `sys.modules` and never imported: whoever has such a model has done that
already.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import densify, in_network_precision, is_sparse
from implicit_norms.core.checks import require_finite
from implicit_norms.core.flatten import widen
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Inputs, Key, Params, PyTree

ApplyFn: TypeAlias = Callable[[Params, Inputs], jax.Array]
StatefulApplyFn: TypeAlias = Callable[[Params, PyTree, Inputs, Key, bool], tuple[jax.Array, PyTree]]
Leaves: TypeAlias = list[jax.Array]
# None for all leaves, booleans shaped like the parameters' upper levels, or a function to those.
Trainable: TypeAlias = PyTree | Callable[[Params], PyTree] | None


def count_examples(x: Inputs, name: str = "x") -> int:
    """Returns the length of the leading axis that all leaves of `x` share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(x)]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"{name} must be an array, or a pytree of arrays, with one or more examples along "
            f"the first axis; got shapes {shapes[:4]}."
        )
    return lengths.pop()


def as_inputs(x: Inputs, name: str = "x") -> Inputs:
    """Returns `x` with JAX arrays for leaves, after checking what can be checked."""
    x = jax.tree.map(densify, x, is_leaf=is_sparse)
    count_examples(x, name)
    require_finite(x, name)
    return jax.tree.map(jnp.asarray, x)


def _is_float_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _as_jax_array(leaf: PyTree) -> PyTree:
    """A NumPy table could not be indexed by traced inputs."""
    if _is_float_array(leaf):
        return widen(leaf)
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biu" else leaf


def _with_floats_as_arrays(params: Params) -> Params:
    """Optax trains a Python float. Inside a framework's module it is a setting, and stays."""
    packages = map(sys.modules.get, ("equinox", "flax.nnx"))
    modules = tuple(package.Module for package in packages if hasattr(package, "Module"))  # type: ignore[union-attr]
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, float) if type(leaf) is float else leaf,
        params,
        is_leaf=lambda node: isinstance(node, modules),
    )


def running_statistics(params: Params) -> list[bool]:
    """For each leaf, whether Flax marks it as a running statistic, which no gradient may train."""
    statistic = getattr(sys.modules.get("flax.nnx"), "BatchStat", ())
    flags = []
    for path, node in jax.tree.leaves_with_path(params, lambda node: isinstance(node, statistic)):
        in_collection = any(getattr(entry, "key", None) == "batch_stats" for entry in path)
        flags += [in_collection or isinstance(node, statistic)] * len(jax.tree.leaves(node))
    return flags


def trainable_part(params: Params, trainable: Trainable = None) -> Params:
    """Returns `params` with None for each frozen leaf.

    Running statistics, integers, and the settings of a module (such as an Equinox activation or
    dropout rate) are always frozen.
    """
    # A mask shaped like an Equinox model is itself callable, but it is not a single leaf.
    if callable(trainable) and jax.tree_util.all_leaves([trainable]):
        trainable = trainable(params)
    leaves, structure = jax.tree.flatten(_with_floats_as_arrays(params))
    try:
        mask = jax.tree.broadcast(True if trainable is None else trainable, params)
    except ValueError as error:
        raise ValueError(
            "trainable must be a pytree of booleans shaped like params, or like its upper "
            f"levels; got {jax.tree.structure(trainable)} for {structure}."
        ) from error
    kept = []
    flags = zip(jax.tree.leaves(mask), running_statistics(params), strict=True)
    for leaf, (chosen, statistic) in zip(leaves, flags, strict=True):
        if chosen and hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise ValueError(
                "params has a complex leaf. Store its real and imaginary parts as two real leaves."
            )
        kept.append(leaf if chosen and not statistic and _is_float_array(leaf) else None)
    if all(leaf is None for leaf in kept):
        raise ValueError("params has no trainable leaf: each is frozen or not a floating array.")
    return jax.tree.unflatten(structure, kept)


class Model(Node):
    """`apply_fn` at given parameters. Its arrays pass through jit as data, not as constants.

    JAX's caches know it by the identity of `apply_fn`, so a function that is jitted once for all
    callers takes a `DetachedModel` instead.

    Attributes:
        leaves: the trainable leaves, in at least float32.

    Args:
        apply_fn, params, trainable: as in `ntk.empirical_features`.
    """

    _static = ("_apply_fn", "_structure", "_chosen", "_constants")
    _structure: PyTree

    def __init__(
        self, apply_fn: Callable[..., PyTree], params: Params, trainable: Trainable = None
    ) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        kept = self._structure.flatten_up_to(trainable_part(params, trainable))
        leaves = [leaf if own is None else own for leaf, own in zip(leaves, kept, strict=True)]
        leaves = [_as_jax_array(leaf) for leaf in leaves]
        self._apply_fn = apply_fn
        self._chosen = tuple(i for i, leaf in enumerate(kept) if leaf is not None)
        self.leaves = [leaves[i] for i in self._chosen]
        frozen = {i: leaf for i, leaf in enumerate(leaves) if i not in self._chosen}
        self._frozen = {i: leaf for i, leaf in frozen.items() if hasattr(leaf, "dtype")}
        self._constants = tuple(item for item in frozen.items() if item[0] not in self._frozen)

    def parameters(self, leaves: Leaves) -> Params:
        """Returns the whole pytree, with `leaves` for its trainable ones."""
        parts = dict(zip(self._chosen, leaves, strict=True)) | self._frozen | dict(self._constants)
        return self._structure.unflatten([parts[i] for i in sorted(parts)])

    def select(self, tree: PyTree) -> Leaves:
        """Returns those leaves of a pytree like the parameters that sit at trainable places."""
        parts = self._structure.flatten_up_to(tree)
        return [parts[i] for i in self._chosen]

    @in_network_precision
    def outputs(self, leaves: Leaves, state: PyTree, x: Inputs) -> jax.Array:
        """Returns the outputs in evaluation mode, with a leading example axis."""
        return checked_outputs(self._apply_fn(self.parameters(leaves), x), x)

    def training_outputs(
        self, leaves: Leaves, state: PyTree, x: Inputs, key: Key
    ) -> tuple[jax.Array, PyTree]:
        """Returns the outputs in training mode, and the next state."""
        return self.outputs(leaves, state, x), state


class StatefulModel(Model):
    """A model whose function takes a state, a key and the mode."""

    def outputs(self, leaves: Leaves, state: PyTree, x: Inputs) -> jax.Array:
        return self._call(leaves, state, x, jax.random.key(0), training=False)[0]

    def training_outputs(
        self, leaves: Leaves, state: PyTree, x: Inputs, key: Key
    ) -> tuple[jax.Array, PyTree]:
        return self._call(leaves, state, x, key, training=True)

    @in_network_precision
    def _call(
        self, leaves: Leaves, state: PyTree, x: Inputs, key: Key, training: bool
    ) -> tuple[jax.Array, PyTree]:
        """The user's function, with a check of the pair that it returns."""
        # Fresh containers, since Equinox marks a state as used and Flax NNX changes it in place.
        fresh = jax.tree.map(lambda leaf: leaf, state)
        returned = self._apply_fn(self.parameters(leaves), fresh, x, key, training)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise TypeError(
                "A stateful apply_fn must return the pair (outputs, state) in both modes, not a "
                f"{type(returned).__name__}."
            )
        outputs, new_state = returned
        given: PyTree = jax.tree.structure(state)
        if training and given != jax.tree.structure(new_state):
            raise ValueError(
                f"apply_fn was given the state {jax.tree.structure(state)}, but returned "
                f"{jax.tree.structure(new_state)}. It must keep the state's structure."
            )
        return checked_outputs(outputs, x), new_state


def checked_outputs(outputs: jax.Array, x: Inputs) -> jax.Array:
    """A model's result as one array with a leading example axis, or an error that says why not."""
    examples = count_examples(x)
    if not hasattr(outputs, "shape"):
        raise TypeError(
            f"apply_fn must return one array, got {type(outputs).__name__}. Wrap it in a "
            "function that returns only the predictions. For a model that also returns its "
            "state, use ModelProblem.stateful."
        )
    if outputs.shape[:1] == (examples,):
        return jnp.asarray(outputs)
    if examples == 1:  # a model that ends in a bare squeeze() drops the axis of a batch of one
        return jnp.asarray(outputs)[None]
    raise ValueError(
        f"apply_fn returned shape {outputs.shape} for {examples} examples. It must take and "
        "return a leading example axis: wrap a model of one example in jax.vmap."
    )


def count_entries(tree: PyTree) -> int:
    """Returns the number of scalars in a pytree."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def map_blocks(function: Callable[[Inputs], PyTree], x: Inputs, size: int) -> PyTree:
    """Applies `function` to `size` examples at a time, and joins the results along axis 0.

    `function` must treat the examples apart, since some of them may be in two blocks.
    """
    examples = count_examples(x)
    if size >= examples:
        return function(x)

    def block(start: int | jax.Array) -> PyTree:
        return function(jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), x))

    def fill(index: jax.Array, joined: PyTree) -> PyTree:
        # The last block overlaps the one before it, so that one program serves them all and
        # the result is written in place, with no padded copy.
        start = jnp.minimum(index * size, examples - size)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, joined, block(start))

    like = jax.eval_shape(block, 0)
    empty = jax.tree.map(lambda one: jnp.zeros((examples, *one.shape[1:]), one.dtype), like)
    return jax.lax.fori_loop(0, -(-examples // size), fill, empty)


# Each setting with its path.
Settings: TypeAlias = tuple[tuple[jax.tree_util.KeyPath, PyTree], ...]


def settings_of(params: Params) -> Settings:
    """The leaves inside Equinox modules that are not arrays."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves_with_path(params, lambda node: isinstance(node, module))
    return tuple(
        ((*outer, *inner), leaf)
        for outer, node in nodes
        if isinstance(node, module)
        for inner, leaf in jax.tree.leaves_with_path(node)
        if not hasattr(leaf, "dtype")
    )


def with_settings(params: Params, settings: Settings) -> Params:
    """`params` with each setting back at its path."""
    if not settings:
        return params
    values = dict(settings)
    return jax.tree.map_with_path(
        lambda path, leaf: values.get(path, leaf), params, is_leaf=lambda node: node is None
    )


def without_settings(params: Params, settings: Settings) -> Params:
    return with_settings(params, tuple((path, None) for path, _ in settings))
