"""Norms of a network that are the largest of its layers' norms.

The unit ball of max |W| / s over the layers is the product of their own balls, of radius s. So all
that a `Norm` needs is done layer by layer: the dual is Σ s |G|*, a layer moves by s times its own
steepest direction, and the nearest point of the ball is each layer's nearest point.

`LargestOverLayers` does that for any list of `Layer`s. An operator norm makes the list from the
shapes, since each of the four is a plain matrix norm over a scale. `layerwise_norm` makes it from
what the user gave, which meets the parameters only when the norm is used.
"""

import abc
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from implicit_norms.core.arrays import safe_divide, safe_norm, working_dtype
from implicit_norms.core.checks import namespace, require, require_choice
from implicit_norms.core.flatten import as_arrays, cast_like, gathered, sharded_like
from implicit_norms.core.layouts import LAYOUTS, Layout, MatrixView, matrix_views, path_label
from implicit_norms.core.types import Params, PyTree, ScalarLike
from implicit_norms.geometry.lp import LpNorm, SchattenNorm
from implicit_norms.geometry.norm import Norm, shrinkage
from implicit_norms.linalg.leaves import in_common_type


class LongestLine(Norm):
    """The largest Euclidean length along one axis of a matrix."""

    static_fields = ("axis",)
    euclidean_projection = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def _lengths(self, matrix: Array) -> Array:
        return jnp.expand_dims(safe_norm(matrix, self.axis), self.axis)

    def norm(self, w: Array) -> Array:
        return jnp.max(self._lengths(w))

    def dual_norm(self, g: Array) -> Array:
        return jnp.sum(self._lengths(g))

    def steepest_direction(self, g: Array) -> Array:
        return safe_divide(g, self._lengths(g))

    def project_to_ball(self, w: Array, radius: ScalarLike = 1.0) -> Array:
        return w * shrinkage(self._lengths(w), radius)


class Layer(NamedTuple):
    """One leaf's term, norm / scale. With a `view`, the norm gets an (inputs, outputs) matrix."""

    norm: Norm
    scale: ScalarLike
    view: MatrixView | None

    def read(self, leaf: Array) -> Array:
        return leaf if self.view is None else self.view.matrix(gathered(leaf))

    def length(self, leaf: Array) -> Array:
        return self.norm.norm(self.read(leaf)) / jnp.asarray(self.scale, leaf.dtype)

    def written(self, result: Array, leaf: Array) -> Array:
        """The inverse of `read`."""
        return result if self.view is None else sharded_like(self.view.leaf(result), leaf)


def layers_in(norm: Norm, tree: Params) -> list[Layer]:
    """Each leaf by itself in one norm. A matrix norm still knows the leaf's place in the tree."""
    if isinstance(norm, LargestOverLayers):
        return norm.layers(tree)
    if isinstance(norm, SchattenNorm):
        return [Layer(SchattenNorm(norm.p), 1.0, view) for view in matrix_views(tree, norm.layout)]
    return [Layer(norm, 1.0, None) for _ in jax.tree.leaves(tree)]


def leaf_norms(norm: Norm, tree: Params) -> list[Array]:
    """The norm of each leaf by itself."""
    pairs = zip(layers_in(norm, tree), jax.tree.leaves(in_common_type(tree)), strict=True)
    return [layer.length(leaf) if leaf.size else jnp.sum(leaf) for layer, leaf in pairs]


def in_layout(norm: Norm, layout: str) -> Norm:
    """The norm, with any Schatten or operator norm in it set to this layout."""
    if isinstance(norm, LayerwiseNorm):
        parts = jax.tree.map(lambda part: in_layout(part, layout), norm.norms, is_leaf=_is_norm)
        return norm._replace(norms=parts)
    return norm._replace(layout=layout) if isinstance(norm, SchattenNorm | OperatorNorm) else norm


