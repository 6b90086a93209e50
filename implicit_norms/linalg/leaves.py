"""A pytree as one long vector. Nothing is concatenated, so a sharded leaf stays where it is.

A norm or a step over the parameters needs sums across all leaves. `ravel` would give that too, but
it copies every leaf, and gathers those that are split over devices. These functions reduce each
leaf where it lies, and combine the scalars.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import safe_power, working_dtype
from implicit_norms.core.types import PyTree
from implicit_norms.tracing.marks import marked


def in_common_type(tree: PyTree) -> PyTree:
    """Every leaf as a real array of one type, which is at least float32."""
    require_real(tree)
    dtype = working_dtype(tree)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def require_real(tree: PyTree) -> None:
    if any(map(jnp.iscomplexobj, jax.tree.leaves(tree))):
        raise ValueError(
            "The parameters and gradients must be real, not complex. Wrap the optimizer in "
            "optax.contrib.split_real_and_imaginary, or keep the two parts as real leaves."
        )


def total(tree: PyTree) -> Array:
    """The sum of all entries."""
    return functools.reduce(jnp.add, map(jnp.sum, jax.tree.leaves(tree)))


def inner(first: PyTree, second: PyTree) -> Array:
    """The dot product of two pytrees with the same leaves, a scalar."""
    return total(list(map(jnp.multiply, jax.tree.leaves(first), jax.tree.leaves(second))))


def largest_entry(tree: PyTree) -> Array:
    """The largest absolute value."""
    peaks = [jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(jnp.maximum, peaks)


# The largest entry as a constant, for a formula whose value any number of that size would give.
# A proof that an optimizer commutes with rotations may pass over it.
cancelling_scale = marked(
    "cancelling_scale", lambda tree: jax.lax.stop_gradient(largest_entry(tree))
)


def scaled(factor: Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: factor * leaf, tree)


def direction_of(tree: PyTree) -> PyTree:
    """`tree` over its Euclidean length, which counts as a constant in derivatives; 0 for 0.

    No square overflows or underflows. Only sums of squares are read, so it commutes with rotations.
    """
    fixed = jax.lax.stop_gradient(tree)
    rough = inner(fixed, fixed)
    exponent = jnp.finfo(rough.dtype).maxexp
    limit, shift = 2.0 ** (exponent // 2), 2.0 ** (5 * exponent // 8)
    one = jnp.ones_like(rough)
    factor = jnp.where(rough > limit, one / shift, jnp.where(rough < 1 / limit, one * shift, one))
    moderate = scaled(factor, fixed)
    length = safe_power(inner(moderate, moderate), 0.5)
    length = jnp.where(length > 0, length, 1)
    return jax.tree.map(lambda leaf: leaf / length, scaled(factor, tree))
