"""How the columns of a matrix line up with the leaves of a parameter pytree.

The mathematics has a matrix X of shape (n, d), and weights of shape (d,) or (d, k). A user has a
pytree of parameters, some of them frozen or sharded, and perhaps a data frame. The way between the
two is:

1. `as_rows` makes X a matrix, and records in `Columns` where each column came from.
2. `Columns.matrix` makes any weights a (d, k) matrix in that order, and returns the way back.
3. The result goes back that way, so the caller gets the structure that they gave.

Leaves are matched by path, and a frame's columns by name. Equal sizes alone would let two layouts
be paired wrongly without any error.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import as_float, is_sparse, working_dtype
from implicit_norms.core.checks import require, require_finite
from implicit_norms.core.types import ArrayLike, DType, Inputs, Params, PyTree

Restore = Callable[[jax.Array], PyTree]


def is_array_like(value: object) -> bool:
    """True for arrays, tables and nested lists of numbers; false for pytrees of arrays."""
    if is_sparse(value):  # JAX's are pytrees of their values and indices
        return True
    if isinstance(value, list | tuple):
        leaves = jax.tree.leaves(value)
        return all(isinstance(leaf, int | float | np.number) for leaf in leaves)
    return value is not None and jax.tree_util.treedef_is_leaf(jax.tree.structure(value))


def _name(path: jax.tree_util.KeyPath) -> str:
    # Flax NNX wraps each array in a Variable in some trees and not in others.
    return jax.tree_util.keystr(path).removesuffix(".value")


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """The leaves by their paths, in the form that messages show."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _explicit_sharding(leaf: object) -> jax.sharding.NamedSharding | None:
    """A leaf's sharding, if its type says that it is split over the axes of a mesh."""
    if not isinstance(leaf, jax.Array) or not any(jax.typeof(leaf).sharding.spec):
        return None
    # Only a concrete array knows its devices.
    sharding = (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding
    return cast(jax.sharding.NamedSharding, sharding)


def is_sharded(tree: PyTree) -> bool:
    return any(_explicit_sharding(leaf) is not None for leaf in jax.tree.leaves(tree))


def gathered(tree: PyTree) -> PyTree:
    """`tree` with each explicitly sharded leaf whole on every device."""

    def gather(leaf: jax.Array) -> jax.Array:
        if (sharding := _explicit_sharding(leaf)) is None:
            return leaf
        return jax.sharding.reshard(leaf, sharding.update(spec=jax.sharding.PartitionSpec()))

    return jax.tree.map(gather, tree) if is_sharded(tree) else tree


def sharded_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """`array` split over the devices as `like` is, or whole if that is not split."""
    sharding = _explicit_sharding(like)
    return gathered(array) if sharding is None else jax.sharding.reshard(array, sharding)


def ravel(tree: PyTree, dtype: DType | None = None) -> tuple[jax.Array, Restore]:
    """`ravel_pytree`'s order, in at least float32. The inverse keeps the type it is given.

    Sharded leaves are gathered, and the inverse shards them as they were.
    """
    leaves, structure = jax.tree.flatten(tree)
    if not leaves:
        raise ValueError("The parameters hold no arrays.")
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise ValueError(
            "The parameters or gradients have a complex leaf, and only real ones are supported "
            "here. Store its real and imaginary parts as two real leaves."
        )
    dtype = dtype or working_dtype(leaves)
    shapes = [jnp.shape(leaf) for leaf in leaves]
    flat = jnp.concatenate([jnp.ravel(jnp.asarray(leaf, dtype)) for leaf in gathered(leaves)])
    ends = np.cumsum([math.prod(shape) for shape in shapes])[:-1].tolist()

    def restore(vector: jax.Array) -> PyTree:
        parts = jnp.split(jnp.ravel(vector), ends) if ends else [vector]
        parts = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return jax.tree.unflatten(structure, map(sharded_like, parts, leaves))

    return flat, restore


def spread(source: PyTree, leaves: list[jax.Array]) -> list[jax.Array]:
    """The entries of `source`, shaped and sharded like `leaves`; d serve a whole (d, k) matrix.

    It lines up a diagonal or an origin, which may be stored flat, with the parameters' leaves.
    """
    parts, shapes = jax.tree.leaves(source), [jnp.shape(leaf) for leaf in leaves]
    if [jnp.shape(part) for part in parts] != shapes:
        flat = parts[0] if [jnp.ndim(part) for part in parts] == [1] else ravel(parts)[0]
        if flat.size == sum(map(math.prod, shapes)):
            return ravel(leaves)[1](gathered(flat))
        parts = [jnp.broadcast_to(flat[:, None], shapes[0])]
    return list(map(sharded_like, parts, leaves))


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the float types of `like`; integer leaves of `like` impose nothing."""

    def convert(leaf: jax.Array, model: jax.Array) -> jax.Array:
        if leaf is model and not hasattr(leaf, "dtype"):  # a module's setting
            return leaf
        dtype = jnp.result_type(model)
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(dtype, np.floating) else leaf

    return jax.tree.map(convert, tree, like)


def widen(tree: PyTree) -> PyTree:
    """`tree` with each leaf in at least float32."""

    def widened(leaf: jax.Array) -> jax.Array:
        return jnp.asarray(leaf, None if jnp.iscomplexobj(leaf) else working_dtype(leaf))

    return jax.tree.map(widened, tree)


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns of an operator: their number and, if it came as a pytree, their leaves.

    It holds no arrays, so it is part of the structure of a span, a preconditioner or a problem.

    Attributes:
        size: d, or None for an operator that fits any size.
        leaves: each leaf's path and shape, in the order of the columns. Empty for a plain matrix.
        frozen: the paths that were given as None, which the operator leaves alone.
    """

    size: int | None
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = ()
    frozen: tuple[str, ...] = ()

    @classmethod
    def of_tree(cls, tree: PyTree, skip_axes: int = 0) -> "Columns":
        """The columns of a pytree whose leaves have `skip_axes` leading axes of examples."""
        entries = jax.tree.leaves_with_path(tree, lambda node: node is None or is_sparse(node))
        named = [(_name(path), leaf) for path, leaf in entries]
        leaves = tuple((n, np.shape(leaf)[skip_axes:]) for n, leaf in named if leaf is not None)
        frozen = tuple(name for name, leaf in named if leaf is None)
        return cls(sum(math.prod(shape) for _, shape in leaves), leaves, frozen)

    def covers(self, path: str) -> bool:
        """Whether the operator acts on the leaf at `path`: not if it was given None there."""
        prefixes = tuple(name + mark for name in self.frozen for mark in "[.")
        return not (path in self.frozen or path.startswith(prefixes))

    def without_frozen(self, tree: PyTree) -> PyTree:
        """`tree` with zeros for the leaves that the operator does not act on."""
        return jax.tree.map_with_path(
            lambda path, leaf: leaf if self.covers(_name(path)) else jnp.zeros_like(leaf), tree
        )

    def covered(self, tree: PyTree) -> PyTree:
        """`tree` with None for the leaves that the operator does not act on."""
        return jax.tree.map_with_path(
            lambda path, leaf: leaf if self.covers(_name(path)) else None, tree
        )

    def select(
        self, tree: PyTree, owner: str
    ) -> tuple[list[jax.Array], Callable[[list[jax.Array]], PyTree]]:
        """The leaves that the operator acts on, in its order, and the way back from new ones.

        `owner` names the operator in errors. It raises if the leaves or their sizes do not fit.
        """
        tree = as_arrays(tree, "The parameters")
        named, structure = named_leaves(tree), jax.tree.structure(tree)
        active = {path: leaf for path, leaf in named.items() if self.covers(path)}
        shapes = {path: jnp.shape(leaf) for path, leaf in active.items()}
        if self.leaves and "" not in shapes:
            if shapes != dict(self.leaves):
                raise ValueError(
                    f"{owner} was built for leaves {dict(self.leaves)}, but the parameters have "
                    f"{shapes}." + _MASK_HINT
                )
            active = {path: active[path] for path, _ in self.leaves}
        if not active:
            raise ValueError("The parameters hold no arrays.")
        (first, *others), entries = shapes.values(), sum(map(math.prod, shapes.values()))
        by_outputs = not others and len(first) == 2 and first[0] == self.size
        if self.size not in (None, entries) and not by_outputs:
            shown = first if "" in shapes else shapes
            raise ValueError(
                f"{owner} has {self.size} columns, but the parameters have {entries} entries "
                f"(shaped {shown})." + ("" if "" in shapes else _MASK_HINT)
            )

        def restore(leaves: list[jax.Array]) -> PyTree:
            replaced = dict(zip(active, leaves, strict=True))
            return jax.tree.unflatten(
                structure, [replaced.get(path, leaf) for path, leaf in named.items()]
            )

        return list(active.values()), restore

    def matrix(
        self, tree: PyTree, owner: str, dtype: DType | None = None
    ) -> tuple[jax.Array, Restore]:
        """`tree` as a (size, outputs) matrix, and the way back, which keeps frozen leaves.

        A tree of `size` entries is one column. A single (size, k) leaf has a column for each
        output.
        """
        leaves, restore = self.select(tree, owner)
        flat, split = ravel(leaves, dtype)
        matrix = flat[:, None] if self.size in (None, flat.size) else flat.reshape(self.size, -1)
        return matrix, lambda result: restore(split(result))

    def vector(self, w: Params, name: str, dtype: DType, owner: str = "X") -> jax.Array:
        """`w` as a checked vector of shape (size,), for what takes a single output."""
        matrix, _ = self.matrix(w, owner, dtype)
        if matrix.shape[1] != 1:
            raise ValueError(
                f"{name} must have {self.size} entries, not {matrix.shape}: one output only."
            )
        require_finite(w, name)
        return matrix[:, 0]

    def require_same_leaves(self, other: "Columns", name: str, other_name: str) -> None:
        """Raise if both came as pytrees that differ, whose columns would be paired wrongly."""
        if self.leaves and other.leaves and self.leaves != other.leaves:
            raise ValueError(
                f"{name} has the leaves {dict(self.leaves)}, but {other_name} has "
                f"{dict(other.leaves)}. They need the same names, shapes and order."
            )


_MASK_HINT = (
    " Inside optax.masked or optax.partition, or with frozen leaves, build it from the trained "
    "leaves alone: pass a pytree shaped like the parameters, with None for every other leaf."
)


def as_rows(X: Inputs, name: str = "X") -> tuple[jax.Array, Columns]:
    """X, a matrix or a pytree with a leading example axis, as a checked (n, d) matrix.

    A leaf of shape (n, ...) gives as many columns as one example of it has entries.
    """
    if is_array_like(X):
        rows = as_float(X, name)
        if rows.ndim != 2:
            raise ValueError(f"{name} must have shape (examples, features), not {rows.shape}.")
        columns = Columns(rows.shape[1])
    else:
        leaves = [as_float(leaf, name) for leaf in jax.tree.leaves(X, is_sparse)]
        if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].ndim == 0:
            raise ValueError(
                f"Every leaf of {name} needs the same leading example axis; the shapes are "
                f"{[leaf.shape for leaf in leaves]}."
            )
        dtype = working_dtype(leaves)
        rows = jnp.hstack([x.reshape(len(x), math.prod(x.shape[1:])).astype(dtype) for x in leaves])
        columns = Columns.of_tree(X, skip_axes=1)
    if rows.size == 0:
        raise ValueError(f"{name} is empty: its shape is {rows.shape}.")
    require_finite(rows, name)
    return rows, columns