class LargestOverLayers(Norm):
    """The largest of a pytree's `layers`. Its ball has corners where two of them tie."""

    @abc.abstractmethod
    def layers(self, tree: Params) -> list[Layer]:
        """One for each leaf, in the order of `jax.tree.leaves`."""

    @property
    def smooth(self) -> bool:
        return False

    def _mapped(self, function: Callable[[Norm, Array, Array], Array], tree: Params) -> Params:
        """`tree` with function(norm, leaf, scale) for each leaf that has entries."""
        leaves, structure = jax.tree.flatten(in_common_type(tree))
        for index, (layer, leaf) in enumerate(zip(self.layers(tree), leaves, strict=True)):
            if leaf.size:
                scale = jnp.asarray(layer.scale, leaf.dtype)
                leaves[index] = layer.written(function(layer.norm, layer.read(leaf), scale), leaf)
        return cast_like(jax.tree.unflatten(structure, leaves), tree)

    def norm(self, w: Params) -> Array:
        return jnp.max(jnp.stack(leaf_norms(self, as_arrays(w))))

    def dual_norm(self, g: Params) -> Array:
        g = in_common_type(as_arrays(g))
        total = jnp.zeros((), working_dtype(g))
        for layer, leaf in zip(self.layers(g), jax.tree.leaves(g), strict=True):
            if leaf.size:
                scale = jnp.asarray(layer.scale, leaf.dtype)
                total += scale * layer.norm.dual_norm(layer.read(leaf))
        return total

    def steepest_direction(self, g: Params) -> Params:
        return self._mapped(lambda norm, g, scale: scale * norm.steepest_direction(g), as_arrays(g))


class ProjectedByLayer(LargestOverLayers):
    """One whose layers all have a Euclidean projection."""

    euclidean_projection = True

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        """The nearest point in the Euclidean distance."""

        def project(norm: Norm, leaf: Array, scale: Array) -> Array:
            if not norm.euclidean_projection:  # only a function's norms are unknown until now
                raise ValueError(
                    f"The function given to layerwise_norm returns a {norm.name} norm, which has "
                    "no Euclidean projection. Balls and solvers need one for every layer."
                )
            return norm.project_to_ball(leaf, scale * radius)

        return self._mapped(project, as_arrays(w))


class OperatorNorm(ProjectedByLayer):
    """What `operator_norm` returns."""

    static_fields = ("inputs", "outputs", "layout")

    def __init__(self, inputs: str, outputs: str, layout: str) -> None:
        require_choice(inputs, ("l1", "rms"), "norm of the inputs")
        require_choice(outputs, ("rms", "linf"), "norm of the outputs")
        require_choice(layout, LAYOUTS, "layout")
        self.inputs, self.outputs, self.layout = inputs, outputs, layout

    def __repr__(self) -> str:
        layout = "" if self.layout == "jax" else f", layout={self.layout!r}"
        return f"operator_norm({self.inputs!r}, {self.outputs!r}{layout})"

    @property
    def name(self) -> str:
        return f"{self.inputs}_to_{self.outputs}"

    def layers(self, tree: Params) -> list[Layer]:
        return [self._layer(view) for view in matrix_views(tree, self.layout)]

    def _layer(self, view: MatrixView) -> Layer:
        # The RMS of one entry is its size, so such a side needs no singular values.
        inputs = max(view.inputs, 1) if self.inputs == "rms" else 1
        outputs = max(view.outputs, 1) if self.outputs == "rms" else 1
        norm: Norm
        if inputs > 1:
            norm = SchattenNorm(math.inf) if outputs > 1 else LongestLine(0)
        else:
            norm = LongestLine(1) if outputs > 1 else LpNorm(math.inf)
        return Layer(norm, math.sqrt(outputs / inputs), view)


def operator_norm(
    inputs: Literal["l1", "rms"], outputs: Literal["rms", "linf"], *, layout: Layout = "jax"
) -> Norm:
    """The most that a layer can enlarge its input: the largest |W x| over |x| <= 1.

    For a layer W = U diag(s) V' with n inputs and m outputs, and RMS for the root mean square:

    | inputs | outputs | The norm | The steepest direction |
    |---|---|---|---|
    | `rms` | `rms` | sqrt(n/m) max(s) | sqrt(m/n) U V' |
    | `l1` | `rms` | the longest weights of one input, over sqrt(m) | each scaled to sqrt(m) |
    | `rms` | `linf` | the longest weights of one output, times sqrt(n) | each scaled to 1/sqrt(n) |
    | `l1` | `linf` | the largest entry | the signs |

    A pytree has the largest norm of its leaves. A bias, a scale or any other vector counts as a
    layer with one input. A convolution's window counts among its inputs. Flax's attention kernels
    and Equinox's layers are known by their place in the tree, whatever the `layout`.

    In detail, a vector is any leaf with one axis, one named `bias` or `scale`, or the weight of an
    Equinox normalisation. The `kernel` of a `query`, `key` or `value` with three axes is (inputs,
    heads, features). Equinox's layers are (outputs, inputs, ...), and its embeddings (tokens,
    outputs).

    Other leaves cannot be told by their place: layers stacked by `scan` or `vmap`, a `DenseGeneral`
    with several output axes, and a `ConvTranspose` with `transpose_kernel=True`. A PyTorch
    embedding is (tokens, outputs), so give it a norm with `layout="jax"` through `layerwise_norm`.

    Args:
        inputs, outputs: the norms of x and of W x.
        layout: `jax` for leaves shaped (..., inputs, outputs), or `torch` for (outputs, inputs,
            ...).

    Returns:
        A `Norm`, named like `rms_to_rms`. Its ball projects in the Euclidean distance.

    Reference: Bernstein and Newhouse (2024), Old Optimizer, New Norm: An Anthology.

    >>> import implicit_norms as inorm
    >>> W = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
    >>> round(float(inorm.operator_norm("rms", "rms", layout="torch").norm(W)), 4)
    7.7776
    """
    return OperatorNorm(inputs, outputs, layout)


