"""What Shampoo and SOAP share: the factors of each weight matrix, and when they are factorised.

For a gradient G of shape (inputs, outputs), the factors are running means of G G' and G'G. Squares
overflow float32 long before gradients do. So a `Layer` keeps `size`, the root of the running mean
of |G|², and the factors in units of its square, where their traces are 1.

A step has three parts: the factors take in the gradient; if a refresh is due, the `Method` works
out roots or bases from them; and it makes a direction from those. A leaf that is no matrix takes
Adam's step instead.

Every running mean gives its newest term the weight (1 - b) / (1 - bᵗ) at step t. That is Adam's
correction for the start at zero, made in the state itself.

Under `vmap`, the refresh stays a real branch, which runs only in steps in which some lane is due.
The lanes then factorise one after another, since batched LAPACK calls can deadlock on a CPU.
The work on one leaf is in compiled functions, so that leaves of one shape are traced once.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from implicit_norms.core.arrays import any_lane, precise, safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import (
    as_limit,
    is_concrete,
    namespace,
    require,
    require_choice,
    require_finite,
    require_nonnegative,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered, sharded_like
from implicit_norms.core.layouts import LAYOUTS, MatrixView, matrix_views
from implicit_norms.core.types import DType, Params, PyTree, ScalarLike, ScalarOrSchedule
from implicit_norms.linalg.rank import eigen_floor, real_eigenvalues
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Step, Transformation

_DEFAULT_MAX_SIZE = 1024


class Moments(NamedTuple):
    """Adam's state. It holds the root of the mean square, which cannot overflow."""

    mean: Array
    rms: Array


class Layer(NamedTuple):
    """The state of one matrix.

    Attributes:
        size: the root of the running mean of the gradient's squared length.
        kept: the share of `size`² that comes from earlier steps. A mean in its units keeps as much.
        factors: those of the inputs and of the outputs. A side that is too long has a diagonal.
        own: what the `Method` keeps.
    """

    size: Array
    kept: Array
    factors: tuple[Array, ...]
    own: Any


class FactoredState(NamedTuple):
    """`leaves` has a `Layer` or `Moments` for each leaf of the parameters, in their order."""

    count: Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    leaves: Any


class Weights(NamedTuple):
    """The weight of this step in the running means of gradients and of their squares."""

    first: Array
    second: Array


class Method(abc.ABC):
    """What Shampoo and SOAP do differently, for one matrix."""

    @abc.abstractmethod
    def start(self, zeros: Array, factors: tuple[Array, ...]) -> Any:
        """`Layer.own` before the first step, for a matrix like `zeros`."""

    @abc.abstractmethod
    def refresh(self, layer: Layer, eps: Array) -> Any:
        """`Layer.own`, brought up to date with the factors."""

    @abc.abstractmethod
    def step(
        self, gradient: Array, layer: Layer, weights: Weights, eps: Array
    ) -> tuple[Array, Any]:
        """The direction, and the next `Layer.own`."""


def _weight(decay: ScalarLike, count: Array, dtype: DType) -> Array:
    decay = jnp.asarray(decay, dtype)
    return jnp.where(count == 1, 1, (1 - decay) / (1 - decay**count))


def blend(old: Array, new: Array, weight: Array) -> Array:
    return (1 - weight) * old + weight * new


def _blend_roots(old: Array, new: Array, weight: Array) -> Array:
    """The root of the `blend` of the squares, which are never formed."""
    return jnp.hypot(safe_power(1 - weight, 0.5) * old, jnp.sqrt(weight) * new)


@jit
def adam_step(gradient: Array, old: Moments, weights: Weights, eps: Array) -> tuple[Array, Moments]:
    mean = blend(old.mean, gradient, weights.first)
    rms = _blend_roots(old.rms, gradient, weights.second)
    return safe_divide(mean, rms + eps), Moments(mean, rms)