def gathered_rows(X: Inputs, name: str = "X") -> tuple[jax.Array, Columns]:
    """`as_rows` for a factorisation, which needs the whole matrix on every device."""
    return as_rows(gathered(X), name)


def as_targets(y: ArrayLike, examples: int, name: str = "y") -> jax.Array:
    """y as a checked (n,) or (n, k) array."""
    targets = as_float(y, name)
    if targets.ndim not in (1, 2) or len(targets) != examples or targets.size == 0:
        raise ValueError(
            f"{name} must have shape ({examples},) or ({examples}, outputs), one row for each "
            f"example, not {targets.shape}."
        )
    require_finite(targets, name)
    return targets


def gathered_data(X: Inputs, y: ArrayLike) -> tuple[jax.Array, jax.Array, Columns]:
    """The (n, d) rows, the (n,) or (n, k) targets and the columns, checked and gathered."""
    rows, columns = gathered_rows(X)
    return rows, as_targets(gathered(y), len(rows)), columns


def starting_point(
    X: Inputs,
    rows: jax.Array,
    targets: jax.Array | tuple[int, ...],
    w0: Params | None,
    name: str = "w0",
) -> Params:
    """`w0` checked against the data, or zeros shaped like a row of X with the targets' outputs.

    `targets` may be just the shape of one example's.

    A w0 that is given keeps its own structure. For one output, any with d entries will do.
    """
    outputs = targets if isinstance(targets, tuple) else targets.shape[1:]
    if w0 is None:
        with jax.ensure_compile_time_eval():
            if is_array_like(X) or outputs:
                return jax.device_put(np.zeros(rows.shape[1:] + outputs, rows.dtype))
            return jax.tree.map(
                lambda leaf: jnp.zeros(np.shape(leaf)[1:], rows.dtype), X, is_leaf=is_sparse
            )
    w0 = as_arrays(w0, name)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(w0)]
    expected = rows.shape[1:] + outputs
    if outputs and shapes != [expected]:
        raise ValueError(f"{name} must have shape {expected} to match X and y, not {shapes}.")
    if not outputs and is_array_like(X) and sum(map(math.prod, shapes)) != expected[0]:
        raise ValueError(
            f"{name} must have {expected[0]} entries, one a column of X, not {shapes}."
        )
    require_finite(w0, name)
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else as_float(x, name), w0)


Names = tuple[str, ...] | None


def column_names(table: Inputs) -> Names:
    """Those of a data frame, if all are text. Numbered columns are matched by position."""
    columns = getattr(table, "column_names", None) if hasattr(table, "schema") else None
    names = tuple(columns or getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def in_order_of(expected: Names, table: Inputs, name: str) -> Inputs:
    """The table with its columns in the `expected` order, if it has names for them.

    A table whose names are not those expected is refused.
    """
    found = column_names(table)
    if expected is None or found is None or found == expected:
        return table
    missing, unknown = sorted({*expected} - {*found}), sorted({*found} - {*expected})
    require(
        not (missing or unknown) and len({*found}) == len(found) == len(expected),
        f"The columns of {name} are not those of the training data: it lacks {missing[:5]}, adds "
        f"{unknown[:5]}, or repeats a name. To match them by position, pass a NumPy array.",
    )
    return table.select(list(expected)) if hasattr(table, "schema") else table[list(expected)]


def as_arrays(value: Params, name: str = "The vector") -> Params:
    """Nested lists of numbers and NumPy arrays as one JAX array, and a pytree as it is."""
    plain = is_array_like(value) and not isinstance(value, jax.Array)
    return as_float(value, name) if plain else value
