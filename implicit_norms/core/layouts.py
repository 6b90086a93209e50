"""Reading each leaf of a network's parameters as a matrix from inputs to outputs.

Frameworks disagree. Flax stores (..., inputs, outputs), which is the layout "jax". Equinox and
PyTorch store (outputs, inputs, ...), which is "torch". The rest of a convolution's axes count as
inputs in both.

A shape alone does not tell some leaves apart, so these are known by their place in the tree,
whatever the layout:

- a leaf named `bias` or `scale`, and the weight of an Equinox normalisation, is a vector;
- the kernel of a Flax `query`, `key` or `value` is (inputs, heads, features);
- Equinox's own layers are "torch", except that its embedding is (inputs, outputs).

A vector counts as a layer with one input.
"""

import collections
import math
import sys
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.types import PyTree

Layout: TypeAlias = Literal["jax", "torch"]
LAYOUTS = ("jax", "torch")
_EQUINOX_LAYERS = {
    "jax": ("Embedding",),
    "torch": ("Linear", "Conv", "ConvTranspose", "GRUCell", "LSTMCell"),
    "vector": ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "PReLU"),
}
_INTO_HEADS = (["query", "kernel"], ["key", "kernel"], ["value", "kernel"])
_BOXES = (jax.tree_util.GetAttrKey("value"), jax.tree_util.GetAttrKey("raw_value"))


class MatrixView(NamedTuple):
    """How a leaf is a matrix. The first `split` axes of its `shape` are one side of it."""

    shape: tuple[int, ...]
    split: int
    outputs_first: bool = False

    @property
    def is_vector(self) -> bool:
        return self.split == 0

    @property
    def inputs(self) -> int:
        return self._sides[self.outputs_first]

    @property
    def outputs(self) -> int:
        return self._sides[not self.outputs_first]

    @property
    def _sides(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.split]), math.prod(self.shape[self.split :])

    def matrix(self, leaf: jax.Array) -> jax.Array:
        """The leaf with shape (inputs, outputs)."""
        stored = leaf.reshape(self._sides)
        return stored.T if self.outputs_first else stored

    def leaf(self, matrix: jax.Array) -> jax.Array:
        """The inverse of `matrix`."""
        return (matrix.T if self.outputs_first else matrix).reshape(self.shape)


def _unboxed(path: jax.tree_util.KeyPath) -> jax.tree_util.KeyPath:
    """Flax wraps an array in a box in some trees, and not in others."""
    return path[:-1] if len(path) > 1 and path[-1] in _BOXES else path


def path_label(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as in `params/Dense_0/kernel`. An array by itself is `w`."""
    return jax.tree_util.keystr(_unboxed(path), simple=True, separator="/") if path else "w"


def leaf_labels(tree: PyTree) -> tuple[str, ...]:
    """The `path_label` of each leaf, in the order of `jax.tree.leaves`."""
    labels = tuple(path_label(path) for path, _ in jax.tree.leaves_with_path(tree))
    repeated = [label for label, count in collections.Counter(labels).items() if count > 1]
    require(not repeated, f"Several leaves have the path {repeated[:1]}. Rename one of them.")
    return labels


def _view(path: jax.tree_util.KeyPath, shape: tuple[int, ...], layout: str) -> MatrixView:
    names = [getattr(entry, "key", getattr(entry, "name", None)) for entry in _unboxed(path)]
    if len(shape) < 2 or layout == "vector" or names[-1:] in (["bias"], ["scale"]):
        return MatrixView(shape, 0)
    if len(shape) == 3 and names[-2:] in _INTO_HEADS:
        return MatrixView(shape, 1)
    return MatrixView(shape, 1, True) if layout == "torch" else MatrixView(shape, len(shape) - 1)


def matrix_views(tree: PyTree, layout: str = "jax") -> list[MatrixView]:
    """A view of each leaf, in the order of `jax.tree.leaves`."""
    require_choice(layout, LAYOUTS, "layout")
    # Whoever has such a layer has imported Equinox already.
    layers = sys.modules.get("equinox.nn")
    known = {
        getattr(layers, name): own
        for own, names in _EQUINOX_LAYERS.items()
        for name in names
        if hasattr(layers, name)
    }
    views = []
    for outer, node in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, tuple(known))):
        own = next((own for kind, own in known.items() if isinstance(node, kind)), layout)
        for inner, leaf in jax.tree.leaves_with_path(node):
            views.append(_view((*outer, *inner), np.shape(leaf), own))
    return views