def _is_norm(node: object) -> bool:
    return isinstance(node, Norm)


def _is_function(given: object) -> bool:
    """An Equinox module is callable too, but is a pytree of values."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(given))
    return callable(given) and (is_leaf or isinstance(given, jax.tree_util.Partial))


def _place(path: jax.tree_util.KeyPath) -> str:
    return f" for {path_label(path)!r}" if path else ""


def _checked_norm(path: jax.tree_util.KeyPath, norm: object) -> Norm:
    if not isinstance(norm, Norm):
        raise TypeError(
            f"layerwise_norm needs an inorm.Norm{_place(path)}, such as inorm.lp_norm(2), not "
            f"{norm!r}."
        )
    if isinstance(norm, LayerwiseNorm):
        raise TypeError(
            f"layerwise_norm cannot hold another{_place(path)}. Nest their norms and their scales."
        )
    return norm


def _checked_scale(path: jax.tree_util.KeyPath, scale: PyTree) -> ScalarLike:
    message = f"layerwise_norm needs one finite scale above 0{_place(path)}"
    if not isinstance(scale, int | float | np.number | np.ndarray | Array) or np.ndim(scale):
        raise ValueError(f"{message}, not {scale!r}.")
    xp = namespace(scale)
    require((xp.asarray(scale) > 0) & xp.isfinite(scale), f"{message}.")
    # Under a trace that check cannot raise.
    return jnp.where(scale > 0, scale, jnp.nan) if isinstance(scale, Array) else float(scale)


def _for_each_leaf(given: PyTree, tree: Params, name: str) -> list[PyTree]:
    """The entry of a prefix of `tree` that covers each leaf.

    Paths are compared by their labels, so a plain dictionary serves for any framework's container.
    """

    def parts(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
        return tuple(path_label(path).split("/")) if path else ()

    entries = {parts(path): entry for path, entry in jax.tree.leaves_with_path(given, _is_norm)}
    found, unused = [], dict.fromkeys(entries)
    # A frozen or masked part of the parameters is an empty node, which may have entries or not.
    for path, node in jax.tree.leaves_with_path(tree, lambda node: not jax.tree.leaves(node)):
        own = parts(path)
        prefixes = [own[:end] for end in range(len(own) + 1)]
        covering = max(filter(entries.__contains__, prefixes), key=len, default=None)
        if not jax.tree.leaves(node):
            unused = {key: None for key in unused if key != covering and key[: len(own)] != own}
        elif covering is None:
            raise ValueError(
                f"The {name} of layerwise_norm have no entry for the leaf {path_label(path)!r}. "
                f"They have {['/'.join(key) for key in entries]}, and must be a pytree like the "
                "parameters, or a prefix of it."
            )
        else:
            unused.pop(covering, None)
            found.append(entries[covering])
    if unused:
        raise ValueError(
            f"The {name} of layerwise_norm have an entry for {'/'.join(next(iter(unused)))!r}, "
            "but the parameters have no such leaf."
        )
    return found


class LayerwiseNorm(LargestOverLayers):
    """What `layerwise_norm` returns. A function is structure, and a pytree is data."""

    static_fields = ("norm_of", "scale_of")

    def __init__(self, norms: PyTree, scales: PyTree) -> None:
        self.norm_of: PyTree = norms if _is_function(norms) else None
        self.scale_of: PyTree = scales if _is_function(scales) else None
        self.norms: PyTree = None if self.norm_of else norms
        scales = None if self.scale_of else scales
        jax.tree.map_with_path(_checked_norm, self.norms, is_leaf=_is_norm)
        self.scales = jax.tree.map_with_path(_checked_scale, scales, is_leaf=_is_norm)

    def __repr__(self) -> str:
        return f"layerwise_norm({self.norm_of or self.norms!r}, {self.scale_of or self.scales!r})"

    @property
    def name(self) -> str:
        return f"layerwise_{self.norms.name}" if isinstance(self.norms, Norm) else "layerwise"

    def layers(self, tree: Params) -> list[Layer]:
        leaves = jax.tree.leaves_with_path(tree)
        if self.norm_of is None:
            norms = _for_each_leaf(self.norms, tree, "norms")
        else:
            norms = [_checked_norm(path, self.norm_of(path, leaf)) for path, leaf in leaves]
        if self.scale_of is None:
            scales = _for_each_leaf(self.scales, tree, "scales")
        else:
            scales = [_checked_scale(path, self.scale_of(path, leaf)) for path, leaf in leaves]
        # A matrix norm reads the whole tree, which takes one pass for each kind of them.
        layers, read = [], {}
        for index, (norm, scale) in enumerate(zip(norms, scales, strict=True)):
            kind = repr(norm) if isinstance(norm, OperatorNorm | SchattenNorm) else id(norm)
            if kind not in read:
                read[kind] = layers_in(norm, tree)
            layer = read[kind][index]
            if layer.norm.columns.size is not None:
                path, leaf = leaves[index]
                layer.norm.columns.select(leaf, f"The norm{_place(path)}")
            layers.append(layer._replace(scale=layer.scale * scale))
        return layers

    def solver_name(self) -> str:
        for path, norm in jax.tree.leaves_with_path(self.norms, _is_norm):
            if not norm.euclidean_projection:
                raise ValueError(
                    f"No solver handles this layerwise_norm: its {norm.name} norm{_place(path)} "
                    "has no Euclidean projection, and every layer needs one."
                )
        return "splitting"


class ProjectedLayerwiseNorm(LayerwiseNorm, ProjectedByLayer):
    """What `layerwise_norm` returns unless one of its norms lacks a Euclidean projection."""


def layerwise_norm(norms: PyTree, scales: PyTree = None) -> Norm:
    """The largest of |W| / s over the leaves W of a pytree, each with a norm and a scale s.

    Its dual is Σ s |G|*, and steepest descent moves each leaf by s times that leaf's own steepest
    direction. So a scale is a layer's relative step size.

    Each argument is one value for all leaves, a pytree like the parameters or a prefix of it, or a
    function of (path, leaf) as in `jax.tree.map_with_path`. A function may read the leaf's shape,
    but not its values. An entry that covers several leaves applies to each by itself.

    Args:
        norms: `Norm`s. A Schatten or operator norm reads its leaf as it would in the whole tree.
            Any other gets the bare leaf.
        scales: numbers above 0, which may be traced. None is 1 for every leaf.

    Returns:
        A `Norm`. It has a Euclidean projection, which solvers and `projected` need, if all its
        norms have.

    Reference: Large et al. (2024), Scalable Optimization in the Modular Norm.

    >>> import math, jax.numpy as jnp, implicit_norms as inorm
    >>> norms = {"first": inorm.lp_norm(2), "last": inorm.lp_norm(math.inf)}
    >>> norm = inorm.layerwise_norm(norms, scales={"first": 1.0, "last": 0.5})
    >>> w = {"first": jnp.array([3.0, 4.0]), "last": jnp.array([1.0, -3.0])}
    >>> float(norm.norm(w)), norm.steepest_direction(w)["last"].tolist()
    (6.0, [0.5, -0.5])
    """
    listed = [] if _is_function(norms) else jax.tree.leaves(norms, _is_norm)
    if not (listed or _is_function(norms)):
        raise TypeError(f"layerwise_norm needs an inorm.Norm for each leaf, not {norms!r}.")
    projects = all(getattr(norm, "euclidean_projection", False) for norm in listed)
    kind = ProjectedLayerwiseNorm if projects else LayerwiseNorm
    return kind(norms, 1.0 if scales is None else scales)