@jax.custom_batching.sequential_vmap
def _eigh(factor: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(factor)
    return values, vectors


def spectrum(factor: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, with 0 for those that are rounding, and their vectors, as constants."""
    factor = jax.lax.stop_gradient(factor)
    values, vectors = _eigh(factor)
    real = real_eigenvalues(factor, values, vectors, eigen_floor(values[-1]))
    return jnp.where(real & (values > 0), values, 0), vectors


@jit
def _with_gradient(layer: Layer, gradient: Array, weight: Array) -> Layer:
    """The layer after its size and factors have taken in a gradient."""
    size = _blend_roots(layer.size, safe_norm(gradient), weight)
    kept = safe_divide(safe_power(1 - weight, 0.5) * layer.size, size) ** 2
    unit = safe_divide(gradient, size)

    def squares(factor: Array, summed: int) -> Array:
        if factor.ndim == 1:
            return jnp.sum(unit**2, summed)
        return jnp.tensordot(unit, unit, (summed, summed))

    pairs = zip(layer.factors, (1, 0), strict=True)
    factors = tuple(kept * factor + weight * squares(factor, axis) for factor, axis in pairs)
    return Layer(size, kept, factors, layer.own)


def _is_due(count: Array, refresh: int | Array) -> Array:
    """Factors change fastest at first, so steps 1, 2, 4, 8, ... below `refresh` are due too."""
    return (count % refresh == 0) | ((count < refresh) & (count & (count - 1) == 0))


def _refreshed(method: Method, layers: dict[int, Layer], due: Array, eps: Array) -> PyTree:
    """Each layer's `own`, refreshed if that is due."""
    stale = {index: layer.own for index, layer in layers.items()}

    def fresh() -> PyTree:
        found = {i: method.refresh(x, eps.astype(x.size.dtype)) for i, x in layers.items()}
        return jax.tree.map(lambda a, b: a if a is b else jnp.where(due, a, b), found, stale)

    if is_concrete(due):  # an eager lax.cond would compile again in every step
        return fresh() if due else stale
    return jax.lax.cond(any_lane(due), fresh, lambda: stale)


def _check(b1: ScalarLike, b2: ScalarLike, eps: ScalarLike, refresh: int | Array) -> None:
    for name, decay in (("b1", b1), ("b2", b2)):
        value = namespace(decay).asarray(decay)
        require((value >= 0) & (value < 1), f"{name} must be at least 0 and below 1.")
    require_finite(eps, "eps")
    require_nonnegative(eps, "eps")
    if isinstance(refresh, Array):
        value = namespace(refresh).asarray(refresh)
        require((value >= 1) & (value % 1 == 0), "refresh must be a whole number of at least 1.")


def scale_by_factors(
    method: Method,
    *,
    b1: ScalarLike,
    b2: ScalarLike,
    eps: ScalarLike,
    refresh: int | Array,
    max_size: int | None,
    layout: str,
) -> Transformation:
    """The transformation that gives each matrix `method`'s direction, and other leaves Adam's."""
    _check(b1, b2, eps, refresh)
    require_choice(layout, LAYOUTS, "layout")
    interval = refresh if isinstance(refresh, Array) else as_limit(refresh, "refresh", 1)
    # The default is None because `optax.inject_hyperparams` would trace a number.
    longest = _DEFAULT_MAX_SIZE if max_size is None else as_limit(max_size, "max_size")

    def start(leaf: Array, view: MatrixView) -> Layer | Moments:
        if view.is_vector or leaf.size == 0 or min(view.inputs, view.outputs) > longest:
            return Moments(jnp.zeros_like(leaf), jnp.zeros_like(leaf))
        sides = view.inputs, view.outputs
        factors = tuple(jnp.zeros((n,) if n > longest else (n, n), leaf.dtype) for n in sides)
        own = method.start(jnp.zeros(sides, leaf.dtype), factors)
        zero = jnp.zeros((), leaf.dtype)
        return Layer(zero, zero, factors, own)

    def init(params: Params) -> FactoredState:
        count = jnp.zeros((), jnp.int32)
        if base.is_placeholder(params):  # no part of the state follows the parameters
            return FactoredState(count, 0)
        views = matrix_views(params, layout)
        return FactoredState(count, tuple(map(start, jax.tree.leaves(params), views)))

    @precise
    def update(updates: Params, state: FactoredState, params: Params, **extra: Any) -> Step:
        (gradients, structure), views = jax.tree.flatten(updates), matrix_views(updates, layout)
        count = optax.safe_increment(state.count)
        if not gradients:
            return updates, state._replace(count=count)
        weights = {
            dtype: Weights(_weight(b1, count, dtype), _weight(b2, count, dtype))
            for dtype in dict.fromkeys(g.dtype for g in gradients)
        }
        matrices, layers = {}, {}
        for index, (g, old) in enumerate(zip(gradients, state.leaves, strict=True)):
            if isinstance(old, Layer):
                matrices[index] = views[index].matrix(gathered(g))
                layers[index] = _with_gradient(old, matrices[index], weights[g.dtype].second)
        owns = _refreshed(method, layers, _is_due(state.count, interval), jnp.asarray(eps))

        def step(index: int, g: Array) -> tuple[Array, Layer | Moments]:
            settings = weights[g.dtype], jnp.asarray(eps, g.dtype)
            if index not in layers:
                return adam_step(g, state.leaves[index], *settings)
            layer = layers[index]._replace(own=owns[index])
            direction, own = method.step(matrices[index], layer, *settings)
            return sharded_like(views[index].leaf(direction), g), layer._replace(own=own)

        directions, leaves = zip(*(step(*pair) for pair in enumerate(gradients)), strict=True)
        return jax.tree.unflatten(structure, directions), FactoredState(count, leaves)

    return base.transformation(init, update)


def descend(
    scaling: Transformation, learning_rate: ScalarOrSchedule, weight_decay: ScalarLike, mask: PyTree
) -> Transformation:
    """`scaling`, then weight decay and the step size, chained as in `optax.adamw`."""
    base.check_rate(learning_rate)
    require_finite(weight_decay, "weight_decay")
    require_nonnegative(weight_decay, "weight_decay")
    decay = optax.add_decayed_weights(weight_decay, mask)
    chain = optax.chain(scaling, decay, optax.scale_by_learning_rate(learning_rate))

    def update(updates: Params, state: PyTree, params: Params, **extra: Any) -> Step:
        if params is None and is_concrete(weight_decay) and weight_decay == 0:
            params = optax.tree.zeros_like(updates)
        base.require_params(params, "weight_decay")
        return chain.update(updates, state, params)

    return base.transformation(chain.init, update)
